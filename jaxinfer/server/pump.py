"""The thread that runs the engine, and hands what it makes to the event loop."""

import asyncio
import logging
import threading
from collections.abc import Sequence
from typing import NamedTuple

from jaxinfer.engine.completion import Completion
from jaxinfer.engine.request import Request, Token
from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.errors import GenerationError
from jaxinfer.server.errors import ApiError
from jaxinfer.server.relay import HEARTBEAT_S, tell_cancelled, tell_turn

logger = logging.getLogger(__name__)


class Update(NamedTuple):
    """What one choice gained in one run."""

    choice: int
    text: str
    tokens: list[Token]
    completion: Completion | None  # in its last update


class Job:
    """The choices of one HTTP request."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.updates: asyncio.Queue[Update | ApiError] = asyncio.Queue()
        self.abandoned = False
        self.sent = dict.fromkeys(range(len(requests)), (0, 0))  # chunks and tokens, of the unfinished choices
        self._loop = asyncio.get_running_loop()

    def post(self, update: Update | ApiError) -> None:
        if not self.abandoned:
            self._loop.call_soon_threadsafe(self.updates.put_nowait, update)

    def report(self) -> None:
        for index, (chunks, tokens) in list(self.sent.items()):
            request = self.requests[index]
            if isinstance(request.outcome, GenerationError):
                self.post(ApiError(500, str(request.outcome)))
            elif len(request.output) > tokens:
                text = "".join(chunk.text for chunk in request.chunks[chunks:])
                self.post(Update(index, text, request.output[tokens:], request.outcome))
            self.sent[index] = len(request.chunks), len(request.output)
            if request.outcome is not None:
                del self.sent[index]


class Pump:
    """Only its own thread touches the scheduler."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._changed = threading.Condition()
        self._arrived: list[Job] = []
        self._jobs: list[Job] = []
        self._stopping = False
        self._thread = threading.Thread(target=self._work, name="jaxinfer-engine", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def sequences(self) -> int:
        """Those that run or wait."""
        with self._changed:
            return sum(len(job.sent) for job in self._arrived + self._jobs if not job.abandoned)

    def submit(self, job: Job) -> None:
        with self._changed:
            self._arrived.append(job)
            self._changed.notify()

    def fail(self, error: ApiError, requests: Sequence[Request] = ()) -> None:
        """Ends the jobs that those requests belong to, or else all."""
        with self._changed:
            for job in self._arrived + self._jobs:
                if not requests or {*requests} & {*job.requests}:
                    job.post(error)
                    job.abandoned = True

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while self._take_jobs():
            try:
                self._scheduler.advance()
            except Exception as error:  # the same batch would fail again
                logger.exception("A run of the engine failed")
                self.fail(ApiError(500, f"the engine failed: {error!s:.300}"), self._scheduler.interrupted)
            for job in self._jobs:
                job.report()

    def _take_jobs(self) -> bool:
        """Waits for work. Returns False when it is time to stop."""
        dropped = [job for job in self._jobs if job.abandoned]
        unwanted = [request for job in dropped for request in job.requests]
        tell_cancelled(self._scheduler, unwanted)
        for request in unwanted:
            self._scheduler.cancel(request)
        with self._changed:
            self._jobs = [job for job in self._jobs if job.sent and job not in dropped]
            self._changed.wait_for(
                lambda: self._jobs or self._arrived or self._scheduler.running or self._stopping, HEARTBEAT_S
            )
            arrived = [request for job in self._arrived for request in job.requests]
            for request in arrived:
                self._scheduler.submit(request)
            self._jobs, self._arrived = self._jobs + self._arrived, []
            goes_on = not self._stopping or bool(self._scheduler.running and not self._jobs)  # pages to publish
        tell_turn(self._scheduler, arrived, goes_on=goes_on)
        return goes_on
