"""`LLM`, the library's text interface, and the streams that it returns."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import Any

from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxinfer.decode.drafter import Drafter
from jaxinfer.defaults import DEFAULT_CACHE_DIR_GB, DEFAULT_MODEL
from jaxinfer.engine.builder import EngineConfig, build_engine, count_pages
from jaxinfer.engine.drafter_choice import Draft, DrafterChoice
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.input_processor import Prompt, is_conversation, is_several
from jaxinfer.engine.output_processor import RequestOutput
from jaxinfer.engine.request import Request, Token
from jaxinfer.errors import GenerationError, ModelError, RequestError, located
from jaxinfer.hub import open_source
from jaxinfer.kv_cache.paged import PAGE_SIZE
from jaxinfer.loading.checkpoint_info import CheckpointInfo
from jaxinfer.loading.model import read_model
from jaxinfer.loading.self_draft import can_draft_for_itself, four_bit_copy
from jaxinfer.loading.weight_update import with_params
from jaxinfer.models.model import Model, cache_bytes_of
from jaxinfer.models.weights import Params
from jaxinfer.outputs import Completion
from jaxinfer.progress import Progress
from jaxinfer.sampling_params import SamplingParams, read_sampling_defaults
from jaxinfer.sharding import Placement
from jaxinfer.spec.self_draft import SelfDrafter
from jaxinfer.text.chat_template import Message
from jaxinfer.text.conversation import Conversation
from jaxinfer.text.tokenizer import Tokenizer, require_tokenizer


class Stream(Iterator[str]):
    """An iterator over a request's text as it is generated. Closing or dropping it aborts the request."""

    def __init__(self, engine: Engine, request: Request) -> None:
        self._engine, self._request = engine, request
        self._outputs: deque[RequestOutput] = deque()  # filled by whichever thread steps the engine
        self._tokens: deque[Token] = deque()
        self._result: Completion | GenerationError | None = None
        self._source: str | None = None
        self._closed = False
        engine.add_request(request, self._outputs.append)

    def __next__(self) -> str:
        while not self._closed:
            if self._tokens:
                if (token := self._tokens.popleft()).text:
                    self._source = token.source
                    return token.text
            elif self._outputs:
                tokens, self._result = self._outputs.popleft()
                self._tokens += tokens
            elif isinstance(self._result, GenerationError):
                raise self._result
            elif self._result and not self._request.blocks.pages:  # it holds them until they are in the prefix cache
                break
            else:
                self._engine.step()
        raise StopIteration

    @property
    def source(self) -> str | None:
        """What guessed the token that ended the latest chunk; see `Completion.token_sources`."""
        return self._source

    @property
    def completion(self) -> Completion | None:
        """The whole result, once the request has finished without an error."""
        result = self._outputs[-1].result if self._outputs else self._result
        return result if isinstance(result, Completion) else None

    def close(self) -> None:
        self._closed = True
        self._engine.abort(self._request)

    def __del__(self) -> None:
        self.close()


