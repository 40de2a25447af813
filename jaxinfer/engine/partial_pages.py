"""Reuses the part of a common prefix that does not fill a page, by copying another request's page."""

from collections.abc import Callable, Iterable

from jaxinfer.engine.kv_cache_manager import KVCacheManager
from jaxinfer.engine.request import Request
from jaxinfer.kv_cache.paged import PAGE_SIZE
from jaxinfer.text.common_prefix import common_prefix_length

_FEWEST_TOKENS = 2  # that are worth a copy


class PartialPages:
    """It pays where prefill is bound by arithmetic and prompts are short. The model must have no slots."""

    def __init__(self, cache: KVCacheManager, copy_page: Callable[[int, int], None]) -> None:
        self._cache = cache
        self._copy_page = copy_page

    def reuse(self, request: Request, others: Iterable[Request]) -> None:
        """Starts the request's next page from the page of one of `others` that has the most of its tokens."""
        blocks = request.blocks
        index = len(blocks.pages)
        if blocks.cached != index * PAGE_SIZE or request.pictures:
            return
        counts = {other: _common_tokens(request, other) for other in others}
        source = max(counts, key=counts.__getitem__)
        if counts[source] >= _FEWEST_TOKENS and self._cache.resize(request, blocks.cached + counts[source]):
            # The rest of the copy is overwritten before it is read, as a rejected guess is.
            self._copy_page(source.blocks.pages[index], blocks.pages[index])
            blocks.cached += counts[source]
            request.count_cache_hit()
            self._cache.publish(request)


def _common_tokens(request: Request, other: Request) -> int:
    """How many tokens of the request's next page `other` has computed, after the same earlier tokens."""
    start = request.blocks.cached
    end = min(start + PAGE_SIZE - 1, request.reusable, other.blocks.cached)
    if other.pictures or end <= start:
        return 0
    count = common_prefix_length(request.tokens[start:end], other.tokens[start:end])
    return count if count and request.shares_prefix(other, start + count) else 0
