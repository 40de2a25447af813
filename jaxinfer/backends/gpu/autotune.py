"""Chooses a kernel for each operation. On a card's first use, the candidates are checked and timed there."""

import logging
import os
from collections.abc import Mapping, Sequence

import jax

from jaxinfer.backends.gpu.kernels import NAMES, XLA, Card, Kernel, candidates
from jaxinfer.backends.gpu.operations import KINDS, Operation, kind_of
from jaxinfer.backends.gpu.results import TrialResult, TrialResults
from jaxinfer.backends.gpu.trials import NotTriedError, Trial, run_trials
from jaxinfer.errors import ModelError

logger = logging.getLogger(__name__)

PREFERENCES = "JAXINFER_KERNELS"
WORTH_A_CHANGE = 0.98


def choose_kernels(operations: Sequence[Operation], card: Card) -> list[TrialResult]:
    """Tries only what has not been tried: first the kernels that keep a row's bits, and the others if those fail."""
    results, preferred, given_up = TrialResults.load(card), _preferences(), set[Trial]()

    def rounds(operation: Operation) -> list[list[Kernel]]:
        name, usual = preferred.get(kind_of(operation)), candidates(operation, card)
        wanted = [kernel for kernel in candidates(operation, card, on_request=True) if kernel.name == name]
        return [wanted, [kernel for kernel in usual if kernel.promises_same_bits(operation)], usual]

    def settled(operation: Operation, upto: int) -> TrialResult | None:
        """The best of the first round in which any kernel passed."""
        for kernels in rounds(operation)[:upto]:
            names = [kernel.name for kernel in kernels]
            passed = [one for one in results.of.get(operation, {}).values() if not one.fault]
            passed = [one for one in passed if one.kernel.name in names]
            if passed:
                passed.sort(key=lambda one: (one.kernel not in kernels, names.index(one.kernel.name)))
                return best_of(passed)
        return None

    for index in range(3):
        trials = [Trial(one, kernel) for one in operations if not settled(one, index) for kernel in rounds(one)[index]]
        given_up |= try_kernels([trial for trial in trials if trial not in given_up], card, results)
    return [settled(operation, 3) or TrialResult(XLA) for operation in operations]


def best_of(passed: Sequence[TrialResult]) -> TrialResult:
    """The same bits come before speed. The first stays, unless another is faster by more than noise."""
    first, *others = [one for one in passed if one.same_bits] or passed
    if jax.process_count() > 1:  # hosts must run the same kernels, and their timings differ
        return first
    fastest = min([first, *others], key=lambda one: one.seconds)
    return fastest if fastest.seconds < WORTH_A_CHANGE * first.seconds else first


def try_kernels(trials: Sequence[Trial], card: Card, results: TrialResults) -> set[Trial]:
    """Adds the trials that `results` lacks, and names each failure. Returns those that could not be made."""
    trials = [trial for trial in trials if trial.kernel not in results.of.get(trial.operation, {})]
    if trials:
        logger.info("Checking %d kernels on this card; later runs skip this", len(trials))
    not_tried: dict[Trial, NotTriedError] = {}
    for trial, outcome in run_trials(trials, card):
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
        logger.warning("Cannot check %s in a second process on this card: %s", names, next(iter(not_tried.values())))
    return set(not_tried)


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
