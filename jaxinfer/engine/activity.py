"""Tells a background job when an engine is idle, and interrupts that job as soon as the engine works again."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator


class Activity:
    """Tracks the threads that work for one engine."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._workers: set[object] = set()  # Ctrl-C at the wrong moment could leave a count wrong
        self._idle_since = time.monotonic()
        self._interrupt: Callable[[], None] | None = None  # of the background job, while that job runs

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Counts the block as the engine's work. A background job is interrupted before the block starts."""
        worker = object()
        try:
            with self._lock:
                self._workers.add(worker)
                if interrupt := self._interrupt:
                    self._interrupt = None
                    interrupt()
            yield
        finally:
            with self._lock:
                self._workers.discard(worker)
                self._idle_since = time.monotonic()

    def is_idle_for(self, seconds: float) -> bool:
        return not self._workers and time.monotonic() >= self._idle_since + seconds

    def resume_if_idle_for(self, seconds: float, resume: Callable[[], None], interrupt: Callable[[], None]) -> None:
        """Resumes a background job, if the engine has been idle that long. The engine's next work calls `interrupt`."""
        with self._lock:
            if self._interrupt != interrupt and self.is_idle_for(seconds):
                resume()
                self._interrupt = interrupt
