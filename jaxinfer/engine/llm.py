"""The `LLM` class: text in, text out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxinfer.cache.paged import PAGE_SIZE, pages_for
from jaxinfer.decode.drafter import Drafter
from jaxinfer.decode.limits import check_context, check_token_ids
from jaxinfer.defaults import DEFAULT_MAX_BATCH, DEFAULT_MODEL
from jaxinfer.engine.completion import Completion
from jaxinfer.engine.drafting import Draft, DraftChoice
from jaxinfer.engine.params import SamplingParams
from jaxinfer.engine.request import Request
from jaxinfer.engine.runner import Runner
from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.errors import GenerationError, ModelError, RequestError
from jaxinfer.host import format_bytes
from jaxinfer.loading.blueprint import Blueprint
from jaxinfer.loading.chat import Message
from jaxinfer.loading.model import Progress, read_model
from jaxinfer.loading.source import open_source
from jaxinfer.loading.tokenizer import require_tokenizer
from jaxinfer.models.decoder import Model
from jaxinfer.ops.memory import free_memory

Prompt = str | Sequence[int] | Sequence[Message]  # raw text, token ids, or a conversation

_DEFAULT_CPU_CACHE_BYTES = 2 << 30


class Stream(Iterator[str]):
    """Text as it is generated. Closing or dropping it ends the request."""

    def __init__(self, scheduler: Scheduler, request: Request) -> None:
        self._scheduler, self._request = scheduler, request
        self._sent, self._closed = 0, False
        scheduler.submit(request)

    def __next__(self) -> str:
        request = self._request
        while not self._closed:
            outcome = request.outcome  # read first: another thread may finish the request meanwhile
            if self._sent < len(request.chunks):
                self._sent += 1
                return request.chunks[self._sent - 1].text
            if isinstance(outcome, GenerationError):
                raise outcome
            if outcome is not None:
                break
            self._scheduler.advance()
        raise StopIteration

    @property
    def source(self) -> str | None:
        """Where the token that ended the latest chunk came from; see `Completion.token_sources`."""
        return self._request.chunks[self._sent - 1].source if self._sent else None

    @property
    def completion(self) -> Completion | None:
        """The whole result, once the request has ended well."""
        return self._request.outcome if isinstance(self._request.outcome, Completion) else None

    def close(self) -> None:
        self._closed = True
        self._scheduler.cancel(self._request)

    def __del__(self) -> None:
        self.close()


class LLM:
    """A model with its tokenizer, cache and drafter.

    Args:
        model: a Hugging Face repository, or a folder: in transformers' format, or from `quantize`.
        quant: "int8", "int4", "fp8", "fp4" (which is "nvfp4") or "mxfp4" rounds the matrices as they are read.
        dtype: of the cache and of unquantized matrices. By default, the checkpoint's.
        kv_dtype: "int8" or "fp8" keeps the cache in 8 bits.
        draft: what guesses ahead, which changes the speed and not the output. "lookup" copies from earlier
            text; a smaller model (a name, a folder or a `Model`) works with lookup; "auto" is lookup with the
            model's small sibling, if it has one. Also "none", or a `Drafter` of your own.
        draft_quant: as `quant`, for a draft model that is loaded here.
        max_batch: the most requests that run together.
        cache_tokens: the size of the cache, which running requests share. It also bounds the context.
        route: which kernels run the model; see `jaxinfer info`.
        progress: called with the number of weights read so far, and their total.
    """

    def __init__(
        self,
        model: str | PathLike[str] = DEFAULT_MODEL,
        *,
        quant: str | None = None,
        dtype: DTypeLike | None = None,
        kv_dtype: str | None = None,
        draft: Draft = "auto",
        draft_quant: str | None = "int8",
        max_batch: int = DEFAULT_MAX_BATCH,
        cache_tokens: int | None = None,
        route: str = "auto",
        progress: Progress | None = None,
    ) -> None:
        for name, value in (("max_batch", max_batch), ("cache_tokens", 1 if cache_tokens is None else cache_tokens)):
            if type(value) is not int or value < 1:
                raise ModelError(f"{name} must be a whole number of at least 1, not {value!r}")
        source = open_source(model)
        self.tokenizer = tokenizer = require_tokenizer(source)
        choice = DraftChoice(draft, draft_quant, source, tokenizer)
        self._model = read_model(Blueprint.read(source), tokenizer, quant, dtype, kv_dtype, route, progress)

        pages = _count_pages(self.model, max_batch, cache_tokens)
        self.cache_tokens = pages * PAGE_SIZE
        self.context_length = min(self.model.config.context_length, self.cache_tokens)
        self._draft, self._drafter = choice.load(self.model, route, self.cache_tokens, progress)
        self._scheduler = Scheduler(Runner(self.model, self.drafter, pages, self.context_length), pages, max_batch)

    @property
    def model(self) -> Model:
        """The pytree, which `jaxinfer.logits` and `jaxinfer.generate` take too."""
        return self._model

    @property
    def draft(self) -> str:
        """The name of the drafter in use."""
        return self._draft

    @property
    def drafter(self) -> Drafter:
        """The pytree, which `jaxinfer.generate` takes too."""
        return self._drafter

    def generate(
        self, prompts: str | Iterable[Prompt], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Completion]:
        """Continues each prompt, in batches. Text and ids get no chat template; a list of messages does.

        `params` serves all the prompts, or is a list with an item for each. If some requests fail while
        running, the others finish, and `GenerationError.completions` holds their results.
        """
        if isinstance(prompts, Mapping | bytes) or not isinstance(prompts, Iterable):
            raise RequestError(f"prompts must be a text or a list of prompts, not {prompts!r:.80}")
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts and {len(each)} SamplingParams")
        requests = []
        for index, (prompt, one) in enumerate(zip(prompts, each, strict=True)):
            try:
                requests.append(self._request(prompt, one))
            except RequestError as error:
                raise RequestError(f"prompt {index}: {error}" if len(prompts) > 1 else str(error)) from None

        streams, failures = [Stream(self._scheduler, request) for request in requests], []
        try:
            for index, stream in enumerate(streams):
                try:
                    "".join(stream)
                except GenerationError as error:
                    failures.append(f"prompt {index}: {error}" if len(prompts) > 1 else str(error))
        finally:
            for stream in streams:
                stream.close()
        if failures:
            more = f" (and {len(failures) - 1} more failed)" if len(failures) > 1 else ""
            raise GenerationError(failures[0] + more, [stream.completion for stream in streams])
        return [stream.completion for stream in streams if stream.completion]

    def chat(self, messages: Sequence[Message], params: SamplingParams | None = None) -> Completion:
        """The assistant's next turn, through the model's chat template."""
        if not _is_conversation(messages):
            raise RequestError(f"messages must be a list of dicts with a role and a content, not {messages!r:.80}")
        return self.generate([messages], params)[0]

    def stream(self, prompt_or_messages: Prompt, params: SamplingParams | None = None) -> Stream:
        """An iterator of text chunks, which join to the text that `generate` or `chat` gives."""
        return Stream(self._scheduler, self._request(prompt_or_messages, params))

    def warm_up(self, batch: int = 1) -> None:
        """Compiles and times steps now, for up to `batch` requests at once, so that they do not wait for it."""
        self._scheduler.warm_up(batch)

    def _request(self, prompt: Any, params: SamplingParams | None) -> Request:
        if not isinstance(params, SamplingParams | None):
            raise RequestError(f"params must be SamplingParams, not {params!r:.80}")
        if isinstance(prompt, str):
            ids = self.tokenizer.encode(prompt)
        elif _is_conversation(prompt):
            ids = self.tokenizer.encode_chat(prompt)
        elif isinstance(prompt, np.ndarray | jax.Array) and prompt.ndim == 1:
            ids = prompt.tolist()
        elif isinstance(prompt, Sequence) and not isinstance(prompt, bytes):
            ids = list(prompt)
        else:
            raise RequestError(f"a prompt is text, a list of token ids or a list of messages, not {prompt!r:.80}")

        if not ids:
            raise RequestError("the prompt has 0 tokens and needs at least 1; no start token stands in for it")
        if self.context_length <= len(ids) < self.model.config.context_length:
            raise RequestError(
                f"the prompt has {len(ids)} tokens, and the cache holds {self.cache_tokens}; raise --cache-tokens"
            )
        check_context(len(ids), self.model.config.context_length, new_tokens=1)
        check_token_ids(ids, self.model.config.vocab_size)
        continues = not _is_conversation(prompt)
        return Request(
            list(map(int, ids)), params or SamplingParams(), self.context_length, self.tokenizer, continues=continues
        )


def _is_conversation(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def _count_pages(model: Model, max_batch: int, cache_tokens: int | None) -> int:
    page_bytes, free = model.pool_layout.bytes_per_token * PAGE_SIZE, free_memory()
    if cache_tokens is None:
        # A CPU shares its memory with everything else on the machine.
        budget = min(free // 2, _DEFAULT_CPU_CACHE_BYTES) if jax.default_backend() == "cpu" else free // 2
        affordable = max(1, budget // page_bytes)
        # Rounded down to a few steps, so that a later process finds its compiled programs in the cache.
        step = max(1, 1 << affordable.bit_length() >> 3)
        pages = min(max_batch * pages_for(model.config.context_length), affordable // step * step)
        usable = model.pool_layout.usable_pages(pages, model.route)
        return usable if usable == pages or usable * page_bytes <= 0.75 * free else pages // 2
    pages = model.pool_layout.usable_pages(pages_for(cache_tokens), model.route)
    if pages * page_bytes > free:
        raise ModelError(
            f"a cache of {cache_tokens} tokens needs {format_bytes(pages * page_bytes)}, "
            f"and {format_bytes(free)} are free; lower --cache-tokens"
        )
    return pages
