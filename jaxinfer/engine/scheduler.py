"""Decides what runs next. Requests join and leave between short runs of the loop."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence

from jaxinfer.decode.costs import MAX_NODES
from jaxinfer.engine.pager import Pager
from jaxinfer.engine.params import SamplingParams
from jaxinfer.engine.request import Lease, Request
from jaxinfer.engine.runner import Runner
from jaxinfer.errors import GenerationError
from jaxinfer.models.model import Model
from jaxinfer.ops.placement import Placement

MAX_STEPS_PER_RUN = 32

_SECONDS_PER_RUN = 0.04  # short enough for text to flow, long enough to hide the trip to the host
_SECONDS_PER_CHUNK = 0.2  # that a prompt may keep streams waiting, if a chunk can be so small
_TOKENS_PER_STEP = 4  # that a run finds room for; a row that gains more waits for the next run


class Scheduler:
    """First come, first served. When the pages run out, the latest request gives up its own and waits again."""

    def __init__(self, runner: Runner, pager: Pager, max_batch: int, placement: Placement | None = None) -> None:
        self.placement = placement or Placement()
        self.runner, self.pager, self.max_batch = runner, pager, max_batch
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # the oldest first
        self.interrupted: list[Request] = []  # by the latest failure
        self.preemptions = 0
        # Dropping a stream cancels it, which the garbage collector may do in the middle of a run.
        self._cancelled: deque[Request] = deque()
        self._lock = threading.Lock()
        self._steps_per_run = 1
        self._tokens_per_chunk = 0.0
        self._prefills = 0
        self._streams_go_next = False

    def submit(self, request: Request) -> None:
        self.waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Stops a request, now or at the end of the run in progress. Harmless once it has ended."""
        if request.outcome is not None:
            return
        self._cancelled.append(request)
        if self._lock.acquire(blocking=False):
            try:
                self._drop_cancelled()
            finally:
                self._lock.release()

    def warm_up(self, batch: int, tokens: int, expected: Sequence[SamplingParams]) -> None:
        with self._lock, self._recovering():
            self.runner.warm_up(min(batch, self.max_batch), tokens, expected)
            if self.pager.archive:
                self.pager.archive.warm_up()

    def advance(self) -> None:
        """Does one short piece of work: a chunk of a prompt, or a few steps of the whole batch.

        While another thread is doing so, it only waits a little: that thread's work serves the caller too.
        """
        if not self._lock.acquire(timeout=_SECONDS_PER_RUN):
            return
        try:
            with self._recovering():
                self._drop_cancelled()
                self._admit()
                self._run()
                self._retire()
                self._drop_cancelled()
        finally:
            self._lock.release()

    def release(self) -> None:
        with self._lock:
            self._start_afresh()

    def replace_model(self, model: Model) -> None:
        with self._lock:
            self._start_afresh()
            if self.pager.archive:
                self.pager.archive.file_under(model)
            self.runner.model = model
            for request in [one for one in list(self.waiting) if not one.output]:
                request.scored = []  # a prompt is scored by one model

    @contextlib.contextmanager
    def _recovering(self) -> Iterator[None]:
        """An interrupted run takes the pools with it."""
        try:
            yield
        except BaseException:
            self.interrupted = self.running
            self._start_afresh()
            raise

    def _start_afresh(self) -> None:
        """With no pools and no cached prefix. The running requests start again from their tokens."""
        running, self.running = self.running, []
        for request in reversed(running):
            request.lease = Lease()
            self._requeue(request)
        self.pager.forget()
        self.runner.release()

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.max_batch and self.pager.can_open:
            # Each running request keeps a page to grow into, so that a newcomer is not preempted at once.
            promised = sum(self.pager.demand(request) + 1 for request in self.running)
            if promised + self.pager.demand(self.waiting[0]) > self.pager.allocator.available:
                return
            request = self.waiting.popleft()
            if not self.placement.spans_hosts or self._all_hosts_have(request):
                self.running.append(request)
                self.pager.open(request)

    def _all_hosts_have(self, request: Request) -> bool:
        request.seed = self.placement.agree(request.seed)
        if not (same := self.placement.is_same_on_all_hosts(repr((request.tokens, request.params)))):
            request.outcome = GenerationError("the hosts have different prompts or sampling values; give all the same")
        return same

    def _run(self) -> None:
        """Chunks of prompts and runs of the batch take turns."""
        ended = [request for request in self.running if request.outcome is not None]
        unready = [request for request in self.running if request.outcome is None and request.needs_prefill]
        ready = [request for request in self.running if request.outcome is None and not request.needs_prefill]
        self._streams_go_next = not (ready and (self._streams_go_next or not (ended or unready)))
        if not self._streams_go_next:
            self._decode(ready)
        elif ended:
            self._catch_up(ended[0])
        elif unready:
            # Every other chunk goes to the prompt that is nearest its end, so a long one holds up no short one.
            self._prefills += 1
            self._prefill(min(unready, key=_uncached) if self._prefills % 2 else unready[0], hurried=bool(ready))

    def _catch_up(self, request: Request) -> None:
        """A chunk for the draft model alone, as the conversation's next turn will want these pages."""
        lag = self.pager.draft_lag(request)
        self.runner.prefill(request, lag)
        self.pager.settle(request)
        if self.pager.draft_lag(request) == lag:  # a drafter that does not fill its cache
            self._remove(request)

    def _prefill(self, request: Request, *, hurried: bool) -> None:
        if self.pager.reuse(request) or not request.needs_prefill:
            return
        chunks = self.runner.chunks
        brief = [size for size in chunks if size <= self._tokens_per_chunk] or chunks[:1]
        tokens = min(_uncached(request), (brief if hurried else chunks)[-1])
        if request.lease.pause:
            tokens = min(tokens, request.lease.pause - request.lease.cached)
        if self._make_room(request, request.lease.cached + tokens):
            started = time.perf_counter()
            self.runner.prefill(request, tokens)
            if tokens >= chunks[0]:
                self._tokens_per_chunk = tokens * _SECONDS_PER_CHUNK / self._since(started)
            self.pager.settle(request)

    def _decode(self, ready: list[Request]) -> None:
        ready = [one for one in ready if one in self.running and self._make_room(one, len(one.tokens))]
        if not ready:
            return
        hoped = MAX_NODES + _TOKENS_PER_STEP * (self._steps_per_run - 1)
        for request in ready:
            self.pager.resize(request, min(request.lease.cached + hoped, request.limit - 1))
        started = time.perf_counter()
        self.runner.decode(ready, self._steps_per_run)
        affordable = math.ceil(self._steps_per_run * _SECONDS_PER_RUN / self._since(started))
        self._steps_per_run = min(affordable, 2 * self._steps_per_run, MAX_STEPS_PER_RUN)
        for request in ready:
            self.pager.settle(request)

    def _since(self, started: float) -> float:
        """By the first host's clock, as every host must run the same programs."""
        return self.placement.agree(time.perf_counter() - started)

    def _make_room(self, request: Request, tokens: int) -> bool:
        """Preempts the latest requests until it has pages for that many tokens. It may be one of them."""
        while not self.pager.resize(request, tokens):
            latest = self.running.pop()
            self.pager.close(latest)
            self._requeue(latest)
            self.preemptions += latest.outcome is None
            if latest is request:
                return False
        return True

    def _requeue(self, request: Request) -> None:
        if request.outcome is None:
            request.notes = request.notes._replace(draft=None)
            self.waiting.appendleft(request)

    def _retire(self) -> None:
        for request in [one for one in self.running if one.outcome is not None]:
            if not (request.output and self.pager.draft_lag(request)):
                self._remove(request)

    def _drop_cancelled(self) -> None:
        while self._cancelled:
            request = self._cancelled.popleft()
            if request in self.running:
                self._remove(request)
            elif request in list(self.waiting):
                self.waiting.remove(request)

    def _remove(self, request: Request) -> None:
        self.running.remove(request)
        self.pager.close(request)


def _uncached(request: Request) -> int:
    """Once it has output, its last token waits for the next step."""
    return len(request.tokens) - bool(request.output) - request.lease.cached
