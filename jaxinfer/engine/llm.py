"""The `LLM` class: text in, text out."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxinfer.cache.paged import PAGE_SIZE
from jaxinfer.cache.snapshots import SnapshotFolder
from jaxinfer.decode.drafter import Drafter
from jaxinfer.defaults import DEFAULT_CACHE_DIR_GB, DEFAULT_MAX_BATCH, DEFAULT_MODEL
from jaxinfer.engine.archive import Archive
from jaxinfer.engine.completion import Completion
from jaxinfer.engine.drafting import Draft, DraftChoice
from jaxinfer.engine.intake import Intake, Prompt, is_conversation, is_several
from jaxinfer.engine.pager import Pager
from jaxinfer.engine.params import SamplingParams
from jaxinfer.engine.pool_size import count_pages, count_slots, pool_bytes
from jaxinfer.engine.programs import models_of
from jaxinfer.engine.request import Request
from jaxinfer.engine.runner import Runner
from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.engine.slot_pager import SlotPager
from jaxinfer.engine.stream import Stream, complete_all
from jaxinfer.errors import ModelError, RequestError
from jaxinfer.loading.blueprint import Blueprint
from jaxinfer.loading.chat import Message
from jaxinfer.loading.generation_config import read_sampling_defaults
from jaxinfer.loading.model import Progress, read_model
from jaxinfer.loading.replacement import with_params
from jaxinfer.loading.source import open_source
from jaxinfer.loading.tokenizer import Tokenizer, require_tokenizer
from jaxinfer.models.model import Model
from jaxinfer.models.weights import Params
from jaxinfer.ops.placement import Placement

logger = logging.getLogger(__name__)

_BOOKMARKS_PER_ROW = 3


class LLM:
    """A model with its tokenizer, cache and drafter. Any number of threads may call it, and they share a batch.

    Args:
        model: a Hugging Face repository, or a folder: in transformers' format, or from `quantize`.
        quant: "int8", "int4", "fp8", "fp4" (which is "nvfp4") or "mxfp4" rounds the matrices as they are read.
        dtype: of the cache and of unquantized matrices. By default, the checkpoint's.
        kv_dtype: "int8" or "fp8" keeps the cache in 8 bits.
        draft: what guesses ahead, which changes the speed and not the output. "lookup" copies from earlier
            text; a smaller model (a name, a folder or a `Model`) works with lookup, and so does a trained
            drafter (DFlash, EAGLE-3, or from `distill_drafter`); "auto" is lookup with the model's small
            sibling, if it has one. Also "none", or a `Drafter` of your own.
        draft_quant: as `quant`, for a draft model that is loaded here.
        draft_lookup: False has such a model draft alone, to measure it.
        max_batch: the most requests that run together.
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
    context_length: int  # the model's, or less if the cache is smaller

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
        max_batch: int = DEFAULT_MAX_BATCH,
        cache_tokens: int | None = None,
        cache_fraction: float | None = None,
        prefix_cache: bool = True,
        cache_dir: str | PathLike[str] | None = None,
        cache_dir_gb: float = DEFAULT_CACHE_DIR_GB,
        route: str = "auto",
        mesh: Mesh | None = None,
        progress: Progress | None = None,
    ) -> None:
        _check_sizes(max_batch, cache_tokens, cache_fraction, cache_dir_gb)
        if cache_dir is not None and not prefix_cache:
            raise ModelError("cache_dir keeps the prefix cache on disk, so it cannot go with prefix_cache off")
        if cache_dir is not None and Placement.on(mesh).spans_hosts:
            raise ModelError("cache_dir needs all of the mesh on one host")
        self._source = source = open_source(model)
        blueprint = Blueprint.read(source)
        self.tokenizer = tokenizer = require_tokenizer(source)
        choice = DraftChoice(draft, draft_quant, draft_lookup, source, tokenizer)
        folder = None if cache_dir is None else SnapshotFolder(Path(cache_dir), int(cache_dir_gb * 1e9))
        target = read_model(blueprint, tokenizer, quant, dtype, kv_dtype, route, progress, mesh)

        placement = target.placement
        pages = placement.agree(count_pages(target, max_batch, cache_tokens, cache_fraction))
        self.cache_tokens = pages * PAGE_SIZE
        self.context_length = min(target.config.context_length, self.cache_tokens)
        self._draft, self._drafter = choice.load(target, route, self.cache_tokens, progress)
        settings = self.drafter.sources, self.drafter.taps, draft_lookup, target.precision, max_batch
        if not placement.is_same_on_all_hosts(repr([one.route.arithmetic for one in models_of(target, self.drafter)])):
            raise ModelError(f"the hosts differ in their kernels; this one has {target.route.description}")
        if not placement.is_same_on_all_hosts(repr(settings)):
            raise ModelError(f"the hosts differ in --draft, --quant or --max-batch; this one drafts with {self.draft}")
        wanted = max_batch * (1 + _BOOKMARKS_PER_ROW * prefix_cache)
        models = models_of(target, self.drafter)
        slots = placement.agree(count_slots(models, self.cache_tokens, wanted, cache_fraction))
        if 0 < slots < max_batch:
            logger.warning("Memory holds the windows and states of %d sequences, so no more run at once", slots)

        runner = Runner(target, self.drafter, pages, slots, self.context_length)
        archive = Archive(folder, runner) if folder else None
        sharing: dict[str, Any] = {"has_draft_pool": len(runner.models) > 1, "shares": prefix_cache, "archive": archive}
        pager = SlotPager(pages, slots, runner.copy_slot, **sharing) if slots else Pager(pages, **sharing)
        self._scheduler = Scheduler(runner, pager, max_batch, placement)
        self._intake = Intake(target.config, target.token_count, tokenizer, self.context_length)

    @property
    def model(self) -> Model:
        """The pytree, which `jaxinfer.logits` and `jaxinfer.generate` take too."""
        return self._scheduler.runner.model

    @property
    def draft(self) -> str:
        """The name of the drafter in use."""
        return self._draft

    @property
    def drafter(self) -> Drafter:
        """The pytree, which `jaxinfer.generate` takes too."""
        return self._drafter

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The fields of `SamplingParams` that the model's generation_config.json sets; see `from_model` there."""
        return read_sampling_defaults(self._source)

    @property
    def cache_bytes(self) -> int:
        """Of all the pools, on each device."""
        runner = self._scheduler.runner
        return pool_bytes(runner.models, self.cache_tokens, runner.slots)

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
        return complete_all(self._scheduler, _requests(self._intake.request, prompts, each))

    def chat(self, messages: Sequence[Message], params: SamplingParams | None = None) -> Completion:
        """The assistant's next turn, through the model's chat template."""
        if not is_conversation(messages):
            raise RequestError(f"messages must be a list of dicts with a role and a content, not {messages!r:.80}")
        return self.generate([messages], params)[0]

    def stream(self, prompt_or_messages: Prompt, params: SamplingParams | None = None) -> Stream:
        """An iterator of text chunks, which join to the text that `generate` or `chat` gives."""
        return Stream(self._scheduler, self._intake.request(prompt_or_messages, params))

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
        requests = _requests(self._intake.scoring, texts, each)
        return [one.prompt_logprobs or [] for one in complete_all(self._scheduler, requests)]

    def update_params(self, new_params: Params | Model) -> None:
        """Runs with these weights from now on, cast or rounded as its own are. Prefill and the loop stay compiled.

        It also does `release_cache`, so open streams go on from their tokens, under the new weights.
        """
        self._scheduler.replace_model(with_params(self.model, new_params))

    def release_cache(self) -> None:
        """Frees the cache's memory, and forgets the prefixes in it. The next request allocates it again."""
        self._scheduler.release()

    def warm_up(self, batch: int = 1, tokens: int = 1, params: SamplingParams | None = None) -> None:
        """Compiles and times steps now, for up to `batch` requests at once of up to that many tokens each.

        Any settings then run without compiling. On a GPU, those like `params` run fastest: by default, greedy
        decoding and plain sampling.
        """
        self._scheduler.warm_up(
            batch, tokens, [params] if params else [SamplingParams(), SamplingParams(temperature=1)]
        )


