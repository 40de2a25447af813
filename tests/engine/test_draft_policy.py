import numpy as np
import pytest

from jaxinfer.decode.budget import Costs, expected_speedup
from jaxinfer.engine.draft_policy import CostTracker

NODES = np.maximum(np.arange(17) - 1, 0)
TRUE = Costs(0.06 + 0.008 * NODES, np.full(17, 0.007))


def after_runs(timed, runs):
    """The machine's speed drifts by a third, each run is off by a tenth, and the first compiles."""
    tracker = CostTracker(timed, timed.verify[1])
    rng = np.random.default_rng(0)
    for run in range(runs):
        nodes = rng.integers(1, 17)
        passes = rng.integers(0, 6)
        believed = tracker.costs
        seconds = (TRUE.verify[nodes] + passes * TRUE.draft[1]) * (1 + np.sin(run / 40) / 3) * rng.normal(1, 0.1)
        tracker.record_drafted(1, believed.verify[nodes], passes * believed.draft[1], seconds + 20 * (run == 0))
    return tracker.costs


@pytest.mark.parametrize(("all_of_it", "nodes", "passes"), [(1, 1, 1), (3, 1, 1), (2, 2.5, 0.5), (1, 0.4, 2.5)])
def test_a_wrong_timing_corrects_itself_and_a_right_one_stays(all_of_it, nodes, passes):
    timed = Costs(all_of_it * (0.06 + nodes * 0.008 * NODES), all_of_it * passes * TRUE.draft)
    verify, draft = after_runs(timed, 600)
    assert verify[16] / verify[1] == pytest.approx(TRUE.verify[16] / TRUE.verify[1], rel=0.2)
    assert draft[1] / verify[1] == pytest.approx(TRUE.draft[1] / TRUE.verify[1], rel=0.35)


def test_the_expected_speedup_takes_the_best_chain():
    costs = Costs(np.array([1, 1, 1, 1, 9.0]), np.full(5, 0.1))
    assert expected_speedup(costs, 0.5) == pytest.approx((1 + 0.5 + 0.25) / 1.2)
    assert expected_speedup(costs, 0.05) == 1
