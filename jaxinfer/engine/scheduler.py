"""Decides what the device runs next: which requests are admitted, prefilled, decoded or preempted."""

import math
from collections import deque
from collections.abc import Collection, Sequence

from jaxinfer.decode.budget import MAX_NODES
from jaxinfer.engine.batch import MAX_PROMPTS_PER_PASS, Decode, Encode, Mixed, Prefill, Work
from jaxinfer.engine.kv_cache_manager import KVCacheManager
from jaxinfer.engine.partial_pages import PartialPages
from jaxinfer.engine.program_key import ProgramKind
from jaxinfer.engine.request import Request, RequestBlocks
from jaxinfer.kv_cache.paged import PAGE_SIZE, pages_for

MAX_STEPS_PER_RUN = 32
SECONDS_PER_RUN = 0.04  # short enough for text to flow, long enough to hide the trip to the host

_SECONDS_PER_CHUNK = 0.2  # that a prompt may keep decoding requests waiting, if a chunk can be so small
_TOKENS_PER_STEP = 4  # that a run reserves pages for; a row that gains more waits for the next run


class Scheduler:
    """Admits requests in order of arrival, and alternates chunks of prefill with runs of decoding.

    If it `mixes`, other prompts fill what a chunk leaves of its pass, and decoding requests gain a token there too.
    For `throughput`, no run of decoding starts while a prompt is left, so that each run has a full batch.
    When the pages run out, the newest running request is preempted: it frees its pages and goes back to the queue.
    """

    def __init__(
        self,
        cache: KVCacheManager,
        max_batch: int,
        chunk_sizes: Sequence[int],
        *,
        mixes: bool,
        throughput: bool = False,
        partial_pages: PartialPages | None = None,
    ) -> None:
        self.cache = cache
        self.max_batch = max_batch
        self._chunk_sizes = chunk_sizes
        self._can_mix = mixes
        self._throughput = throughput
        self._partial_pages = partial_pages
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # the oldest first
        self.paused: list[Request] = []  # until their readers catch up; they hold no pages
        self.preemptions = 0
        self.awaited_kinds: set[ProgramKind] = set()  # of programs that another thread is compiling; their work waits
        self._steps_per_run = 1
        self._tokens_per_chunk = 0.0
        self._prefills = 0
        self._decodes_next = False

    @property
    def requests(self) -> list[Request]:
        """The running, waiting and paused requests, in the same order on every host."""
        return [*self.running, *list(self.waiting), *self.paused]

    @property
    def _mixes(self) -> bool:
        return self._can_mix and "mixed" not in self.awaited_kinds

    def set_paused(self, requests: Collection[Request]) -> None:
        for request in [request for request in self.requests if request in requests and not request.is_finished]:
            if request not in self.paused:
                self.remove(request)
                request.row_state = request.row_state._replace(draft=None)
                self.paused.append(request)
        self.waiting += [request for request in self.paused if request not in requests]
        self.paused = [request for request in self.paused if request in requests]

    def schedule(self) -> Work | Encode | None:
        """Returns the next piece of work, with its pages allocated. None if this step has nothing for the device."""
        self._admit()
        finished = [request for request in self.running if request.is_finished]
        prefilling = [request for request in self.running if request.can_run and request.uncached]
        decoding = [request for request in self.running if request.can_run and not request.uncached]
        if "verify" in self.awaited_kinds:
            decoding = [request for request in decoding if not request.constraint]
        if decoding and (self._decodes_next or not (finished or prefilling)):
            self._decodes_next = False
            return self._schedule_decode(decoding)
        self._decodes_next = not self._throughput
        if finished:  # the conversation's next turn will want its pages
            return Prefill(finished[:1], self.cache.draft_lag(finished[0]), draft_only=True)
        if not prefilling:
            return None
        # Every other chunk goes to the prompt that is nearest its end, so a long prompt holds up no short prompt.
        self._prefills += 1
        request = min(prefilling, key=lambda request: request.uncached) if self._prefills % 2 else prefilling[0]
        return self._schedule_prefill(request, decoding)

    def schedule_ahead(self, work: Decode) -> Decode | None:
        """Returns the run that can follow `work` before its results are known. None if other work would then wait."""
        requests = work.requests
        has_free_row = len(self.running) < self.max_batch
        is_steady = requests == self.running and not (self.waiting and has_free_row)
        if not is_steady or work.is_constrained or any(request.is_finished for request in requests):
            return None
        expected_tokens = _expected_tokens(work.steps) + _expected_tokens(self._steps_per_run)
        for request in requests:
            tokens = min(request.blocks.cached + expected_tokens, request.limit - 1)
            if not self.cache.resize(request, max(tokens, len(request.blocks.pages) * PAGE_SIZE)):
                return None
        return Decode(requests, self._steps_per_run)

    def update(self, work: Work, seconds: float, *, is_followed: bool = False) -> None:
        """After the work has run: sizes later work by the time that it took, and retires finished requests.

        If it `is_followed` by a run that is under way, the requests keep their spare pages for that.
        """
        if isinstance(work, Decode):
            affordable_steps = math.ceil(work.steps * SECONDS_PER_RUN / seconds)
            self._steps_per_run = min(affordable_steps, 2 * work.steps, MAX_STEPS_PER_RUN)
        elif (isinstance(work, Mixed) or not work.draft_only) and work.tokens >= self._chunk_sizes[0]:
            self._tokens_per_chunk = work.tokens * _SECONDS_PER_CHUNK / seconds
        for request in [request for request in work.requests if request in self.running]:
            if not is_followed:
                self.cache.resize(request, request.blocks.cached)
            self.cache.publish(request)
            lag = self.cache.draft_lag(request)
            # A drafter may never fill its cache.
            is_stuck = isinstance(work, Prefill) and work.draft_only and lag == work.tokens
            if request.is_finished and (is_stuck or not lag or not request.generated):
                self.remove(request)

    def remove(self, request: Request) -> None:
        if request in self.running:
            self.running.remove(request)
            self.cache.free(request)
        elif request in list(self.waiting):
            self.waiting.remove(request)
        elif request in self.paused:
            self.paused.remove(request)

    def preempt(self, request: Request) -> None:
        """Frees the request's pages, and puts the request first in the queue."""
        self.remove(request)
        self._requeue(request)

    def reset(self) -> None:
        """After the pools are lost: every running request goes back to the queue."""
        running = self.running
        self.running = []
        for request in reversed(running):
            request.blocks = RequestBlocks()
            self._requeue(request)
        self.cache.reset()

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.max_batch and self.cache.can_admit:
            if (lora := self.waiting[0].lora) and lora.is_removed:  # it came during this step, and fails in the next
                return
            # Each running request keeps a page to grow into, so that a newcomer is not preempted at once.
            reserved = sum(self.cache.pages_needed(request) + 1 for request in self.running)
            if reserved + self.cache.pages_needed(self.waiting[0]) > self.cache.pages.available:
                return
            self.running.append(self.waiting.popleft())
            self.cache.admit(self.running[-1])

    def _schedule_prefill(self, request: Request, decoding: list[Request]) -> Prefill | Mixed | Encode | None:
        short_chunks = [size for size in self._chunk_sizes if size <= self._tokens_per_chunk] or self._chunk_sizes[:1]
        token_budget = (short_chunks if decoding and not self._throughput else self._chunk_sizes)[-1]
        # Decoding requests take up to half of a pass. A request with a grammar needs the host, so it stays out.
        piggybacked = [request for request in decoding if self._mixes and not request.constraint][: token_budget // 2]
        token_budget -= pages_for(len(piggybacked)) * PAGE_SIZE
        tokens = self._skip_cached_and_size_chunk(request, token_budget)
        pictures = request.pictures_in_next(tokens)
        if unencoded := [span.encoding for span in pictures if span.encoding.rows is None]:
            return Encode(unencoded[0])
        if not tokens or not self._allocate(request, request.blocks.cached + tokens):
            return None
        if pictures:  # a mixed pass takes no pictures
            return Prefill([request], tokens)
        piggybacked = [
            request
            for request in piggybacked
            if request in self.running and self.cache.resize(request, len(request.tokens))
        ]
        prompts = {request: tokens}
        if self._mixes:
            prompts = self._add_other_prompts(prompts, token_budget)
        elif self._throughput and 2 * tokens <= self._chunk_sizes[0]:
            # On a CPU, a longer prompt is bound by arithmetic, and a mixed pass would only add its padding.
            prompts = self._add_other_prompts(prompts, self._chunk_sizes[0])
        work = Mixed(prompts, piggybacked)
        return work if len(work.requests) > 1 else Prefill([request], tokens)

    def _skip_cached_and_size_chunk(self, request: Request, room: int) -> int:
        """Skips the cached prefix, and returns how many prompt tokens to prefill; 0 if this step read from disk."""
        if self.cache.reuse_prefix(request):
            return 0
        if self._partial_pages:
            self._partial_pages.reuse(request, self.running)
        cached = request.blocks.cached
        tokens = min(request.uncached, room, (request.blocks.next_checkpoint_at or len(request.tokens)) - cached)
        for span in request.pictures_in_next(tokens):
            if span.layout.two_way:  # the picture gets a pass to itself, whatever the room
                return (span.start if cached < span.start else span.end) - cached
        return tokens

    def _add_other_prompts(self, prompts: dict[Request, int], room: int) -> dict[Request, int]:
        """Fills the pass's `room` tokens with other prompts, those nearest their ends first. Preempts no request."""
        other_prompts = (
            request for request in self.running if request.can_run and request.uncached and request not in prompts
        )
        for request in sorted(other_prompts, key=lambda request: request.uncached):
            if not (tokens_left := room - sum(prompts.values())) or len(prompts) == MAX_PROMPTS_PER_PASS:
                break
            count = self._skip_cached_and_size_chunk(request, tokens_left)
            if count < request.uncached:  # stop at a page boundary, as cached pages can be skipped only from there
                count = max(count - (request.blocks.cached + count) % PAGE_SIZE, 0)
            is_repeat = any(self.cache.will_supply(prompt, request) for prompt in prompts)
            if count and not is_repeat and not request.pictures_in_next(count):
                if not self.cache.resize(request, request.blocks.cached + count):
                    self.cache.resize(request, request.blocks.cached)
                    break
                prompts[request] = count
        return prompts

    def _schedule_decode(self, requests: list[Request]) -> Decode | None:
        requests = [
            request for request in requests if request in self.running and self._allocate(request, len(request.tokens))
        ]
        # A grammar needs the host in each step.
        steps = 1 if any(request.constraint for request in requests) else self._steps_per_run
        for request in requests:
            self.cache.resize(request, min(request.blocks.cached + _expected_tokens(steps), request.limit - 1))
        return Decode(requests, steps) if requests else None

    def _allocate(self, request: Request, tokens: int) -> bool:
        """Preempts the newest requests until `request` has pages for `tokens`. False if `request` is preempted too."""
        while not self.cache.resize(request, tokens):
            self.preempt(newest := self.running[-1])
            self.preemptions += not newest.is_finished
            if newest is request:
                return False
        return True

    def _requeue(self, request: Request) -> None:
        if not request.is_finished:
            request.row_state = request.row_state._replace(draft=None)
            self.waiting.appendleft(request)


def _expected_tokens(steps: int) -> int:
    return MAX_NODES + _TOKENS_PER_STEP * (steps - 1)