def parts_of(llm: LLM) -> tuple[Intake, Scheduler]:
    """For the server, which runs the engine itself."""
    return llm._intake, llm._scheduler


def _as_list(prompts: str | Iterable[Prompt]) -> list[Prompt]:
    if isinstance(prompts, Mapping | bytes) or not isinstance(prompts, Iterable):
        raise RequestError(f"prompts must be a text or a list of prompts, not {prompts!r:.80}")
    return [prompts] if isinstance(prompts, str) else list(prompts)


def _requests(make: Callable[[Prompt, Any], Request], prompts: Sequence[Prompt], each: Sequence[Any]) -> list[Request]:
    """All are checked before any runs."""
    requests = []
    for index, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
        try:
            requests.append(make(prompt, own))
        except RequestError as error:
            raise RequestError(f"prompt {index}: {error}" if len(prompts) > 1 else str(error)) from None
    return requests


def _check_sizes(max_batch: int, cache_tokens: int | None, cache_fraction: float | None, cache_dir_gb: float) -> None:
    for name, value in (("max_batch", max_batch), ("cache_tokens", 1 if cache_tokens is None else cache_tokens)):
        if type(value) is not int or value < 1:
            raise ModelError(f"{name} must be a whole number of at least 1, not {value!r}")
    if cache_fraction is not None and not (isinstance(cache_fraction, float) and 0 < cache_fraction < 1):
        raise ModelError(f"cache_fraction must be above 0 and below 1, not {cache_fraction!r}")
    if cache_fraction and cache_tokens:
        raise ModelError("give cache_tokens or cache_fraction, not both")
    if not (isinstance(cache_dir_gb, int | float) and 0 < cache_dir_gb * 1e9 < math.inf):
        raise ModelError(f"cache_dir_gb must be a positive number, not {cache_dir_gb!r}")
