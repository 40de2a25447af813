"""Prefix caching for models with sliding windows or recurrent layers, which keep each sequence's state in a slot.

A slot's state is valid for one length only, so cached pages alone do not let a request skip tokens. Prefill pauses at a
few page boundaries, and saves a copy of its slot there, a state checkpoint, under that page's key. A request starts
from the last checkpoint in its prefix.
"""

import math
from collections.abc import Callable
from typing import Any

from jaxinfer.engine.kv_cache_manager import KVCacheManager, disk_age
from jaxinfer.engine.request import Request, RequestBlocks
from jaxinfer.kv_cache.allocator import Key, PageAllocator
from jaxinfer.kv_cache.paged import PAGE_SIZE

_UNSHARED_END = 8  # tokens of a prompt that the next turn may not share, as templates drop the opening of a thought
_FIRST_INTERIM_CHECKPOINT = 128  # then at each doubling, so that a long prompt leaves few
_RESUME_INTERVAL = 512  # tokens between the checkpoints from which an aborted prefill can go on


class HybridCacheManager(KVCacheManager):
    """A `KVCacheManager` that also allocates slots, for running requests and for state checkpoints."""

    _disk_seconds_per_step = math.inf  # pages are no use until the checkpoint at their end is found

    def __init__(self, pages: int, slots: int, copy_slot: Callable[[int, int], None], **options: Any) -> None:
        super().__init__(pages, **options)
        self.slots = PageAllocator(slots)
        self._copy_slot = copy_slot
        self._draft_can_catch_up = False
        self._shared_checkpoints: set[Key] = set()  # those at `Request.shared_lengths`

    @property
    def can_admit(self) -> bool:
        return self.slots.available > 0

    def admit(self, request: Request) -> None:
        final_checkpoint_at = max(len(request.tokens) - _UNSHARED_END, 0) // PAGE_SIZE * PAGE_SIZE
        while picture := request.picture_cut_at(final_checkpoint_at):
            final_checkpoint_at = picture.start // PAGE_SIZE * PAGE_SIZE
        draft_cached = 0 if self._has_draft_pool else None
        shared_at = (min(length // PAGE_SIZE * PAGE_SIZE, final_checkpoint_at) for length in request.shared_lengths)
        request.blocks = RequestBlocks(
            draft_cached=draft_cached,
            slot=self.slots.take(1)[0],
            final_checkpoint_at=final_checkpoint_at,
            shared_checkpoints_at=tuple(shared_at),
        )

    def free(self, request: Request) -> None:
        self.slots.release([request.blocks.slot])
        for key in reversed(request.blocks.interim_checkpoints):
            self.slots.evict_first(key)
        super().free(request)

    def reset(self) -> None:
        super().reset()
        self.slots = PageAllocator(self.slots.total)

    def reuse_prefix(self, request: Request) -> bool:
        """Skips to the last state checkpoint, and sets where prefill pauses next."""
        blocks = request.blocks
        cached_before = request.blocks.cached
        if self._prefix_cache:
            blocks.next_checkpoint_at = None
            # Up to `blocks.prefix_hit_length`, an earlier search has found no further checkpoint.
            if cached_before == blocks.published * PAGE_SIZE and cached_before >= blocks.prefix_hit_length:
                super().reuse_prefix(request)
            if blocks.cached > cached_before:
                self._save_checkpoint(request, is_interim=False)
            interim_pause = max(_FIRST_INTERIM_CHECKPOINT, 1 << blocks.cached.bit_length())
            pauses = (*_lasting_checkpoints_at(blocks), min(interim_pause, blocks.final_checkpoint_at))
            possible = (pause for pause in pauses if pause > blocks.cached and not request.picture_cut_at(pause))
            blocks.next_checkpoint_at = min(possible, default=None)
        return False

    def publish(self, request: Request) -> None:
        super().publish(request)
        blocks = request.blocks
        if blocks.cached == blocks.next_checkpoint_at:
            self._save_checkpoint(request, is_interim=blocks.cached not in _lasting_checkpoints_at(blocks))
            blocks.next_checkpoint_at = None
        elif blocks.next_checkpoint_at and blocks.cached >= blocks.last_checkpoint_at + _RESUME_INTERVAL:
            self._save_resume_checkpoint(request)

    def draft_lag(self, request: Request) -> int:
        return 0

    def _keep_usable_pages(self, request: Request, found: list[int]) -> list[int]:
        """Loads the last checkpoint among the `found` pages, returns the pages up to it, and releases the rest."""
        blocks = request.blocks
        first = len(request.blocks.pages)
        blocks.prefix_hit_length = (first + len(found)) * PAGE_SIZE
        while found and not self._load_checkpoint(request.keys[first + len(found) - 1], blocks.slot):
            self.pages.release([found.pop()])
        return found

    def _count_skippable_pages(self, request: Request, pages: int) -> int:
        held_pages = len(request.blocks.pages)
        return next(
            (count for count in range(pages, held_pages, -1) if self.slots.has(request.keys[count - 1])), held_pages
        )

    def _count_publishable_tokens(self, blocks: RequestBlocks) -> int:
        """Stops at the last checkpoint, as later pages could never be reused."""
        return min(super()._count_publishable_tokens(blocks), max(blocks.final_checkpoint_at, blocks.prefix_hit_length))

    def _load_checkpoint(self, key: Key, slot: int) -> bool:
        if (checkpoint := self.slots.acquire(key)) is None:
            return bool(self.offloader and self.offloader.restore(key, "slot", slot))
        self._copy_slot(checkpoint, slot)
        self.slots.release([checkpoint])
        return True

    def _save_checkpoint(self, request: Request, *, is_interim: bool) -> None:
        """Saves a copy of the request's slot under the key of its last cached page.

        An interim checkpoint stays off the disk, and is the first to be evicted once its request is over.
        """
        blocks = request.blocks
        if (key := _checkpoint_key(request)) is None:
            return
        if self._add_checkpoint(request, key) and is_interim:
            blocks.interim_checkpoints.append(key)
        if blocks.cached in blocks.shared_checkpoints_at:
            self._shared_checkpoints.add(key)
        if self.offloader and not is_interim:
            self.offloader.save(key, "slot", blocks.slot, disk_age(blocks, blocks.cached // PAGE_SIZE))

    def _save_resume_checkpoint(self, request: Request) -> None:
        """Saves a checkpoint that lasts only until the request's next checkpoint, so a prefill needs one such slot."""
        if (key := _checkpoint_key(request)) and self._add_checkpoint(request, key):
            request.blocks.resume_checkpoint = key

    def _add_checkpoint(self, request: Request, key: Key) -> bool:
        """Drops the request's resume checkpoint, and copies its slot to a new checkpoint. Returns whether it copied.

        If the key has a checkpoint already, that checkpoint counts as just used.
        """
        blocks = request.blocks
        blocks.last_checkpoint_at = blocks.cached
        if blocks.resume_checkpoint:
            self.slots.discard(blocks.resume_checkpoint)
            blocks.resume_checkpoint = None
        if self.slots.has(key) or not self.slots.available:
            self.slots.evict_last(key)
            return False
        self._keep_shared_checkpoints(request)
        (checkpoint,) = self.slots.take(1)
        self._copy_slot(blocks.slot, checkpoint)
        self.slots.publish(checkpoint, key)
        self.slots.release([checkpoint])
        return True

    def _keep_shared_checkpoints(self, request: Request) -> None:
        """Each turn saves a checkpoint, so a long conversation would evict those that new conversations need."""
        self._shared_checkpoints = set(filter(self.slots.has, self._shared_checkpoints))
        for key in filter(self._shared_checkpoints.__contains__, request.keys):
            self.slots.evict_last(key)


def _lasting_checkpoints_at(blocks: RequestBlocks) -> tuple[int, ...]:
    """The positions of the checkpoints that are kept for later requests, on disk too."""
    return blocks.prefix_hit_length, *blocks.shared_checkpoints_at, blocks.final_checkpoint_at


def _checkpoint_key(request: Request) -> Key | None:
    """The key of the page at whose end the request's slot stands. None inside a page, or if the draft model lags."""
    blocks = request.blocks
    if blocks.cached % PAGE_SIZE or blocks.draft_cached not in (None, blocks.cached):
        return None
    return request.keys[blocks.cached // PAGE_SIZE - 1]
