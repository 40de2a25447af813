"""The pager for models with sliding windows or recurrent layers, which keep each sequence's state in a slot.

A slot serves one length only, so pages alone do not let a request skip tokens. Prefill pauses at a few page edges,
and leaves a copy of its slot there, a bookmark, under that page's key. A request starts from its latest bookmark.
"""

from collections.abc import Callable

from jaxinfer.cache.allocator import Key, PageAllocator
from jaxinfer.cache.paged import PAGE_SIZE
from jaxinfer.engine.archive import Archive
from jaxinfer.engine.pager import Pager, age_of
from jaxinfer.engine.request import Lease, Request

_UNSETTLED_END = 8  # tokens of a prompt that the next turn may not share, as templates drop the opening of a thought
_FIRST_MILESTONE = 128  # then at each doubling, so that a long prompt leaves few


class SlotPager(Pager):
    def __init__(
        self,
        pages: int,
        slots: int,
        copy_slot: Callable[[int, int], None],
        *,
        has_draft_pool: bool,
        shares: bool,
        archive: Archive | None = None,
    ) -> None:
        super().__init__(pages, has_draft_pool=has_draft_pool, shares=shares, archive=archive)
        self.slots, self._copy_slot = PageAllocator(slots), copy_slot

    @property
    def can_open(self) -> bool:
        return self.slots.available > 0

    def open(self, request: Request) -> None:
        last_pause = max(len(request.tokens) - _UNSETTLED_END, 0) // PAGE_SIZE * PAGE_SIZE
        draft_cached = 0 if self._has_draft_pool else None
        request.lease = Lease(draft_cached=draft_cached, slot=self.slots.take(1)[0], last_pause=last_pause)

    def close(self, request: Request) -> None:
        self.slots.release([request.lease.slot])
        for key in reversed(request.lease.milestones):
            self.slots.evict_first(key)
        super().close(request)

    def forget(self) -> None:
        super().forget()
        self.slots = PageAllocator(self.slots.total)

    def reuse(self, request: Request) -> bool:
        """Skips to the latest bookmark, and sets the next pause."""
        lease = request.lease
        if self.shares:
            all_published = lease.cached == lease.published * PAGE_SIZE
            if all_published and lease.cached >= lease.fork:  # on the way to its fork, it has looked already
                self._resume(request)
            milestone = max(_FIRST_MILESTONE, 1 << lease.cached.bit_length())
            pauses = lease.fork, lease.last_pause, min(milestone, lease.last_pause)
            lease.pause = min((pause for pause in pauses if pause > lease.cached), default=None)
        return False

    def settle(self, request: Request, *, patient: bool = True) -> None:
        super().settle(request, patient=patient)
        lease = request.lease
        if lease.cached == lease.pause:
            self._bookmark(request, lasting=lease.pause in (lease.fork, lease.last_pause), patient=patient)
            lease.pause = None

    def draft_lag(self, request: Request) -> int:
        return 0

    def _skippable(self, request: Request, pages: int) -> int:
        own = len(request.lease.pages)
        return next((count for count in range(pages, own, -1) if self.slots.has(request.keys[count - 1])), own)

    def _shareable(self, lease: Lease) -> int:
        """No bookmark could make use of later pages."""
        return min(super()._shareable(lease), max(lease.last_pause, lease.fork))

    def _resume(self, request: Request) -> None:
        lease, first = request.lease, request.lease.published
        found: list[int] = []
        while self._may_reuse(request, at := first + len(found)) and (page := self._find(request.keys[at])) is not None:
            found.append(page)
        lease.fork = (first + len(found)) * PAGE_SIZE
        while found and not self._load(request.keys[first + len(found) - 1], lease.slot):
            self.allocator.release([found.pop()])
        for page in found:
            self._skip(request, page, drafted=True)
        if found:
            super().settle(request, patient=False)
            self._bookmark(request, lasting=True, patient=False)

    def _find(self, key: Key) -> int | None:
        """Holds a page that every model has filled."""
        if (page := self.allocator.share(key)) is not None or not (self.archive and self.allocator.available):
            return page
        if not self.archive.has(key):  # before a page is evicted for it
            return None
        (page,) = self.allocator.take(1)
        if self.archive.restore_all(key, "page", page):
            self.allocator.publish(page, key)
            return page
        self.allocator.release([page])
        return None

    def _load(self, key: Key, slot: int) -> bool:
        if (bookmark := self.slots.share(key)) is None:
            return bool(self.archive and self.archive.restore_all(key, "slot", slot))
        self._copy_slot(bookmark, slot)
        self.slots.release([bookmark])
        return True

    def _bookmark(self, request: Request, *, lasting: bool, patient: bool) -> None:
        """One that is not `lasting` stays off the disk, and is the first to make room once its request is over."""
        lease, index = request.lease, request.lease.cached // PAGE_SIZE - 1
        if lease.draft_cached not in (None, lease.cached):
            return
        key = request.keys[index]
        if (bookmark := self.slots.share(key)) is not None:
            self.slots.release([bookmark])
        elif self.slots.available:
            (bookmark,) = self.slots.take(1)
            self._copy_slot(lease.slot, bookmark)
            self.slots.publish(bookmark, key)
            self.slots.release([bookmark])
            lease.milestones += [] if lasting else [key]
        if lasting and self.archive:
            self.archive.keep(key, lease.slot, age_of(lease, index + 1), patient=patient, unit="slot")