class LLM:
    """A model with its tokenizer, cache and drafter. Any number of threads may call it, and they share a batch.

    Args:
        model: a Hugging Face repository, a folder in transformers' format or from `quantize`, or a GGUF file.
        quant: "int8", "int4", "fp8", "fp4" (which is "nvfp4") or "mxfp4" rounds the matrices as they are read.
        dtype: of the cache and of unquantized matrices. By default, the checkpoint's.
        kv_dtype: "int8" or "fp8" keeps the cache in 8 bits.
        draft: what guesses ahead, which changes the speed and not the output. "lookup" copies from earlier
            text. These work with lookup: a smaller model of any family (a name, a folder or a `Model`); a trained
            drafter (DFlash, EAGLE-3, or from `distill_drafter`); "mtp", the model's own multi-token head; and
            "self", an int4 copy of it. "auto" picks among them. Also "none", or a `Drafter` of your own.
        draft_quant: as `quant`, for a draft model that is loaded here.
        draft_lookup: False has such a model draft alone, to measure it.
        max_model_len: the most tokens in a prompt and its output. By default, the model's limit.
        max_batch: the most requests that run together. By default 8 on a CPU, and 32 on a GPU.
        cache_tokens: the size of the cache, which running requests share. It also bounds the context.
        cache_fraction: the same, as a share of free memory. By default a half, but at most 2 GiB on a CPU.
        prefix_cache: reuses what earlier requests computed, where a prompt starts as they did.
        cache_dir: a folder in which that outlives eviction and the process.
        cache_dir_gb: the most that it takes there.
        route: which kernels run the model; see `jaxinfer info`.
        mesh: splits the model and its cache over these devices. If they span processes, each process must make
            the same calls in the same order, from one thread.
        progress: called with the number of weights read so far, and their total.
    """

    tokenizer: Tokenizer
    cache_tokens: int
    context_length: int  # `max_model_len` or the model's, or less if the cache is smaller

    def __init__(
        self,
        model: str | PathLike[str] = DEFAULT_MODEL,
        *,
        quant: str | None = None,
        dtype: DTypeLike | None = None,
        kv_dtype: str | None = None,
        draft: Draft = "auto",
        draft_quant: str | None = "int8",
        draft_lookup: bool = True,
        max_model_len: int | None = None,
        max_batch: int | None = None,
        cache_tokens: int | None = None,
        cache_fraction: float | None = None,
        prefix_cache: bool = True,
        cache_dir: str | PathLike[str] | None = None,
        cache_dir_gb: float = DEFAULT_CACHE_DIR_GB,
        route: str = "auto",
        mesh: Mesh | None = None,
        progress: Progress | None = None,
    ) -> None:
        config = EngineConfig(max_batch, cache_tokens, cache_fraction, prefix_cache, cache_dir, cache_dir_gb)
        # Whatever can be checked comes before the weights, which may take minutes.
        self._source = source = open_source(model)
        info = CheckpointInfo.read(source, max_model_len)
        self.tokenizer = require_tokenizer(source)
        drafter_choice = DrafterChoice(draft, draft_quant, draft_lookup, info, self.tokenizer)
        if draft == "self" and not can_draft_for_itself(bool(quant or info.stored_format), mesh):
            raise ModelError("only an unquantized model on one device can draft for itself; choose another --draft")
        snapshots = config.open_snapshots(Placement.on(mesh))

        target = read_model(info, self.tokenizer, quant, dtype, kv_dtype, route, progress, mesh)
        max_batch = config.batch_for(target)
        pages = target.placement.broadcast(count_pages(target, max_batch, cache_tokens, cache_fraction))
        self.cache_tokens = pages * PAGE_SIZE
        self._draft, drafter = drafter_choice.load(target, route, self.cache_tokens, max_batch, progress)
        self.engine = build_engine(target, drafter, self.tokenizer, config, pages, snapshots)
        self.context_length = self.engine.inputs.context_length

    @property
    def model(self) -> Model:
        """The pytree, which `jaxinfer.logits` and `jaxinfer.generate` take too."""
        return self.engine.runner.model

    @property
    def draft(self) -> str:
        """The name of the drafter in use."""
        return self._draft

    @property
    def drafter(self) -> Drafter:
        """The pytree, which `jaxinfer.generate` takes too."""
        return self.engine.runner.drafter

    @cached_property
    def sampling_defaults(self) -> dict[str, Any]:
        """The fields of `SamplingParams` that the model's generation_config.json sets; see `from_model` there."""
        return read_sampling_defaults(self._source)

    @property
    def cache_bytes(self) -> int:
        """The memory that the KV cache takes on each device."""
        runner = self.engine.runner
        return runner.drafter.cache_bytes + cache_bytes_of(runner.models, self.cache_tokens, runner.slots)

    def generate(
        self, prompts: str | Iterable[Prompt], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Completion]:
        """Continues each prompt, in batches. Text and ids get no chat template; a list of messages does.

        `params` serves all the prompts, or is a list with an item for each. If some requests fail while
        running, the others finish, and `GenerationError.completions` holds their results.
        """
        prompts = _as_list(prompts)
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts and {len(each)} SamplingParams")
        return _complete_all(self.engine, _requests(self.engine.inputs.request, prompts, each))

    def chat(self, messages: Sequence[Message], params: SamplingParams | None = None, **options: Any) -> Completion:
        """The assistant's next turn, through the model's chat template.

        Args:
            messages: dicts with a role and a content. `Completion.message` is one.
            params: how to sample. A schema or a grammar there constrains the answer, and not the thinking.
            options: any of the following, as in OpenAI's and vLLM's APIs.
                tools: the functions that the model may call. A `strict` one's arguments follow its schema.
                tool_choice: "auto", "none", "required", or {"type": "function", "function": {"name": ...}}.
                parallel_tool_calls: False allows one call at most.
                chat_template_kwargs: variables for the template, such as `enable_thinking`.
                reasoning_effort: from "none" to "max", for a template that reads it.
                continue_final_message: goes on with the last message, and opens no new turn.
                add_generation_prompt: False ends the prompt after the last message.
        """
        return _complete_all(self.engine, [self.engine.inputs.request(_conversation(messages, options), params)])[0]

    def stream(self, prompt_or_messages: Prompt, params: SamplingParams | None = None, **options: Any) -> Stream:
        """Text chunks, which join to the text that `generate` or `chat` gives. See `chat` for options."""
        prompt = _conversation(prompt_or_messages, options) if options else prompt_or_messages
        return Stream(self.engine, self.engine.inputs.request(prompt, params))

    def score(
        self, texts: str | Iterable[Prompt], *, after: Prompt | Sequence[Prompt] | None = None
    ) -> list[list[float]]:
        """For each text, the log-probability of each of its tokens after the first.

        With `after`, a text continues that prompt, or is the reply to that conversation, and all of its tokens
        are scored. It serves all the texts, or is a list with a prompt for each.
        """
        texts = _as_list(texts)
        each = list(after) if after is not None and is_several(after) else [after] * len(texts)
        if len(each) != len(texts):
            raise RequestError(f"there are {len(texts)} texts, and {len(each)} prompts in `after`")
        requests = _requests(self.engine.inputs.scoring, texts, each)
        return [one.prompt_logprobs or [] for one in _complete_all(self.engine, requests)]

    def update_params(self, new_params: Params | Model) -> None:
        """Runs with these weights from now on, cast or rounded as its own are. Prefill and the loop stay compiled.

        It also does `release_cache`, so open streams go on from their tokens, under the new weights.
        """
        model, drafter = with_params(self.model, new_params), self.drafter
        if isinstance(drafter, SelfDrafter):  # its copy is out of date, and shares arrays that may have been donated
            self.release_cache()  # makes room for the new one
            drafter = replace(drafter, model=four_bit_copy(model))
        self.engine.replace_model(model, drafter)

    def release_cache(self) -> None:
        """Frees the cache's memory, and forgets the prefixes in it. The next request allocates it again."""
        self.engine.release_cache()

    def warm_up(self, batch: int = 1, tokens: int = 1, params: SamplingParams | None = None) -> None:
        """Compiles and times steps now, for up to `batch` requests at once of up to that many tokens each.

        Any settings then run without compiling, but constrained ones only if `params` is constrained. On a GPU, those
        like `params` run fastest: by default, greedy decoding and plain sampling.
        """
        self.engine.warm_up(batch, tokens, [params] if params else [SamplingParams(), SamplingParams(temperature=1)])


