"""Keeps the costs of a step in line with what runs really take, and stops drafting while it loses time."""

from dataclasses import dataclass

import numpy as np

from jaxinfer.decode.budget import Costs

_FIRST_CREDIT = 4.0  # in plain steps
_MOST_CREDIT = 16.0
_CREDIT_PER_PLAIN_TOKEN = 0.015  # so that drafting is tried again; it bounds what a useless drafter can waste

_DECAY = 0.995  # of the evidence, at each run
_PRIOR_WEIGHT = 0.5  # of the first timing, in runs that consist of one part alone
_LARGEST_SURPRISE = 1.5  # a run may also have compiled, or been held up
_DRIFT_RATE = 0.2
_LARGEST_FACTOR = 4.0


@dataclass
class DraftThrottle:
    """Switches drafting off while it is slower than plain decoding, and retries it now and then."""

    credit: float = _FIRST_CREDIT  # the time that drafting has saved and may still lose

    @property
    def may_draft(self) -> bool:
        return self.credit > 0

    def record(self, tokens: float, plain_steps: float) -> None:
        """Counts a run in which the average row gained that many tokens, in the time of that many plain steps."""
        saved = tokens - plain_steps if self.may_draft else _CREDIT_PER_PLAIN_TOKEN * tokens
        self.credit = min(self.credit + saved, _MOST_CREDIT)


class CostTracker:
    """The costs of steps for batches of one size: a first timing, with each of its four parts scaled to fit the runs.

    The parts are a plain step, a step whose trees are empty, the trees' nodes, and the draft model's passes. The
    factors are a least-squares fit to recent runs, less what slows all parts alike, which changes no decision.
    """

    def __init__(self, timed: Costs, plain_step_s: float) -> None:
        self._timed = timed
        self._plain_step_s = plain_step_s
        self._factors = np.ones(4)
        self._drift = 1.0
        self._products = np.zeros((4, 4))
        self._targets = np.zeros(4)

    @property
    def plain_step_s(self) -> float:
        return float(self._plain_step_s * self._factors[0])

    @property
    def costs(self) -> Costs:
        verify, draft = self._timed
        _, empty, nodes, passes = self._factors.tolist()
        return Costs(
            np.asarray(empty * verify[0] + nodes * (verify - verify[0]), np.float32),
            np.asarray(passes * draft, np.float32),
        )

    def record_plain(self, steps: int, seconds: float) -> None:
        self._fit(np.array([steps * self.plain_step_s, 0, 0, 0]), seconds)

    def record_drafted(self, steps: int, verify_s: float, draft_s: float, seconds: float) -> None:
        """`verify_s` and `draft_s` are what the run should have taken, by `costs`."""
        empty_s = steps * self.costs.verify[0]
        self._fit(np.array([0, empty_s, verify_s - empty_s, draft_s]), seconds)

    def _fit(self, parts: np.ndarray, seconds: float) -> None:
        if (expected := parts.sum()) <= 0:
            return
        surprise = np.clip(seconds / expected / self._drift, 1 / _LARGEST_SURPRISE, _LARGEST_SURPRISE)
        shares = parts / self._factors / expected
        self._drift *= surprise**_DRIFT_RATE
        self._products = _DECAY * self._products + np.outer(shares, shares)
        self._targets = _DECAY * self._targets + shares * surprise
        fitted = np.linalg.solve(self._products + _PRIOR_WEIGHT * np.eye(4), self._targets + _PRIOR_WEIGHT)
        self._factors = np.clip(fitted, 1 / _LARGEST_FACTOR, _LARGEST_FACTOR).round(3)  # the same on every host
