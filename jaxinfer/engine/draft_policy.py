"""Keeps the costs of a step in line with what runs really take, and stops drafting while it loses time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from jaxinfer.decode.budget import Costs, tree_nodes
from jaxinfer.decode.drafter import Drafter
from jaxinfer.engine.batch import RowResult
from jaxinfer.engine.request import Request
from jaxinfer.engine.step_costs import Timer, measured_costs, measured_plain_step, seconds_of
from jaxinfer.models.model import Model
from jaxinfer.spec import NoDrafter

_FIRST_CREDIT = 4.0  # in plain steps
_MOST_CREDIT = 16.0
_CREDIT_PER_PLAIN_TOKEN = 0.015  # so that drafting is tried again; it bounds what a useless drafter can waste

_DECAY = 0.995  # of the evidence, at each run
_PRIOR_WEIGHT = 0.5  # of the first timing, in runs that consist of one part alone
_LARGEST_SURPRISE = 1.5  # caps measured / predicted time, as a run may also have compiled, or been held up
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
    """The costs of steps for one batch size: a first timing, with each of its four parts scaled to fit real runs.

    The parts are a plain step, a step whose trees are empty, the trees' nodes, and the draft model's passes. The scale
    factors are a least-squares fit to recent runs. A slowdown of all parts alike changes no decision, so it goes into
    `_drift` and not into the factors.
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
        """Learns from a run with drafting that took `seconds`. `verify_s` and `draft_s` are what `costs` predicted."""
        empty_s = steps * self.costs.verify[0]
        self._fit(np.array([0, empty_s, verify_s - empty_s, draft_s]), seconds)

    def _fit(self, parts: np.ndarray, seconds: float) -> None:
        if (expected := parts.sum()) <= 0:
            return
        time_ratio = np.clip(seconds / expected / self._drift, 1 / _LARGEST_SURPRISE, _LARGEST_SURPRISE)
        shares = parts / self._factors / expected
        self._drift *= time_ratio**_DRIFT_RATE
        self._products = _DECAY * self._products + np.outer(shares, shares)
        self._targets = _DECAY * self._targets + shares * time_ratio
        factors = np.linalg.solve(self._products + _PRIOR_WEIGHT * np.eye(4), self._targets + _PRIOR_WEIGHT)
        self._factors = np.clip(factors, 1 / _LARGEST_FACTOR, _LARGEST_FACTOR).round(3)  # the same on every host


@dataclass
class BatchCosts:
    """What steps cost for batches of one size, and whether drafting pays there."""

    rows: int
    tracker: CostTracker
    throttle: DraftThrottle | None = None  # only if drafting could be slower than plain decoding
    is_measured: bool = True  # estimates are not in seconds, so no run is compared with them

    @property
    def tree_sizes(self) -> list[int]:
        """The tree sizes in use: the nodes per row while drafting, and then 1 if drafting can be switched off."""
        nodes = self.tracker.costs.tree_nodes(self.rows)
        return [nodes, 1] if self.throttle else [nodes]

    def next_tree_size(self, requests: Sequence[Request]) -> int:
        if self.throttle and not (self.throttle.may_draft and any(request.params.speculative for request in requests)):
            return 1
        return self.tree_sizes[0]

    def for_trees_of(self, nodes: int) -> Costs:
        """Returns the costs for trees of `nodes` nodes, which must be one of `tree_sizes`."""
        return self.tracker.costs if nodes == self.tree_sizes[0] else Costs.plain(self.rows, self.tracker.plain_step_s)

    def record(
        self, requests: Sequence[Request], results: Sequence[RowResult], nodes: int, seconds: float | None
    ) -> None:
        """Learns from a run, before its results are applied. `seconds` is None if the time was partly the host's."""
        if not self.is_measured:
            return
        spent = _predicted_seconds(results) - _predicted_seconds(requests)
        if self.throttle and any(request.params.speculative for request in requests):
            tokens = np.mean([len(result.tokens) for result in results])
            self.throttle.record(float(tokens), float(spent.sum(axis=1).mean() / self.tracker.plain_step_s))
        if seconds is None or self.tree_sizes[0] == 1:
            return
        steps = max(result.steps for result in results)
        if nodes == 1:
            self.tracker.record_plain(steps, seconds)
        else:
            verify_s, draft_s = spent.max(axis=0)
            self.tracker.record_drafted(steps, verify_s, draft_s, seconds)


def _predicted_seconds(rows: Sequence[Request | RowResult]) -> np.ndarray:
    """[rows, 2]: each row's total seconds of verifying and of drafting, as the costs predicted them."""
    return np.array([(row.row_state.stats.verify_s, row.row_state.stats.draft_s) for row in rows])


class DraftPolicy:
    """Holds the `BatchCosts` for each batch size. Costs are measured on first use, unless there is no tree to size."""

    def __init__(self, models: Callable[[], tuple[Model, Drafter]]) -> None:
        """`models` returns the target and the drafter that are in use now."""
        self._models = models
        self._costs: dict[int, BatchCosts] = {}
        self._measures_on_first_use = True

    def for_rows(self, rows: int) -> BatchCosts:
        if rows not in self._costs:
            if self._measures_on_first_use:
                self.measure(rows)
            else:
                self._costs.setdefault(rows, self._assumed_costs(rows))
        return self._costs[rows]

    def assume_costs_until_measured(self) -> None:
        """Stops measuring on first use. Estimates then serve until the caller calls `measure`, from any thread."""
        self._measures_on_first_use = False

    def measure(self, rows: int, timer: Timer = seconds_of) -> None:
        if not self._has_trees(rows):
            self._costs[rows] = self._assumed_costs(rows)
            return
        model, drafter = self._models()
        costs = measured_costs(model, drafter.timed_model(), rows, timer)
        # Where kernels skip a tree's padding nodes, a small tree costs about a plain step, so no throttle is needed.
        # With experts, drafting may gain less than even that skipping costs.
        if model.route.traits.skips_dead_rows and not model.config.experts:
            self._costs[rows] = BatchCosts(rows, CostTracker(costs, float(costs.verify[rows])))
        else:
            tracker = CostTracker(costs, measured_plain_step(model, rows, timer))
            self._costs[rows] = BatchCosts(rows, tracker, DraftThrottle())

    def _assumed_costs(self, rows: int) -> BatchCosts:
        model, drafter = self._models()
        costs = Costs.assumed(model, drafter.timed_model(), rows) if self._has_trees(rows) else Costs.plain(rows)
        return BatchCosts(rows, CostTracker(costs, float(costs.verify[rows])), is_measured=False)

    def _has_trees(self, rows: int) -> bool:
        model, drafter = self._models()
        return not isinstance(drafter, NoDrafter) and tree_nodes(rows, model.route.traits.fewest_tree_nodes) > 1
