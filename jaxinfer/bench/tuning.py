"""What `bench --tune` tries on a GPU, beyond the trials of a card's first use."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxinfer.backends.gpu.autotune import WORTH_A_CHANGE, choose_kernels, try_kernels
from jaxinfer.backends.gpu.kernels import XLA
from jaxinfer.backends.gpu.operations import Matmul, Operation
from jaxinfer.backends.gpu.results import TrialResult, TrialResults
from jaxinfer.backends.gpu.route import PallasRoute, digest
from jaxinfer.backends.gpu.trials import Trial
from jaxinfer.bench.steps import try_loop
from jaxinfer.decode.drafter import Drafter
from jaxinfer.decode.loop import loop_key
from jaxinfer.errors import first_line
from jaxinfer.models.model import Model
from pallas_kernels import Tiles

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
    """Times more tilings for each of the model's matmuls. Returns the winners, which later loads then use."""
    route = model.route
    assert isinstance(route, PallasRoute)
    matmuls = {one: kernel for one, kernel, _ in route.chosen if isinstance(one, Matmul) and kernel != XLA}
    trials = [Trial(one, kernel._replace(tiles=tiles)) for one, kernel in matmuls.items() for tiles in TILINGS]
    try_kernels(trials, route.card, TrialResults.load(route.card))
    return list(zip(matmuls, choose_kernels(list(matmuls), route.card), strict=True))


def try_one_graph(model: Model, drafter: Drafter) -> GraphTrial:
    """The loop as XLA runs it unasked, and then as one CUDA graph, which must sample the same tokens."""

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
