"""Allocates pages of the KV cache to requests, and reuses the pages of prefixes that are in memory or on disk."""

import time

from jaxinfer.engine.kv_offloader import KVOffloader
from jaxinfer.engine.request import Request, RequestBlocks
from jaxinfer.kv_cache.allocator import Key, PageAllocator
from jaxinfer.kv_cache.paged import PAGE_SIZE, pages_for

_NS_PER_PAGE = 1000  # by which a later page counts as older, so that a conversation's end leaves the disk first


class KVCacheManager:
    """Tracks which pages each request holds, and keeps full pages in the prefix cache.

    A page is published to the prefix cache once the target and the draft model have both filled it, and is never
    written after that.
    """

    _disk_seconds_per_step = 0.2  # after which other requests get a turn

    def __init__(
        self, pages: int, *, has_draft_pool: bool, prefix_cache: bool, offloader: KVOffloader | None = None
    ) -> None:
        self.pages = PageAllocator(pages)
        self.offloader = offloader
        self._has_draft_pool = has_draft_pool
        self._prefix_cache = prefix_cache
        self._draft_can_catch_up = has_draft_pool and not (offloader and offloader.draft_needs_target_states)

    @property
    def can_admit(self) -> bool:
        return True

    def admit(self, request: Request) -> None:
        request.blocks = RequestBlocks(draft_cached=0 if self._has_draft_pool else None)
        self._restore_prefix(request, disk_seconds=0)

    def free(self, request: Request) -> None:
        self.pages.release(request.blocks.pages)
        request.blocks = RequestBlocks()

    def reset(self) -> None:
        """Forgets every page, after the pools are lost. Every request must then be admitted again."""
        self.pages = PageAllocator(self.pages.total)

    def pages_needed(self, request: Request) -> int:
        """How many more pages the request's present tokens need, not counting pages that it can share."""
        held = len(request.blocks.pages)
        while self._may_reuse(request, held) and self.pages.is_held(request.keys[held]):
            held += 1
        return max(pages_for(len(request.tokens)) - self._count_skippable_pages(request, held), 0)

    def cached_prefix(self, request: Request) -> int:
        """How many of a new request's first tokens have their pages in memory."""
        pages = 0
        while self._may_reuse(request, pages) and self.pages.has(request.keys[pages]):
            pages += 1
        return pages * PAGE_SIZE

    def resize(self, request: Request, tokens: int) -> bool:
        """Grows or shrinks the request's pages to hold `tokens` tokens, as far as pages are available.

        Returns whether the request got all the pages that it needs.
        """
        pages = request.blocks.pages
        count = pages_for(tokens)
        self.pages.release(pages[count:])
        del pages[count:]
        pages += self.pages.take(min(count - len(pages), self.pages.available))
        return len(pages) == count

    def reuse_prefix(self, request: Request) -> bool:
        """Skips the tokens that are cached. Returns whether it read from disk, which is enough work for one step."""
        return self._restore_prefix(request, self._disk_seconds_per_step)

    def will_supply(self, other: Request, request: Request) -> bool:
        """Whether the request could reuse its next page from `other`, once `other` has filled that page."""
        index = request.blocks.cached // PAGE_SIZE
        end = (index + 1) * PAGE_SIZE
        return self._may_reuse(request, index) and request.shares_prefix(other, end)

    def publish(self, request: Request) -> None:
        """Adds the request's full pages to the prefix cache."""
        blocks = request.blocks
        request.most_cached = max(request.most_cached, blocks.cached)
        if self._prefix_cache:
            request.extend_keys()
            for index in range(blocks.published, self._count_publishable_tokens(blocks) // PAGE_SIZE):
                self.pages.publish(blocks.pages[index], request.keys[index])
                if self.offloader:
                    age = disk_age(blocks, index)
                    self.offloader.save(request.keys[index], "page", blocks.pages[index], age)
                blocks.published += 1

    def draft_lag(self, request: Request) -> int:
        """The tokens that the draft model must compute before every full page can be published."""
        blocks = request.blocks
        if not self._prefix_cache or blocks.draft_cached is None:
            return 0
        return max(blocks.cached // PAGE_SIZE * PAGE_SIZE - blocks.draft_cached, 0)

    def _restore_prefix(self, request: Request, disk_seconds: float) -> bool:
        """Gives the request the longest run of cached pages that follows the pages it holds.

        Returns whether any page came from disk.
        """
        blocks = request.blocks
        first = len(request.blocks.pages)
        if blocks.cached != first * PAGE_SIZE:
            return False
        # A draft model that lags will write to the later pages, so from there on no page can be shared.
        draft_keeps_up = blocks.published == first
        found: list[int] = []
        pages_with_draft = pages_from_disk = 0
        deadline = time.monotonic() + disk_seconds
        while self._may_reuse(request, index := first + len(found)):
            page = self.pages.acquire(request.keys[index]) if draft_keeps_up else None
            if page is None and disk_seconds and (not pages_from_disk or time.monotonic() < deadline):
                page, draft_keeps_up = self._read_page(request.keys[index], with_draft=draft_keeps_up)
                pages_from_disk += page is not None
            if page is None:
                break
            found.append(page)
            pages_with_draft += draft_keeps_up

        if usable_pages := self._keep_usable_pages(request, found):
            blocks.pages += usable_pages
            blocks.cached += len(usable_pages) * PAGE_SIZE
            if blocks.draft_cached is not None:
                blocks.draft_cached += min(pages_with_draft, len(usable_pages)) * PAGE_SIZE
            request.count_cache_hit()
            self.publish(request)
        return pages_from_disk > 0

    def _read_page(self, key: Key, *, with_draft: bool) -> tuple[int | None, bool]:
        """Returns a page from disk, if it is there, and whether it holds the draft model's part too."""
        if not (self.offloader and self.pages.available and self.offloader.has(key)):  # before evicting a page for it
            return None, False
        (page,) = self.pages.take(1)
        if with_draft and self.offloader.restore(key, "page", page):
            self.pages.publish(page, key)
            return page, True
        if self._draft_can_catch_up and self.offloader.restore(key, "page", page, target_only=True):
            return page, False
        self.pages.release([page])
        return None, False

    def _may_reuse(self, request: Request, index: int) -> bool:
        if not self._prefix_cache or (index + 1) * PAGE_SIZE > request.reusable:
            return False
        request.extend_keys()
        return True

    def _keep_usable_pages(self, request: Request, found: list[int]) -> list[int]:
        """Returns the `found` cached pages that the request can skip, and releases the rest. Here, all are usable."""
        return found

    def _count_skippable_pages(self, request: Request, pages: int) -> int:
        """How many leading pages the request could skip, if its first `pages` pages are cached."""
        return pages

    def _count_publishable_tokens(self, blocks: RequestBlocks) -> int:
        return blocks.cached if blocks.draft_cached is None else blocks.draft_cached


def disk_age(blocks: RequestBlocks, page: int) -> int:
    """The modification time, in ns, to give a page's snapshot on disk. A later page counts as older."""
    return blocks.since_ns - page * _NS_PER_PAGE
