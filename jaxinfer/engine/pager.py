"""Gives requests their pages: shared ones, ones from disk, or blank ones.

A page is published once the target and the draft model have both filled it, and is never written after that.
"""

from jaxinfer.cache.allocator import PageAllocator, extend_keys
from jaxinfer.cache.paged import PAGE_SIZE, pages_for
from jaxinfer.engine.archive import Archive
from jaxinfer.engine.request import Lease, Request

_RESTORED_PAGES_PER_TURN = 64
_NS_PER_PAGE = 1000  # by which a later page counts as older, so that a conversation's end leaves the disk first


def age_of(lease: Lease, page: int) -> int:
    return lease.since_ns - page * _NS_PER_PAGE


class Pager:
    def __init__(self, pages: int, *, has_draft_pool: bool, shares: bool, archive: Archive | None = None) -> None:
        self.allocator = PageAllocator(pages)
        self.shares, self.archive = shares, archive
        self._has_draft_pool = has_draft_pool

    @property
    def can_open(self) -> bool:
        return True

    def open(self, request: Request) -> None:
        request.lease = Lease(draft_cached=0 if self._has_draft_pool else None)
        self._adopt(request)

    def close(self, request: Request) -> None:
        self.allocator.release(request.lease.pages)
        request.lease = Lease()

    def forget(self) -> None:
        """After the pools were lost. Every request must then be opened anew."""
        self.allocator = PageAllocator(self.allocator.total)

    def demand(self, request: Request) -> int:
        """The available pages that it still needs for the tokens that it has."""
        held = len(request.lease.pages)
        while self._may_reuse(request, held) and self.allocator.is_held(request.keys[held]):
            held += 1
        return max(pages_for(len(request.tokens)) - self._skippable(request, held), 0)

    def resize(self, request: Request, tokens: int) -> bool:
        """Leaves it the pages for that many tokens, or as many as can be had. Returns whether that was all."""
        pages, count = request.lease.pages, pages_for(tokens)
        self.allocator.release(pages[count:])
        del pages[count:]
        pages += self.allocator.take(min(count - len(pages), self.allocator.available))
        return len(pages) == count

    def reuse(self, request: Request) -> bool:
        """Skips what is in memory or on disk. Returns whether it read from disk, which is work for one turn."""
        self._adopt(request)
        restored = 0
        while restored < _RESTORED_PAGES_PER_TURN and self._restore(request):
            restored += 1
            self.settle(request)
            self._adopt(request)
        return restored > 0

    def settle(self, request: Request, *, patient: bool = True) -> None:
        """After a run: takes back the pages that it did not need, and publishes those that it filled."""
        lease = request.lease
        self.resize(request, lease.cached)
        request.reached = max(request.reached, lease.cached)
        if self.shares:
            extend_keys(request.keys, request.tokens, request.scope)
            for index in range(lease.published, self._shareable(lease) // PAGE_SIZE):
                self.allocator.publish(lease.pages[index], request.keys[index])
                if self.archive:
                    self.archive.keep(request.keys[index], lease.pages[index], age_of(lease, index), patient=patient)
                lease.published += 1

    def draft_lag(self, request: Request) -> int:
        """The tokens that the draft model must take in before every full page can be published."""
        lease = request.lease
        if not self.shares or lease.draft_cached is None:
            return 0
        return max(lease.cached // PAGE_SIZE * PAGE_SIZE - lease.draft_cached, 0)

    def _skippable(self, request: Request, pages: int) -> int:
        """How many of its first pages it can use, if they are there."""
        return pages

    def _shareable(self, lease: Lease) -> int:
        return lease.cached if lease.draft_cached is None else lease.draft_cached

    def _may_reuse(self, request: Request, index: int) -> bool:
        if not self.shares or (index + 1) * PAGE_SIZE > request.reusable:
            return False
        extend_keys(request.keys, request.tokens, request.scope)
        return True

    def _adopt(self, request: Request) -> None:
        lease = request.lease
        while lease.cached == lease.published * PAGE_SIZE and self._may_reuse(request, lease.published):
            if (page := self.allocator.share(request.keys[lease.published])) is None:
                return
            self._skip(request, page, drafted=True)
            self.settle(request, patient=False)  # what the disk has lost can wait for a later turn

    def _restore(self, request: Request) -> bool:
        lease, index = request.lease, len(request.lease.pages)
        aligned = lease.cached == index * PAGE_SIZE
        if not (self.archive and aligned and self.allocator.available and self._may_reuse(request, index)):
            return False
        key, (page,) = request.keys[index], self.allocator.take(1)
        together = self.archive.is_all_or_none
        if not (self.archive.restore_all(key, "page", page) if together else self.archive.restore(0, key, page)):
            self.allocator.release([page])
            return False
        drafted = together or (lease.draft_cached == lease.cached and self.archive.restore(1, key, page))
        self._skip(request, page, drafted=drafted)
        return True

    def _skip(self, request: Request, page: int, *, drafted: bool) -> None:
        lease = request.lease
        lease.pages.append(page)
        lease.cached += PAGE_SIZE
        if drafted and lease.draft_cached is not None:
            lease.draft_cached = lease.cached
        request.cached_tokens += max(min(lease.cached, request.prompt_length) - request.reached, 0)
        request.reached = max(request.reached, lease.cached)
