"""Who holds which page of the pool."""

import heapq
from collections.abc import Sequence


class PageAllocator:
    """Every page is either free or held once. The lowest go first, so a sequence's pages tend to adjoin."""

    def __init__(self, pages: int) -> None:
        self.total = pages
        self._free = list(range(pages))  # a heap
        self._held: set[int] = set()

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        if count > self.free:
            raise ValueError(f"{count} pages were asked for, and {self.free} are free")
        pages = [heapq.heappop(self._free) for _ in range(count)]
        self._held.update(pages)
        return pages

    def release(self, pages: Sequence[int]) -> None:
        if len(self._held.intersection(pages)) != len(pages):
            raise ValueError(f"not all of the pages {list(pages)} are held")
        self._held.difference_update(pages)
        for page in pages:
            heapq.heappush(self._free, page)
