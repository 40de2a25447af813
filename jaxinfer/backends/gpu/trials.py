"""Tries kernels on the card, each in a process of its own, so that a crash or a hang costs only that trial.

The processes compile side by side, and then run one at a time, so that their timings do not disturb each other.
`jaxinfer.bench.kernel_trial` is the other end: it prints one line of JSON for each of the stages below.
"""

import contextlib
import json
import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jaxinfer.backends.gpu.kernels import Card, Kernel
from jaxinfer.backends.gpu.operations import Operation, to_json
from jaxinfer.backends.gpu.results import TrialResult
from jaxinfer.backends.gpu.trial_memory import processes_that_fit
from jaxinfer.host import available_memory, usable_cpus

COMMAND = [sys.executable, "-P", "-m", "jaxinfer.bench.kernel_trial"]
LIMITS_S = {"start": 120, "compile": 900, "run": 120}
REPLY_MARK = "trial: "

_MOST_AT_ONCE = 16
_HOST_BYTES_EACH = 2 * 2**30
_OUT_OF_MEMORY = re.compile(r"out.of.memory|bad_alloc|alloc_failed|(cannot|failed to) allocate", re.IGNORECASE)


class Trial(NamedTuple):
    """A kernel to check and time on one operation."""

    operation: Operation
    kernel: Kernel


class NotTriedError(Exception):
    """The trial says nothing about the kernel: the trial's process could not start, or ran out of memory or time."""


class TimedOutError(NotTriedError):
    """The trial timed out. The kernel may hang, or the machine may have been busy."""


class _FaultError(Exception):
    pass


def run_trials(
    trials: Sequence[Trial], card: Card, *, has_whole_card: bool = False
) -> Iterator[tuple[Trial, TrialResult | NotTriedError]]:
    memory_limits = processes_that_fit(has_whole_card=has_whole_card), available_memory() // _HOST_BYTES_EACH
    at_once = max(1, min(_MOST_AT_ONCE, usable_cpus(), *memory_limits))
    for first in range(0, len(trials), at_once):
        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(_Worker(trial, card)) for trial in trials[first : first + at_once]]
            outcomes = [worker.attempt("start", "compile") for worker in workers]
            for worker, outcome in zip(workers, outcomes, strict=True):
                yield worker.trial, outcome or worker.run()


class _Worker:
    """The child process in which one trial runs."""

    def __init__(self, trial: Trial, card: Card) -> None:
        self.trial = trial
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._replies: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._last: dict[str, Any] = {}
        device = jax.local_devices()[0].local_hardware_id or 0
        operation = to_json(trial.operation)
        job = json.dumps({"operation": operation, "kernel": trial.kernel, "card": card, "device": device})
        environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONPATH": os.pathsep.join(sys.path)}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self._process = subprocess.Popen([*COMMAND, job], env=environment, bufsize=0, **pipes)
        threading.Thread(target=self._listen, daemon=True).start()

    def __enter__(self) -> "_Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._errors.close()

    def attempt(self, *stages: str) -> TrialResult | NotTriedError | None:
        """Waits for the process to finish each stage. Returns None on success, or else the failure."""
        for stage in stages:
            try:
                self._last = self._reply(stage)
            except NotTriedError as error:
                self._stop()
                return error
            except _FaultError as fault:
                self._stop()
                if stage == "start" or _OUT_OF_MEMORY.search(str(fault)):
                    return NotTriedError(str(fault))
                return TrialResult(self.trial.kernel, fault=str(fault))
        return None

    def run(self) -> TrialResult | NotTriedError:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(b"\n")
        failure = self.attempt("run")
        kernel = self.trial.kernel
        self._stop()
        if failure:
            return failure
        same_bits = self._last["same_bits"] and kernel.promises_same_bits(self.trial[0])
        return TrialResult(kernel, self._last["seconds"], same_bits, slowest_seconds=self._last["slowest_seconds"])

    def _reply(self, stage: str) -> dict[str, Any]:
        try:
            reply = self._replies.get(timeout=LIMITS_S[stage])
        except queue.Empty:
            raise TimedOutError(f"it did not {stage} within {LIMITS_S[stage]} s") from None
        if reply is None:
            status = self._process.wait()
            if status == -signal.SIGKILL:  # a fault in a kernel never causes SIGKILL
                raise NotTriedError("its process was killed, perhaps for lack of memory")
            self._errors.seek(0)
            last_stderr_line = self._errors.read().decode(errors="replace").strip().splitlines()[-1:]
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise _FaultError(": ".join([f"it crashed ({cause})", *(line[:200] for line in last_stderr_line)]))
        if "not_tried" in reply:
            raise NotTriedError(reply["not_tried"])
        if "fault" in reply:
            raise _FaultError(reply["fault"])
        return reply

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                if line.startswith(REPLY_MARK.encode()):  # a kernel or its compiler may print too
                    self._replies.put(json.loads(line[len(REPLY_MARK) :]))
        self._replies.put(None)

    def _stop(self) -> None:
        assert self._process.stdin
        self._process.kill()
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # the driver may hold on to a process with a hung kernel
            self._process.wait(10)
