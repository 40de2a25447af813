"""Chooses a kernel for each operation: the first, in a fixed order, that passes its trial on this card.

Timings are ignored, as the choice also decides how results round. Only `jaxinfer bench --tune` changes the order.
"""

import logging
import os
import threading
from collections.abc import Mapping, Sequence
from typing import cast

import jax

from jaxinfer.backends.gpu.kernels import NAMES, XLA, Card, Kernel, candidates
from jaxinfer.backends.gpu.operations import KINDS, Operation, kind_of
from jaxinfer.backends.gpu.results import TrialResult, TrialResults
from jaxinfer.backends.gpu.trial_memory import has_little_spare_memory, is_card_untouched
from jaxinfer.backends.gpu.trials import NotTriedError, TimedOutError, Trial, run_trials
from jaxinfer.errors import ModelError

logger = logging.getLogger(__name__)

PREFERENCES = "JAXINFER_KERNELS"

_timed_out: set[tuple[Card, Trial]] = set()  # this process does not retry these trials; the next process will


def choose_kernels(operations: Sequence[Operation], card: Card, *, has_whole_card: bool = False) -> list[TrialResult]:
    """Returns the trial result of the chosen kernel for each operation.

    Runs only the trials that have no saved result, and tries an operation's next kernel only if the earlier kernels
    failed.
    """
    results = TrialResults.load(card)
    preferred = _preferences()
    given_up = {trial for tried_on, trial in _timed_out if tried_on == card}

    def choice(operation: Operation) -> Kernel | TrialResult:
        """Returns the chosen kernel's result, or the kernel to try next if there is no choice yet."""
        tried = results.of.get(operation, {})
        for kernels in _in_order_of_preference(operation, card, preferred.get(kind_of(operation)), results):
            passed = []
            for kernel in kernels:
                result = tried.get(kernel)
                if result is None and Trial(operation, kernel) not in given_up:
                    return kernel
                if result is None or result.fault:
                    continue
                if result.same_bits or not kernel.promises_same_bits(operation):
                    return result
                passed.append(result)
            if passed:  # correct, but not batch invariant
                return passed[0]
        return TrialResult(XLA)

    while True:
        choices = {operation: choice(operation) for operation in operations}
        trials = [Trial(operation, kernel) for operation, kernel in choices.items() if isinstance(kernel, Kernel)]
        if not trials:
            return [cast(TrialResult, choices[operation]) for operation in operations]
        given_up |= try_kernels(trials, card, results, has_whole_card=has_whole_card)


def _in_order_of_preference(
    operation: Operation, card: Card, asked_for: str | None, results: TrialResults
) -> list[list[Kernel]]:
    """Returns three tiers of kernels: those that JAXINFER_KERNELS names, the batch-invariant kernels, and all kernels.

    The last two tiers leave out the kernels that are used only on request.
    """
    is_tuned = operation in results.tuned and jax.process_count() == 1  # hosts must all run the same kernels
    tuned = [results.tuned[operation]] if is_tuned else []
    usual = tuned + candidates(operation, card)
    wanted = [kernel for kernel in tuned + candidates(operation, card, on_request=True) if kernel.name == asked_for]
    return [wanted, [kernel for kernel in usual if kernel.promises_same_bits(operation)], usual]


def try_kernels(
    trials: Sequence[Trial], card: Card, results: TrialResults, *, has_whole_card: bool = False
) -> set[Trial]:
    """Runs the trials that `results` lacks, saves the outcomes, and logs each failure.

    Returns the trials that could not be run.
    """
    trials = [trial for trial in trials if trial.kernel not in results.of.get(trial.operation, {})]
    if trials:
        logger.info("Checking %d kernels on this card; later runs skip this", len(trials))
    not_tried: dict[Trial, NotTriedError] = {}
    for trial, outcome in run_trials(trials, card, has_whole_card=has_whole_card):
        if isinstance(outcome, TimedOutError):
            _timed_out.add((card, trial))
        if isinstance(outcome, NotTriedError):
            not_tried[trial] = outcome
            continue
        if outcome.fault:
            logger.warning("Not using %s for %s: %s", trial.kernel, trial.operation, outcome.fault)
        elif trial.kernel.promises_same_bits(trial.operation) and not outcome.same_bits:
            logger.warning("On this card, %s gives a row other bits in a batch, for %s", trial.kernel, trial.operation)
        results.add(trial.operation, outcome)
        results.save()
    if not_tried:
        names = ", ".join(sorted({trial.kernel.name for trial in not_tried}))
        logger.warning("Cannot check %s on this card until the next start: %s", names, next(iter(not_tried.values())))
    return set(not_tried)


class _EarlyTrials:
    """Trials that run in the background while a model's weights download and load. The results go to disk."""

    def __init__(self) -> None:
        self._last: threading.Thread | None = None
        self._has_whole_card = False

    def start(self, operations: Sequence[Operation], card: Card) -> None:
        _preferences()  # a bad JAXINFER_KERNELS must raise here, and not in the thread
        self._has_whole_card = has_little_spare_memory() and is_card_untouched()
        earlier = self._last

        def run(has_whole_card: bool) -> None:
            if earlier:
                earlier.join()
            choose_kernels(operations, card, has_whole_card=has_whole_card)

        # A daemon, so that Ctrl-C does not wait for the thread. The trials' processes exit once their parent has.
        self._last = threading.Thread(target=run, args=[self._has_whole_card], daemon=True)
        self._last.start()

    def wait(self) -> None:
        if self._last:
            self._last.join()

    def wait_for_memory(self) -> None:
        """Waits for the trials, if JAX's preallocation would leave them too little GPU memory.

        JAX takes its whole share of the GPU's memory at its first allocation.
        """
        if self._has_whole_card:
            self.wait()


early_trials = _EarlyTrials()


def _preferences() -> Mapping[str, str]:
    """Parses a setting such as "matmul=xla,attention=triton"."""
    pairs = [item.strip().partition("=")[::2] for item in os.environ.get(PREFERENCES, "").split(",") if item.strip()]
    for kind, name in pairs:
        if kind not in KINDS or name not in NAMES:
            raise ModelError(
                f"{PREFERENCES} takes OPERATION=KERNEL pairs, and has {kind!r} = {name!r}; "
                f"the operations are {', '.join(KINDS)}, and the kernels {', '.join(NAMES)}"
            )
    return dict(pairs)
