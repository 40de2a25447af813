"""How many pages the cache gets."""

import jax

from jaxinfer.cache.paged import PAGE_SIZE, pages_for
from jaxinfer.errors import ModelError
from jaxinfer.host import format_bytes
from jaxinfer.models.decoder import Model
from jaxinfer.ops.memory import free_memory

_DEFAULT_CPU_CACHE_BYTES = 2 << 30  # a CPU shares its memory with everything else on the machine
_CONTEXTS_PER_ROW = 16  # or a small model would take gigabytes for conversations that it will never see


def count_pages(model: Model, max_batch: int, tokens: int | None, fraction: float | None) -> int:
    """For that many tokens, or else that fraction of the free memory."""
    layout, free = model.pool_layout, free_memory()
    page_bytes = layout.bytes_per_token * PAGE_SIZE
    if tokens is not None:
        pages = layout.usable_pages(pages_for(tokens), model.route)
        if pages * page_bytes > free:
            raise ModelError(
                f"a cache of {tokens} tokens needs {format_bytes(pages * page_bytes)}, "
                f"and {format_bytes(free)} are free; lower --cache-tokens"
            )
        return pages

    budget = int(free * (fraction or 0.5))
    if fraction is None and jax.default_backend() == "cpu":
        budget = min(budget, _DEFAULT_CPU_CACHE_BYTES)
    affordable = max(1, budget // page_bytes)
    # Rounded down to a few steps, so that a later process finds its compiled programs in the cache.
    step = max(1, 1 << affordable.bit_length() >> 3)
    contexts = max_batch * (_CONTEXTS_PER_ROW if fraction else 1)
    pages = min(contexts * pages_for(model.config.context_length), affordable // step * step)
    usable = layout.usable_pages(pages, model.route)
    return usable if usable == pages or usable * page_bytes <= 0.75 * free else pages // 2
