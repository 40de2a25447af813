"""Runs an encoder for asyncio, with the texts of several requests in one pass."""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from jaxinfer.engine.encoder_runner import EncoderRunner
from jaxinfer.errors import GenerationError, first_line
from jaxinfer.text.encoder_tokenizer import EncoderInput

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Job:
    inputs: Sequence[EncoderInput]
    results: np.ndarray
    future: "asyncio.Future[np.ndarray]"
    started: int = 0  # how many of the inputs have been put in a pass

    def fail(self, error: Exception) -> None:
        if not self.future.done():
            self.future.set_exception(error)


class AsyncEncoder:
    """Requests take turns, a text at a time, so that a query does not wait for another client's index.

    One long text can take many seconds. So requests that have such a text wait in a second queue, whose passes take
    turns with the first queue's passes, a layer at a time.
    """

    def __init__(self, runner: EncoderRunner) -> None:
        self.runner = runner
        self._short = _Queue(runner)
        self._long = _Queue(runner)

    @property
    def unfinished(self) -> int:
        return sum(not job.future.done() for job in self._short.jobs + self._long.jobs)

    def submit(self, inputs: Sequence[EncoderInput]) -> "asyncio.Future[np.ndarray]":
        """Returns the future of [inputs, dimensions]. Cancelling it drops the inputs that have not been started."""
        results = np.empty((len(inputs), self.runner.encoder.dimensions), np.float32)
        job = _Job(inputs, results, asyncio.get_running_loop().create_future())
        if not inputs:
            job.future.set_result(results)
        elif all(map(self.runner.fits_usual_pass, inputs)):
            self._short.add(job)
        else:
            self._long.add(job)
        return job.future

    def fail(self, error: Exception) -> None:
        for job in self._short.jobs + self._long.jobs:
            job.fail(error)

    def stop(self) -> None:
        """Waits for the passes that are under way."""
        self._short.thread.shutdown()
        self._long.thread.shutdown()


class _Queue:
    """Runs its jobs' inputs, one pass at a time, in a thread of its own."""

    def __init__(self, runner: EncoderRunner) -> None:
        self.jobs: deque[_Job] = deque()
        self._runner = runner
        self._worker: asyncio.Task[None] | None = None
        self.thread = ThreadPoolExecutor(1, "jaxinfer-encoder")

    def add(self, job: _Job) -> None:
        self.jobs.append(job)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())

    async def _work(self) -> None:
        while chosen := self._next_pass():
            inputs = [job.inputs[index] for job, index in chosen]
            try:
                results = await asyncio.get_running_loop().run_in_executor(self.thread, self._runner.run, inputs)
            except Exception as error:  # such as a lack of memory; later passes may still succeed
                logger.exception("A pass of %s failed", self._runner.encoder.name)
                for job, _ in chosen:
                    job.fail(GenerationError(f"the model failed: {first_line(error)}"))
                continue
            for (job, index), result in zip(chosen, results, strict=True):
                job.results[index] = result
                if index + 1 == len(job.inputs) and not job.future.done():
                    job.future.set_result(job.results)

    def _next_pass(self) -> list[tuple[_Job, int]]:
        """Chooses the inputs of the next pass, each as its job and its index there."""
        self.jobs = deque(job for job in self.jobs if not job.future.done())
        count = self._runner.count_for_pass(job.inputs[index] for job, index in self._in_turn())
        chosen = list(itertools.islice(self._in_turn(), count))
        for job, _ in chosen:
            job.started += 1
        self.jobs.rotate(-min(len(chosen), len(self.jobs)))  # the jobs that were left out come first next time
        return chosen

    def _in_turn(self) -> Iterator[tuple[_Job, int]]:
        """Yields each job's next input, then each job's input after that, and so on."""
        most_remaining = max((len(job.inputs) - job.started for job in self.jobs), default=0)
        for turn in range(most_remaining):
            for job in self.jobs:
                if job.started + turn < len(job.inputs):
                    yield job, job.started + turn