def _conversation(messages: Any, options: Mapping[str, Any]) -> Conversation:
    if not is_conversation(messages):
        raise RequestError(f"messages must be a list of dicts with a role and a content, not {messages!r:.80}")
    return Conversation(messages, **options)


def _as_list(prompts: str | Iterable[Prompt]) -> list[Prompt]:
    if isinstance(prompts, Mapping | bytes) or not isinstance(prompts, Iterable):
        raise RequestError(f"prompts must be a text or a list of prompts, not {prompts!r:.80}")
    return [prompts] if isinstance(prompts, str) else list(prompts)


def _requests(make: Callable[[Prompt, Any], Request], prompts: Sequence[Prompt], each: Sequence[Any]) -> list[Request]:
    """Makes every request, so that all are checked before any runs."""
    requests = []
    for index, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
        with located(f"prompt {index}" if len(prompts) > 1 else ""):
            requests.append(make(prompt, own))
    return requests


def _complete_all(engine: Engine, requests: Sequence[Request]) -> list[Completion]:
    """Runs the requests to their ends. If some fail, the others finish before the error is raised."""
    streams, failures = [Stream(engine, request) for request in requests], []
    try:
        for index, stream in enumerate(streams):
            try:
                "".join(stream)
            except GenerationError as error:
                failures.append(f"prompt {index}: {error}" if len(requests) > 1 else str(error))
    finally:
        for stream in streams:
            stream.close()
    if failures:
        more = f" (and {len(failures) - 1} more failed)" if len(failures) > 1 else ""
        raise GenerationError(failures[0] + more, [stream.completion for stream in streams])
    return [stream.completion for stream in streams if stream.completion]
