"""How many pages and slots the cache gets."""

from collections.abc import Sequence

import jax

from jaxinfer.cache.paged import PAGE_SIZE, pages_for
from jaxinfer.errors import ModelError
from jaxinfer.host import format_bytes
from jaxinfer.models.model import Model
from jaxinfer.ops.memory import free_memory

_DEFAULT_CPU_CACHE_BYTES = 2 << 30  # a CPU shares its memory with everything else on the machine
_CONTEXTS_PER_ROW = 16  # or a small model would take gigabytes for conversations that it will never see


def count_pages(model: Model, max_batch: int, tokens: int | None, fraction: float | None) -> int:
    """For that many tokens, or else that fraction of the free memory."""
    layout, free = model.cache_layout.pages, free_memory(model.placement.local_devices)
    if layout is None:
        # Every layer keeps a slot, so pages only count tokens. A draft model's may be real, and no larger than these.
        token_bytes = model.cache_layout.rings.bytes_per_token if model.cache_layout.rings else 1
        longest = pages_for(model.config.context_length)
        affordable = min(_affordable(free, fraction, token_bytes * PAGE_SIZE), 2 * max_batch * longest)
        return pages_for(tokens) if tokens else max(longest, affordable)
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
    pages = min(contexts * pages_for(model.config.context_length), _affordable(free, fraction, page_bytes))
    usable = layout.usable_pages(pages, model.route)
    return usable if usable == pages or usable * page_bytes <= 0.75 * free else pages // 2


def pool_bytes(models: Sequence[Model], tokens: int = 0, slots: int = 0) -> int:
    """On each device."""
    return sum(tokens * one.cache_layout.bytes_per_token + slots * one.cache_layout.bytes_per_slot for one in models)


def count_slots(models: Sequence[Model], tokens: int, wanted: int, fraction: float | None) -> int:
    """From the memory that the pages of that many tokens leave. There are none if no model needs them."""
    if not (slot_bytes := pool_bytes(models, slots=1)):
        return 0
    free = free_memory(models[0].placement.local_devices) - pool_bytes(models, tokens)
    if slot_bytes > free:
        raise ModelError(
            f"a sequence's windows and states need {format_bytes(slot_bytes)}, "
            f"and the cache's pages leave {format_bytes(max(free, 0))}; see --cache-tokens and --kv-dtype"
        )
    return min(wanted, _affordable(free, fraction, slot_bytes))


def _affordable(free: int, fraction: float | None, size: int) -> int:
    budget = int(free * (fraction or 0.5))
    if fraction is None and jax.default_backend() == "cpu":
        budget = min(budget, _DEFAULT_CPU_CACHE_BYTES)
    count = max(1, budget // size)
    # Rounded down to a few steps, so that a later process finds its compiled programs in the cache.
    step = max(1, 1 << count.bit_length() >> 3)
    return count // step * step
