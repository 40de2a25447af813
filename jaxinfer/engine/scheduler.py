"""Decides which requests run next. They join and leave between short runs of the loop."""

import threading
import time
from collections import deque

from jaxinfer.cache.allocator import PageAllocator
from jaxinfer.cache.paged import pages_for
from jaxinfer.engine.request import Request
from jaxinfer.engine.runner import MAX_STEPS_PER_RUN, Runner

_SECONDS_PER_RUN = 0.04  # short enough for text to flow, long enough to hide the trip to the host


class Scheduler:
    """First come, first served. A request starts once the pages for its longest output are free."""

    def __init__(self, runner: Runner, pages: int, max_batch: int) -> None:
        self.runner = runner
        self.allocator = PageAllocator(pages)
        self.max_batch = max_batch
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        # Dropping a stream cancels it, which the garbage collector may do in the middle of a run.
        self._cancelled: deque[Request] = deque()
        self._lock = threading.Lock()
        self._steps_per_run = 1

    def submit(self, request: Request) -> None:
        self._waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Stops a request, now or at the end of the run in progress. Harmless once it has ended."""
        self._cancelled.append(request)
        if self._lock.acquire(blocking=False):
            try:
                self._retire()
            finally:
                self._lock.release()

    def warm_up(self, batch: int) -> None:
        with self._lock:
            self.runner.warm_up(min(batch, self.max_batch))

    def advance(self) -> None:
        """Does one short piece of work: a chunk of a prompt, or a few steps of the whole batch.

        While another thread is doing so, it only waits a little: that thread's work serves the caller too.
        """
        if not self._lock.acquire(timeout=_SECONDS_PER_RUN):
            return
        try:
            self._retire()
            self._admit()
            self._run()
            self._retire()
        except BaseException:
            for request in self._running:
                request.cached = 0
            self.runner.recover()
            raise
        finally:
            self._lock.release()

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self.max_batch:
            needed = pages_for(self._waiting[0].limit - 1)  # the last token is never cached
            if needed > self.allocator.free:
                return
            request = self._waiting.popleft()
            request.pages = self.allocator.take(needed)
            self._running.append(request)

    def _run(self) -> None:
        if unready := next((request for request in self._running if request.needs_prefill), None):
            self.runner.prefill(unready)
        elif self._running:
            started = time.perf_counter()
            self.runner.decode(self._running, self._steps_per_run)
            affordable = int(self._steps_per_run * _SECONDS_PER_RUN / (time.perf_counter() - started))
            self._steps_per_run = max(1, min(affordable, 2 * self._steps_per_run, MAX_STEPS_PER_RUN))

    def _retire(self) -> None:
        leaving = [request for request in self._running if request.outcome is not None]
        while self._cancelled:
            leaving.append(self._cancelled.popleft())
        for request in leaving:
            if request in self._running:
                self._running.remove(request)
                self.allocator.release(request.pages)
                request.pages = []
            elif request.outcome is None and request in list(self._waiting):
                self._waiting.remove(request)
