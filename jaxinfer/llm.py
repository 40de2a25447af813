"""`LLM`, the library's text interface."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxinfer.decode.drafter import Drafter
from jaxinfer.defaults import DEFAULT_CACHE_DIR_GB, DEFAULT_MODEL
from jaxinfer.engine.builder import EngineConfig, build_engine, count_pages
from jaxinfer.engine.drafter_choice import Draft, DrafterChoice
from jaxinfer.engine.encoder_runner import EncoderRunner, check_finite, rank
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.input_processor import Prompt
from jaxinfer.engine.lora_bank import LoraBank, LoraCapacity, Name, check_name
from jaxinfer.engine.replicas import on_replica
from jaxinfer.engine.request_groups import as_conversation, as_list, generation_groups, scoring_groups
from jaxinfer.engine.stream import Stream, complete_all, least_busy
from jaxinfer.engine.warm_up import warm_up
from jaxinfer.errors import ModelError, check_count
from jaxinfer.hub import Source, open_source, with_mmproj
from jaxinfer.kv_cache.paged import PAGE_SIZE
from jaxinfer.learning.learner import Learner, check_can_learn
from jaxinfer.loading.checkpoint_info import CheckpointInfo
from jaxinfer.loading.encoder import read_encoder
from jaxinfer.loading.memory_weights import copy_files, with_tower
from jaxinfer.loading.model import read_model, with_chosen_kernels
from jaxinfer.loading.peft import load_lora
from jaxinfer.loading.peft_reader import read_lora
from jaxinfer.loading.self_draft import can_draft_for_itself, four_bit_copy
from jaxinfer.loading.tower import Tower
from jaxinfer.loading.tower_search import find_projector
from jaxinfer.loading.weight_update import with_params
from jaxinfer.models.encoders.encoder import Encoder
from jaxinfer.models.lora import Lora
from jaxinfer.models.model import Model, cache_bytes_of
from jaxinfer.models.weights import Params
from jaxinfer.outputs import Completion, RankedDocument
from jaxinfer.progress import Progress
from jaxinfer.sampling_params import SamplingParams, read_sampling_defaults
from jaxinfer.sharding import Placement
from jaxinfer.spec.self_draft import SelfDrafter
from jaxinfer.tasks import KINDS, Task, choose_task, wrong_task_error
from jaxinfer.text.messages import Message
from jaxinfer.text.tokenizer import Tokenizer, require_tokenizer


class LLM:
    """A model with its tokenizer, cache and drafter. Any number of threads may call it, and they share a batch.

    An embedding model or a reranker takes only `task`, `quant`, `dtype`, `max_model_len` and `route`.

    Args:
        model: a Hugging Face repository, a folder in transformers' format or from `quantize`, a GGUF file, or a
            `Model`. A `Model` keeps its dtype, route and mesh unless arguments override them. Where it keeps them,
            its arrays are shared and not copied. An `Encoder` is used as it is.
        task: "generate", "embed" or "rerank". By default, what the model's files say. With "embed", a generative model
            gives its last token's hidden state.
        quant: "int8", "int4", "fp8", "fp4" (which is "nvfp4") or "mxfp4" rounds the matrices as they are read.
        dtype: the type of the KV cache and of unquantized matrices. By default, the checkpoint's.
        kv_dtype: "int8" or "fp8" keeps the cache in 8 bits.
        chat_template: Jinja text, for a model whose own chat template is missing or wrong.
        mmproj: the file with a GGUF model's vision tower, if it is not found beside the model or in its repository.
        max_picture_tokens: for Qwen, whose tokens grow with a picture's pixels: a larger picture is scaled down.
        draft: what guesses ahead, which changes the speed and not the output. "lookup" copies from earlier
            text. These work with lookup: a smaller model of any family (a name, a folder or a `Model`); a trained
            drafter (DFlash, EAGLE-3, or from `distill_drafter`); "mtp", the model's own multi-token head; and
            "self", an int4 copy of the model. "auto" picks for you. Also "none", or a `Drafter` of your own.
        draft_quant: as `quant`, for a draft model that is loaded here.
        draft_lookup: False makes a draft model draft without lookup, to measure that model alone.
        learn: a folder. The drafter then trains on the replies while no request runs, and the folder keeps what it
            has learned. The folder also keeps recent prompts and replies, whatever their `cache_salt`.
        max_model_len: the most tokens in a prompt and its output. By default, the model's limit.
        max_batch: the most requests that run together. By default 8 on a CPU, and 32 on a GPU.
        throughput: favours the total rate over each request's wait: the default batch is four times as large, prompts
            go before decoding, and very short prompts share a pass on a CPU too. No answer changes.
        cache_tokens: the size of the cache, which running requests share. It also bounds the context.
        cache_fraction: the cache's size as a share of free memory. By default a half, but at most 2 GiB on a CPU.
        prefix_cache: reuses what earlier requests computed, where a prompt starts as they did.
        cache_dir: a folder in which the prefix cache outlives eviction and the process.
        cache_dir_gb: the size limit of `cache_dir`.
        lora: a LoRA adapter for every request that names no other: a `Lora`, or PEFT's folder or repository.
        loras: adapters by name, for `SamplingParams.lora`.
        max_loras: the room for named adapters, so that `set_lora` can add adapters. By default, as many as `loras`.
        max_lora_rank: by default the highest of `lora` and `loras`, or 16 if there are none.
        route: which kernels run the model; see `jaxinfer info`.
        mesh: splits the model and its cache over these devices. If they span processes, each process must make
            the same calls in the same order, from one thread.
        progress: called with the number of weights read so far, and their total.
    """

    task: Task
    tokenizer: Tokenizer
    cache_tokens: int
    context_length: int  # `max_model_len` or the model's, or less if the cache is smaller

    def __init__(
        self,
        model: str | PathLike[str] | Source | Model | Encoder = DEFAULT_MODEL,
        *,
        task: Task | None = None,
        quant: str | None = None,
        dtype: DTypeLike | None = None,
        kv_dtype: str | None = None,
        chat_template: str | None = None,
        mmproj: str | PathLike[str] | None = None,
        max_picture_tokens: int | None = None,
        draft: Draft = "auto",
        draft_quant: str | None = "int8",
        draft_lookup: bool = True,
        learn: str | PathLike[str] | None = None,
        max_model_len: int | None = None,
        max_batch: int | None = None,
        throughput: bool = False,
        cache_tokens: int | None = None,
        cache_fraction: float | None = None,
        prefix_cache: bool = True,
        cache_dir: str | PathLike[str] | None = None,
        cache_dir_gb: float = DEFAULT_CACHE_DIR_GB,
        lora: Lora | str | PathLike[str] | None = None,
        loras: Mapping[str, Lora | str | PathLike[str]] | None = None,
        max_loras: int | None = None,
        max_lora_rank: int | None = None,
        route: str = "auto",
        mesh: Mesh | None = None,
        progress: Progress | None = None,
    ) -> None:
        config = EngineConfig(
            max_batch, throughput, cache_tokens, cache_fraction, prefix_cache, cache_dir, cache_dir_gb
        )
        source = model if isinstance(model, Source | Model | Encoder) else open_source(model)
        if mmproj is not None:
            source = with_mmproj(source, mmproj)
            find_projector(source)  # which checks it
        self.task = _task_of(source, task)
        self._is_closed = False
        self._encoder_runner: EncoderRunner | None = None
        if isinstance(source, Encoder) or (isinstance(source, Source) and self.task != "generate"):
            kind = KINDS[self.task]
            _refuse_options(kind, kv_dtype=kv_dtype, chat_template=chat_template, learn=learn, mesh=mesh)
            _refuse_options(kind, lora=lora, loras=loras or None, max_loras=max_loras, max_lora_rank=max_lora_rank)
            _refuse_options(kind, max_batch=max_batch, cache_tokens=cache_tokens, cache_fraction=cache_fraction)
            _refuse_options(kind, cache_dir=cache_dir, draft=None if draft in ("auto", "none") else draft)
            encoder = _as_encoder(source, quant, dtype, max_model_len, route)
            self._encoder_runner = EncoderRunner(encoder)
            self.tokenizer = encoder.tokenizer.tokenizer
            self.context_length = encoder.tokenizer.max_length
            self.cache_tokens = 0
            return

        if isinstance(model, Model):
            kv_dtype = kv_dtype or model.kv_dtype
            mesh = model.placement.mesh if mesh is None else mesh
            route = model.route.name if route == "auto" else route
        # Whatever can be checked comes before the weights, which may take minutes.
        info = CheckpointInfo.open(source, max_model_len)
        if max_picture_tokens is not None:
            check_count("max_picture_tokens", max_picture_tokens, 1, error=ModelError)
        self.tokenizer = require_tokenizer(info.source, chat_template)
        self._files = copy_files(info.source)
        adapters = _read_adapters(lora, loras, info, self._files.original)
        self._default_lora = adapters.get(None)
        lora_capacity = LoraCapacity.for_adapters(adapters, max_loras, max_lora_rank)
        if learn is not None:
            check_can_learn(learn, draft, mesh)
        drafter_choice = DrafterChoice(draft, draft_quant, draft_lookup, info, self.tokenizer, learns=learn is not None)
        if draft == "self" and not can_draft_for_itself(bool(quant or info.storage.format), mesh):
            raise ModelError("only an unquantized model on one device can draft for itself; choose another --draft")
        snapshots = config.open_snapshots(Placement.on(mesh))

        on_start = drafter_choice.start_kernel_checks
        target = read_model(info, self.tokenizer, quant, dtype, kv_dtype, route, progress, mesh, on_start)
        self._files = with_tower(self._files, info.source)
        tower = Tower(self._files, target, max_picture_tokens) if self._files.tower else None
        self._bank = LoraBank(target, lora_capacity)
        for name, adapter in adapters.items():
            self._bank.put(name, adapter)
        if self._bank.count:
            all_adapters = self._bank.adapters_on(target.placement.mesh)
            target = with_chosen_kernels(target, all_adapters._replace(indices=jnp.zeros((1, 1), jnp.int32)))
        max_batch = config.batch_for(target)
        pages = target.placement.broadcast(count_pages(target, max_batch, cache_tokens, cache_fraction))
        self.cache_tokens = pages * PAGE_SIZE
        self._target = target
        self._draft, self._drafter = drafter_choice.load(target, route, self.cache_tokens, max_batch, progress)
        args = self.tokenizer, config, pages, snapshots, self._bank, tower
        self._replicas = [build_engine(replica, drafter, *args) for replica, drafter in self._models_by_replica()]
        self.context_length = self.engine.inputs.max_sequence_length
        self._learner = None if learn is None else Learner(self.engine, learn)
        self._stop_learning = weakref.finalize(self, self._learner.stop) if self._learner else None

    @property
    def engine(self) -> Engine:
        return self.engines[0]

    @property
    def encoder(self) -> Encoder:
        """The pytree of an embedding model or a reranker, which `jaxinfer.embed` takes too."""
        return self.runner_to("embed" if self.task == "generate" else self.task).encoder

    @property
    def model(self) -> Model:
        """The pytree, which `jaxinfer.logits` and `jaxinfer.generate` take too."""
        self._check_task("generate")
        return replace(self._target, files=self._files)

    @property
    def draft(self) -> str:
        """The name of the drafter in use."""
        self._check_task("generate")
        return self._draft

    @property
    def drafter(self) -> Drafter:
        """The pytree, which `jaxinfer.generate` takes too. With `learn`, it has what was learned so far."""
        self._check_task("generate")
        return self.engine.runner.drafter if self._learner else self._drafter

    @property
    def reads_pictures(self) -> bool:
        return self.task == "generate" and self.engine.inputs.pictures is not None

    @property
    def lora(self) -> Lora | None:
        """The adapter of the requests that name none. `model` does not include it."""
        self._check_task("generate")
        return self._default_lora

    @property
    def loras(self) -> list[str]:
        """The names of the loaded adapters."""
        self._check_task("generate")
        return self._bank.names

    @property
    def weights_version(self) -> int:
        """How many times its weights or its adapters have changed; see `Completion.weights_versions`."""
        return self.engine.weights_version

    @cached_property
    def sampling_defaults(self) -> dict[str, Any]:
        """The fields of `SamplingParams` that the model's generation_config.json sets; see `from_model` there."""
        self._check_task("generate")
        return read_sampling_defaults(self._files)

    @property
    def cache_bytes(self) -> int:
        """The memory that the KV cache takes on each device."""
        runner = self.engine.runner
        return runner.drafter.cache_bytes + cache_bytes_of(runner.models, self.cache_tokens, runner.slots)

    def generate(
        self, prompts: str | Iterable[Prompt], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Completion]:
        """Continues each prompt, in batches. Text and ids get no chat template; a list of messages does.

        `params` serves all the prompts, or is a list with an item for each. A prompt's `n` completions follow one
        another. If some requests fail while running, the others finish, and `GenerationError.completions` holds their
        results.
        """
        return complete_all(self.engines, generation_groups(self.engine.inputs, prompts, params))

    def chat(self, messages: Sequence[Message], params: SamplingParams | None = None, **options: Any) -> Completion:
        """The assistant's next turn, through the model's chat template.

        Args:
            messages: dicts with a role and a content. `Completion.message` is one. A content is a text, or a list of
                parts: {"type": "text", "text": ...}, and {"type": "image", "image": ...} with a path, bytes, a PIL
                image or an array.
            params: how to sample. A schema or a grammar there constrains the answer, and not the thinking.
            options: any of the following, as in OpenAI's and vLLM's APIs.
                tools: the functions that the model may call. A `strict` one's arguments follow its schema.
                tool_choice: "auto", "none", "required", {"type": "function", "function": {"name": ...}}, or a choice
                    of type "allowed_tools".
                parallel_tool_calls: False allows one call at most.
                chat_template_kwargs: variables for the template, such as `enable_thinking`.
                reasoning_effort: from "none" to "max", for a template that reads it.
                continue_final_message: goes on with the last message, and opens no new turn.
                add_generation_prompt: False ends the prompt after the last message.
        """
        return complete_all(self.engines, [[self.engine.inputs.request(as_conversation(messages, options), params)]])[0]

    def stream(self, prompt_or_messages: Prompt, params: SamplingParams | None = None, **options: Any) -> Stream:
        """Text chunks, which join to the text that `generate` or `chat` gives. See `chat` for options."""
        prompt = as_conversation(prompt_or_messages, options) if options else prompt_or_messages
        return Stream(least_busy(self.engines), self.engine.inputs.request(prompt, params))

    def score(
        self, texts: str | Iterable[Prompt], *, after: Prompt | Sequence[Prompt] | None = None, lora: str | None = None
    ) -> list[list[float]]:
        """For each text, the log-probability of each of its tokens after the first.

        With `after`, a text continues that prompt, or is the reply to that conversation, and all of its tokens
        are scored. `after` serves all the texts, or is a list with a prompt for each. `lora` names an adapter.
        """
        groups = scoring_groups(self.engine.inputs, texts, after, lora)
        return [completion.prompt_logprobs or [] for completion in complete_all(self.engines, groups)]

    def embed(
        self,
        texts: str | Iterable[str | Sequence[int]],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> np.ndarray:
        """Returns float32 [texts, dimensions], also for a single text.

        Args:
            texts: a text, or a list. Each item is a text, or a list of token ids with its special tokens.
            prompt_name: a prompt in the model's files, such as "query". By default, the model's default prompt.
            prompt: a text to put before each text instead.
            dimensions: keeps only that many, for a model that was trained to allow it (Matryoshka).
            truncate: cuts off the end of a text that is past `context_length`. Otherwise such a text is an error.
        """
        runner = self.runner_to("embed")
        runner.check_dimensions(dimensions)
        prefix = runner.encoder.tokenizer.choose_prompt(prompt, prompt_name)
        vectors = runner.run(runner.text_inputs(as_list(texts), prefix, self.context_length if truncate else None))
        check_finite(vectors)
        return runner.shortened(vectors, dimensions)

    def rerank(
        self, query: str, documents: Iterable[str], *, top_n: int | None = None, truncate: bool = False
    ) -> list[RankedDocument]:
        """Scores each document against the query, and returns the best `top_n`, best first.

        With `truncate`, a query and a document that are together past `context_length` are cut, the longer first.
        """
        runner = self.runner_to("rerank")
        if top_n is not None:
            check_count("top_n", top_n, 1)
        texts: list[Any] = as_list(documents)
        scores = runner.run(
            runner.encoder.tokenizer.encode_pairs(query, texts, self.context_length if truncate else None)
        )
        check_finite(scores)
        return rank(scores, texts, top_n)

    def update_params(self, new_params: Params | Model) -> None:
        """Replaces the weights, casting or quantizing the new ones to match. Prefill and the loop stay compiled.

        It also does `release_cache`, so open streams go on from their tokens, under the new weights.
        """
        self._check_task("generate")
        model = with_params(self._target, new_params)
        drafter = self.drafter
        if isinstance(drafter, SelfDrafter):  # its int4 copy is stale, and shares arrays that may have been donated
            self.release_cache()  # frees memory for the new copy
            drafter = replace(drafter, model=four_bit_copy(model))
        self._target = model
        self._drafter = drafter
        for engine, pair in zip(self.engines, self._models_by_replica(), strict=True):
            engine.replace_model(*pair)

    def set_lora(self, name: str, lora: Lora | str | PathLike[str]) -> None:
        """Adds an adapter, or replaces the one of that name. Nothing is compiled, and other adapters keep their cache.

        Open streams that use the adapter go on from their tokens, under the new weights.
        """
        check_name(name)
        adapter = lora if isinstance(lora, Lora) else load_lora(lora, self.model)
        with self._changing_lora(name):
            self._bank.put(name, adapter)

    def remove_lora(self, name: str) -> None:
        """Frees the adapter's room for another. Unfinished requests that use the adapter fail."""
        with self._changing_lora(name):
            self._bank.remove(name)

    def release_cache(self) -> None:
        """Frees the cache's memory, and forgets the prefixes in it. The next request allocates it again."""
        for engine in self.engines:
            engine.release_cache()

    def warm_up(self, batch: int = 1, tokens: int = 1, params: SamplingParams | None = None) -> None:
        """Compiles and times steps now, for up to `batch` requests at once of up to that many tokens each.

        Any sampling settings then run without compiling, but constrained requests only if `params` is constrained. On
        a GPU, settings like `params` run fastest: by default, greedy decoding and plain sampling.
        """
        if self.task != "generate":
            self.runner_to(self.task).warm_up()
            return
        for engine in self.engines:
            warm_up(engine, batch, tokens, [params] if params else [SamplingParams(), SamplingParams(temperature=1)])

    def wait_for_learning(self) -> list[dict[str, Any]]:
        """Blocks until the drafter has learned what it can from the replies so far. Returns a record for each round.

        A record has the `steps`, `examples` and `held_out` scores of `distill_drafter`'s, and says whether the round's
        drafter was `kept`. Raises `ModelError` if the latest round failed.
        """
        self._check_task("generate")
        if self._learner is None:
            raise ModelError("this LLM does not learn; give it a folder as `learn`")
        return self._learner.wait()

    def close(self) -> None:
        """Fails any open requests, ends learning, finishes writing `cache_dir`, and frees the model's memory.

        Later calls raise `ModelError`. A `Model` that the caller holds stays usable.
        """
        if self._is_closed:
            return
        self._is_closed = True
        self._encoder_runner = None
        if self.task != "generate":
            return
        if self._stop_learning:
            self._stop_learning()
        for engine in self._replicas:
            engine.close()
        del self._replicas, self._learner, self._target, self._drafter, self._bank, self._files, self._default_lora

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def engines(self) -> list[Engine]:
        """One for each replica along the mesh's `data` axis."""
        self._check_task("generate")
        return self._replicas

    def runner_to(self, task: Task) -> EncoderRunner:
        self._check_task(task)
        assert self._encoder_runner is not None
        return self._encoder_runner

    def _check_task(self, task: Task) -> None:
        if self._is_closed:
            raise ModelError("this LLM is closed")
        if task != self.task:
            raise wrong_task_error("this", self.task, task)

    @contextlib.contextmanager
    def _changing_lora(self, name: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for engine in self.engines:
                stack.enter_context(engine.replacing_lora(name))
            yield

    def _models_by_replica(self) -> list[tuple[Model, Drafter]]:
        models = (self._target, self._drafter)
        meshes = self._target.placement.replica_meshes()
        return [on_replica(models, mesh) for mesh in meshes] or [models]


def _task_of(model: Source | Model | Encoder, wanted: Task | None) -> Task:
    if isinstance(model, Source):
        return choose_task(model, wanted)
    task = model.task if isinstance(model, Encoder) else "generate"
    if wanted not in (None, task):
        raise ModelError(
            f"task is {wanted!r:.80}, and this was loaded as {KINDS[task]}; give its name or folder instead"
        )
    return task


def _as_encoder(
    model: Source | Encoder, quant: str | None, dtype: DTypeLike | None, max_model_len: int | None, route: str
) -> Encoder:
    if isinstance(model, Source):
        return read_encoder(model, quant, dtype, max_model_len, route)
    kind = "an Encoder that is already loaded"
    _refuse_options(
        kind, quant=quant, dtype=dtype, max_model_len=max_model_len, route=None if route == "auto" else route
    )
    return model


def _refuse_options(model: str, **options: object) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise ModelError(f"{given[0]} does not apply to {model}")


def _read_adapters(default: Any, named: Any, base: CheckpointInfo, base_name: str) -> dict[Name, Lora]:
    if not isinstance(named, Mapping | None):
        raise ModelError(f"loras must be a dict from names to adapters, not {named!r:.80}")
    for name in named or ():
        check_name(name)
    given = {**({} if default is None else {None: default}), **(named or {})}
    return {name: lora if isinstance(lora, Lora) else read_lora(lora, base, base_name) for name, lora in given.items()}
