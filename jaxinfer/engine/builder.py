"""Sizes the KV cache from free memory, and puts an `Engine` together."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import jax

from jaxinfer.cache_files import read_cached, try_write_cached
from jaxinfer.decode.drafter import Drafter, models_of
from jaxinfer.digests import digest
from jaxinfer.engine.constraints import ConstraintCompiler
from jaxinfer.engine.draft_policy import DraftPolicy
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.hybrid_cache_manager import HybridCacheManager
from jaxinfer.engine.input_processor import InputProcessor
from jaxinfer.engine.kv_cache_manager import KVCacheManager
from jaxinfer.engine.kv_offloader import KVOffloader
from jaxinfer.engine.lora_bank import LoraBank
from jaxinfer.engine.model_runner import ModelRunner
from jaxinfer.engine.partial_pages import PartialPages
from jaxinfer.engine.pictures import PictureEncoder
from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.errors import ModelError, check_count
from jaxinfer.host import cache_folder, format_bytes
from jaxinfer.kv_cache.paged import PAGE_SIZE, pages_for
from jaxinfer.kv_cache.snapshots import SnapshotFolder
from jaxinfer.loading.tower import Tower
from jaxinfer.memory import free_memory
from jaxinfer.models.model import Model, cache_bytes_of
from jaxinfer.sharding import Placement
from jaxinfer.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_DEFAULT_CPU_CACHE_BYTES = 2 << 30  # a CPU shares its memory with everything else on the machine
_INTERPRETED_CACHE_BYTES = 2**28  # a kernel interpreter copies the cache, and would take days to fill it
_CONTEXTS_PER_ROW = 16  # or a small model would take gigabytes for conversations that it will never see
_THROUGHPUT_BATCH_FACTOR = 4
_STATE_CHECKPOINTS_PER_ROW = 3
_SMALLEST_KEPT_SHARE = 0.8  # `_count_that_fits` rounds to steps that are at most a fifth apart


@dataclass(frozen=True)
class EngineConfig:
    """The arguments of `LLM` that size the batch and the KV cache."""

    max_batch: int | None
    throughput: bool
    cache_tokens: int | None
    cache_fraction: float | None
    prefix_cache: bool
    cache_dir: str | PathLike[str] | None
    cache_dir_gb: float

    def __post_init__(self) -> None:
        tokens = self.cache_tokens
        fraction = self.cache_fraction
        disk_gb = self.cache_dir_gb
        for name, value in (("max_batch", self.max_batch), ("cache_tokens", tokens)):
            if value is not None:
                check_count(name, value, 1, error=ModelError)
        if fraction is not None and not (isinstance(fraction, float) and 0 < fraction < 1):
            raise ModelError(f"cache_fraction must be above 0 and below 1, not {fraction!r}")
        if fraction and tokens:
            raise ModelError("give cache_tokens or cache_fraction, not both")
        if not (isinstance(disk_gb, int | float) and 0 < disk_gb * 1e9 < math.inf):
            raise ModelError(f"cache_dir_gb must be a positive number, not {disk_gb!r}")
        if self.cache_dir is not None and not self.prefix_cache:
            raise ModelError("cache_dir keeps the prefix cache on disk, so it cannot go with prefix_cache off")

    def batch_for(self, target: Model) -> int:
        return self.max_batch or target.route.traits.default_batch * (
            _THROUGHPUT_BATCH_FACTOR if self.throughput else 1
        )

    def open_snapshots(self, placement: Placement) -> SnapshotFolder | None:
        if self.cache_dir is None:
            return None
        if placement.spans_hosts:
            raise ModelError("cache_dir needs all of the mesh on one host")
        return SnapshotFolder(Path(self.cache_dir), int(self.cache_dir_gb * 1e9))


def build_engine(
    target: Model,
    drafter: Drafter,
    tokenizer: Tokenizer,
    config: EngineConfig,
    pages: int,
    snapshots: SnapshotFolder | None,
    loras: LoraBank,
    tower: Tower | None,
) -> Engine:
    placement = target.placement
    models = models_of(target, drafter)
    max_batch = config.batch_for(target)
    if not placement.is_same_on_all_hosts(repr([model.route.arithmetic for model in models])):
        raise ModelError(f"the hosts differ in their kernels; this one has {target.route.description}")
    drafter_settings = drafter.sources, drafter.taps, getattr(drafter, "with_lookup", None)
    settings = *drafter_settings, target.precision, max_batch, target.config.context_length
    if not placement.is_same_on_all_hosts(repr(settings)):
        raise ModelError(
            f"the hosts differ in --draft, --quant, --max-batch or --max-model-len; this one has {settings}"
        )
    if not placement.is_same_on_all_hosts(repr(list(map(loras.find, [None, *loras.names])))):
        raise ModelError(f"the hosts differ in their adapters; this one has {loras.names}")

    wanted_slots = max_batch * (1 + _STATE_CHECKPOINTS_PER_ROW * config.prefix_cache)
    slots = placement.broadcast(count_slots(models, pages * PAGE_SIZE, wanted_slots, config.cache_fraction))
    if 0 < slots < max_batch:
        logger.warning("Memory holds the windows and states of %d sequences, so no more run at once", slots)

    context_length = min(target.config.context_length, pages * PAGE_SIZE)
    runner = ModelRunner(target, drafter, pages, slots, context_length, max_batch, loras)
    offloader = KVOffloader(snapshots, runner) if snapshots else None
    options: Any = {"has_draft_pool": len(models) > 1, "prefix_cache": config.prefix_cache, "offloader": offloader}
    cache = HybridCacheManager(pages, slots, runner.copy_slot, **options) if slots else KVCacheManager(pages, **options)
    vocabulary = target.unpadded_vocab_size, target.end_tokens
    constraints = ConstraintCompiler(tokenizer, *vocabulary, spans_hosts=placement.spans_hosts)
    pictures = PictureEncoder(tower) if tower else None
    inputs = InputProcessor(
        target.config, *vocabulary, tokenizer, context_length, constraints, loras, slots > 0, pictures
    )
    # Where passes are mixed, a few more tokens cost less than a copy.
    copies_pages = config.throughput and config.prefix_cache and not (runner.mixes or slots or len(models) > 1)
    partial_pages = PartialPages(cache, runner.copy_page) if copies_pages else None
    scheduler = Scheduler(
        cache, max_batch, runner.chunks, mixes=runner.mixes, throughput=config.throughput, partial_pages=partial_pages
    )
    return Engine(inputs, scheduler, runner, DraftPolicy(lambda: (runner.model, runner.drafter)), placement)


def count_pages(model: Model, max_batch: int, tokens: int | None, fraction: float | None) -> int:
    """Returns the KV cache's size in pages: enough for `tokens` if given, or else `fraction` of the free memory."""
    layout = model.cache_layout
    free = free_memory(model.placement.local_devices)
    if not layout.bytes_per_token:
        # Every layer keeps its state in a slot, so the target's pages take no memory and only count tokens.
        # A draft model's pages may take memory, but no more than `token_bytes` per token.
        token_bytes = max(1, sum(pool.bytes_per_token for pool in layout.pools))
        context_pages = pages_for(model.config.context_length)
        affordable_pages = min(_count_that_fits(free, fraction, token_bytes * PAGE_SIZE), 2 * max_batch * context_pages)
        return pages_for(tokens) if tokens else max(context_pages, affordable_pages)
    page_bytes = layout.bytes_per_token * PAGE_SIZE
    if tokens is not None:
        pages = layout.usable_pages(pages_for(tokens), model.route)
        if pages * page_bytes > free:
            raise ModelError(
                f"a cache of {tokens} tokens needs {format_bytes(pages * page_bytes)}, "
                f"and {format_bytes(free)} are free; lower --cache-tokens"
            )
        return pages

    contexts = max_batch * (_CONTEXTS_PER_ROW if fraction else 1)
    pages = min(contexts * pages_for(model.config.context_length), _count_that_fits(free, fraction, page_bytes))
    if model.route.traits.is_interpreted and fraction is None:
        pages = min(pages, _INTERPRETED_CACHE_BYTES // page_bytes)
    usable_pages = layout.usable_pages(pages, model.route)
    return usable_pages if usable_pages == pages or usable_pages * page_bytes <= 0.75 * free else pages // 2


def count_slots(models: Sequence[Model], tokens: int, wanted: int, fraction: float | None) -> int:
    """Returns how many slots, up to `wanted`, fit in the memory that the pages leave. 0 if no model needs slots."""
    if not (slot_bytes := cache_bytes_of(models, slots=1)):
        return 0
    free = free_memory(models[0].placement.local_devices) - cache_bytes_of(models, tokens)
    if slot_bytes > free:
        raise ModelError(
            f"a sequence's windows and states need {format_bytes(slot_bytes)}, "
            f"and the cache's pages leave {format_bytes(max(free, 0))}; see --cache-tokens and --kv-dtype"
        )
    return min(wanted, _count_that_fits(free, fraction, slot_bytes))


def _count_that_fits(free: int, fraction: float | None, size: int) -> int:
    budget = int(free * (fraction or 0.5))
    if fraction is None and jax.default_backend() == "cpu":
        budget = min(budget, _DEFAULT_CPU_CACHE_BYTES)
    count = max(1, budget // size)
    # Rounded down to a few steps, so that a later process finds its compiled programs in the cache.
    step = max(1, 1 << count.bit_length() >> 3)
    count = count // step * step
    return _stabilize_count(count, (size, fraction)) if fraction else count


def _stabilize_count(count: int, key: object) -> int:
    """Returns the last start's count if that is a little lower than `count`. Otherwise saves and returns `count`.

    Free memory drifts between starts and may lie near a rounding step, and another count means compiling again.
    """
    path = cache_folder() / "sizes" / digest(key)
    last = int(read_cached(path) or 0)
    if _SMALLEST_KEPT_SHARE * count <= last <= count:
        return last
    try_write_cached(path, b"%d" % count, "the cache's size")
    return count
