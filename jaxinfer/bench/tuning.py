"""What `bench --tune` tries on a GPU, beyond the kernel trials at first use."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxinfer.backends.gpu.kernels import XLA, candidates
from jaxinfer.backends.gpu.operations import Matmul, Operation
from jaxinfer.backends.gpu.results import TrialResult, TrialResults
from jaxinfer.backends.gpu.route import PallasRoute
from jaxinfer.backends.gpu.trials import Trial, run_trials
from jaxinfer.bench.steps import try_loop
from jaxinfer.decode.drafter import Drafter
from jaxinfer.decode.loop import loop_key
from jaxinfer.digests import digest
from jaxinfer.errors import first_line
from jaxinfer.models.model import Model
from pallas_kernels import Tiles

WORTH_A_CHANGE = 0.98

_STAGES = [Tiles(stages=count) for count in (2, 3, 6)]
TILINGS = (*_STAGES, Tiles(programs=128), Tiles(programs=512), Tiles(outputs=64, programs=512))


class GraphTrial(NamedTuple):
    """The seconds that a step takes as usual, and with the whole loop as one CUDA graph."""

    usual_s: float
    graphed_s: float = np.inf
    fault: str | None = None

    @property
    def is_faster(self) -> bool:
        return self.graphed_s < WORTH_A_CHANGE * self.usual_s


def try_tilings(model: Model) -> list[tuple[Operation, TrialResult]]:
    """Times other kernels and tilings for each of the model's matmuls. Returns the winners, which later loads use."""
    route = model.route
    assert isinstance(route, PallasRoute)
    results = TrialResults.load(route.card)
    winners: list[tuple[Operation, TrialResult]] = []
    for operation, current, _ in route.chosen:
        if not isinstance(operation, Matmul) or current == XLA:
            continue
        defaults = candidates(operation, route.card)
        if current.name not in [kernel.name for kernel in defaults]:  # a forced kernel must not become the default
            continue
        invariant_kernels = [kernel for kernel in defaults if kernel.promises_same_bits(operation)]
        kernels = dict.fromkeys([current, *invariant_kernels, *(current._replace(tiles=tiles) for tiles in TILINGS)])
        # The current kernel is timed again, as its first trial may have run while weights loaded.
        outcomes = [outcome for _, outcome in run_trials([Trial(operation, kernel) for kernel in kernels], route.card)]
        passed = [outcome for outcome in outcomes if isinstance(outcome, TrialResult) and not outcome.fault]
        if passed and passed[0].kernel == current:
            winner = best_of(passed)
            results.add(operation, winner)
            results.tuned[operation] = winner.kernel
            results.save()
            winners.append((operation, winner))
    return winners


def best_of(passed: Sequence[TrialResult]) -> TrialResult:
    """Picks the winner among trials that passed. The first result is that of the current kernel.

    Another kernel wins only if it is no less batch invariant, and its slowest round beats the current kernel's fastest.
    """
    current, *rivals = passed
    as_invariant = [result for result in rivals if result.same_bits >= current.same_bits]
    faster = [result for result in as_invariant if result.slowest_seconds < WORTH_A_CHANGE * current.seconds]
    return min(faster, key=lambda result: result.slowest_seconds, default=current)


def try_one_graph(model: Model, drafter: Drafter) -> GraphTrial:
    """Times the loop as XLA runs it by default, and then as one CUDA graph, which must sample the same tokens."""

    def run(*graphed: str) -> tuple[float, np.ndarray]:
        assert isinstance(model.route, PallasRoute)
        return try_loop(replace(model, route=replace(model.route, graphed=frozenset(graphed))), drafter)

    seconds, expected = run()
    try:
        graphed, tokens = run(digest(loop_key(model, drafter)))
    except RuntimeError as failure:
        return GraphTrial(seconds, fault=first_line(failure))
    same = np.array_equal(tokens, expected)
    return GraphTrial(seconds, graphed) if same else GraphTrial(seconds, fault="it changes the tokens")
