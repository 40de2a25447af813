"""The thread that saves an engine's samples, runs rounds of training while it is idle, and swaps its drafter."""

import logging
import secrets
import threading
import time
from collections import deque
from os import PathLike
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxinfer.engine.engine import Engine
from jaxinfer.engine.request import Request
from jaxinfer.errors import ModelError
from jaxinfer.learning import rounds
from jaxinfer.learning.adapter import NEEDS_A_NETWORK, as_learnable, network_of, with_adapter
from jaxinfer.learning.folder import MAX_SAMPLES, LearningFolder, check_folder
from jaxinfer.learning.job import Job, Result, TrainingProcess, portable_drafter
from jaxinfer.learning.samples import Sample
from jaxinfer.learning.target_states import target_states
from jaxinfer.models.decoder import BEFORE_FINAL_NORM

logger = logging.getLogger(__name__)

_IDLE_S = 1.0  # how long the engine must have had no work before training goes on
_POLL_S = 0.1
_STOP_PATIENCE_S = 30.0


class _StoppedError(Exception):
    pass


def check_can_learn(path: str | PathLike[str], draft: object, mesh: Mesh | None) -> None:
    """Raises for the arguments of `LLM` that rule learning out, so that no weights are loaded in vain."""
    if not isinstance(path, str | PathLike) or path == "":
        raise ModelError(f"learn must be the path of a folder, not {path!r:.80}")
    if mesh is not None:
        raise ModelError("--learn needs the model on one device")
    if isinstance(draft, str) and draft in ("lookup", "self", "none"):
        raise ModelError(NEEDS_A_NETWORK)
    check_folder(path)


class Learner:
    """Trains an engine's drafter on that engine's replies, from now until `stop`."""

    def __init__(self, engine: Engine, path: str | PathLike[str]) -> None:
        self._engine = engine
        self._base = as_learnable(engine.runner.drafter)  # each adapter is added to these weights
        self._folder = LearningFolder(path, engine.runner.model, engine.inputs.tokenizer, network_of(self._base))
        self._unsaved: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self._records: list[dict[str, Any]] = []
        self._failure: str | None = None  # of the latest round
        self._is_improving = False
        self._can_save = True
        self._caught_up_at = 0.0  # the latest time at which no round was due
        self._stopping = threading.Event()
        if self._folder.adapter:
            engine.replace_drafter(with_adapter(self._base, self._folder.adapter, lambda: None))
            logger.info("The drafter has what it learned in %s", self._folder.path)
        engine.on_reply = self._record
        self._thread = threading.Thread(target=self._run, name="jaxinfer-learner", daemon=True)
        self._thread.start()

    def wait(self) -> list[dict[str, Any]]:
        """Blocks until no round is due. Returns the record of each round so far, or raises if the latest failed."""
        asked_at = time.monotonic()
        while self._caught_up_at < asked_at and self._thread.is_alive():
            time.sleep(_POLL_S)
        if self._failure or not self._thread.is_alive():
            raise ModelError(f"the drafter could not learn: {self._failure or 'its thread has ended'}")
        return list(self._records)

    def stop(self) -> None:
        """Drops any round that is under way, saves the last samples, and closes the folder."""
        self._engine.on_reply = None
        self._stopping.set()
        if threading.current_thread() is not self._thread:  # the garbage collector may call this from any thread
            self._thread.join(_STOP_PATIENCE_S)

    def _record(self, request: Request) -> None:
        """Runs inside the engine's step, so it leaves the disk to the learner's thread."""
        if request.lora and self._base.taps:  # `target_states` would compute the states without the adapter
            return
        if request.generated > 1:  # the first token is never drafted
            self._unsaved.append(Sample.of(request))

    def _run(self) -> None:
        try:
            while True:
                now = time.monotonic()
                self._save_samples()
                if rounds.is_due(self._folder.samples, self._folder.first_new_sample, is_improving=self._is_improving):
                    self._try_round()
                else:
                    self._caught_up_at = now
                self._sleep()
        except _StoppedError:
            self._save_samples()
        finally:
            self._folder.close()

    def _try_round(self) -> None:
        """A round that fails costs no request anything. The next round waits for new samples."""
        self._is_improving = False
        try:
            self._wait_until_idle()
            self._run_round()
            self._failure = None
        except _StoppedError:
            raise
        except Exception as error:  # the disk, XLA and the training process fail in many ways
            self._failure = str(error) or type(error).__name__
            self._folder.first_new_sample = max(self._folder.samples) + 1
            logger.warning("The drafter could not learn: %s", self._failure)

    def _run_round(self) -> None:
        folder = self._folder
        last_sample = max(folder.samples)
        adapter, record = self._train(self._next_job())
        is_kept = rounds.wins(record["held_out"])
        if is_kept:
            drafter = with_adapter(self._base, adapter, self._wait_until_idle)
            folder.save_adapter(adapter)
            self._engine.replace_drafter(drafter)
        folder.mark_used(last_sample)
        self._is_improving = is_kept
        self._records.append(record | {"kept": is_kept})

        agreement = record["held_out"][rounds.AGREEMENT]
        logger.info(
            "Trained on %d replies: right first guesses went from %.1f%% to %.1f%%; keeping the %s drafter",
            record["examples"],
            100 * agreement["before"],
            100 * agreement["after"],
            "new" if is_kept else "old",
        )

    def _next_job(self) -> Job:
        seed = secrets.randbits(31)
        random = np.random.default_rng(seed)
        config = self._engine.runner.model.config
        widths = (config.state_size if tap == BEFORE_FINAL_NORM else config.hidden_size for tap in self._base.taps)
        state_bytes = 2 * sum(widths)  # in bfloat16
        plan = rounds.plan_round(self._folder.samples, self._folder.first_new_sample, state_bytes, random)
        samples = [self._with_states(sample) for sample in plan.samples]
        held_out = [self._with_states(sample) for sample in plan.held_out]
        drafter = portable_drafter(self._base, self._engine.runner.model, self._wait_until_idle)
        return Job(drafter, self._folder.adapter, samples, held_out, plan.steps, seed)

    def _with_states(self, sample: Sample) -> Sample:
        if not (taps := self._base.taps):
            return sample
        return sample._replace(
            states=target_states(self._engine.runner.model, taps, sample.tokens, self._wait_until_idle)
        )

    def _train(self, job: Job) -> Result:
        with TrainingProcess(job, self._folder.path, self._wait_until_idle) as process:
            del job  # the process has its own copy
            while not process.has_ended:
                self._engine.activity.resume_if_idle_for(_IDLE_S, process.resume, process.suspend)
                self._sleep()
            return process.result()

    def _wait_until_idle(self) -> None:
        while not self._engine.activity.is_idle_for(_IDLE_S):
            self._sleep()
        if self._stopping.is_set():
            raise _StoppedError

    def _sleep(self) -> None:
        """Every wait of the thread is made of these, so that samples reach the disk and `stop` is heard."""
        if self._stopping.wait(_POLL_S):
            raise _StoppedError
        self._save_samples()

    def _save_samples(self) -> None:
        while self._unsaved:
            try:
                self._folder.add(self._unsaved.popleft())
                self._can_save = True
            except OSError as error:
                if self._can_save:
                    logger.warning("Cannot save samples in %s: %s", self._folder.path, error.strerror)
                self._can_save = False
