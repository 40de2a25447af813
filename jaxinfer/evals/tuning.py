"""Checks and times the ways to run a model on this GPU."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.decode.drafter import Drafter
from jaxinfer.decode.loop import loop_key
from jaxinfer.errors import ModelError, first_line
from jaxinfer.evals.steps import best_seconds, try_loop
from jaxinfer.models.model import Model, bytes_of
from jaxinfer.ops.pallas import PallasRoute, fits_hopper
from jaxinfer.ops.plans import ROW_COUNTS, Matmul, Plan, Tuning
from jaxinfer.ops.quantized import Quantized
from jaxinfer.ops.route import Route
from jaxinfer.ops.rows import Rows
from jaxinfer.quant.weight import matmul
from pallas_kernels import Tiles

_TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 2e-2}  # of the largest error, against the largest value
_BEYOND_THE_CACHE = 256 * 2**20  # bytes of weights, so that the card's cache cannot hold them
_MOST_MATRICES = 16
_MOST_WIDENED = 2**27  # XLA may make a float copy of a quantized matrix, and the cache leaves little room
_WORTH_A_CHANGE = 0.98
_TILES = (
    Tiles(),
    Tiles(stages=2),
    Tiles(stages=6),
    Tiles(programs=128),
    Tiles(programs=512),
    Tiles(outputs=64, programs=1024, stages=3),
    Tiles(outputs=128),
)


class Trial(NamedTuple):
    way: Any
    seconds: float = np.inf
    fault: str | None = None


def matmuls_of(model: Model) -> Iterator[tuple[Matmul, list[Any]]]:
    """Each kind that a pass runs, with some of its matrices. Those of experts are left out."""
    names = "qkv", "attention_out", "gate_up", "down", "delta_in", "delta_out"
    weights = [model.head, *(getattr(layer, name) for layer in model.params.layers for name in names)]
    kinds: dict[Matmul, list[Any]] = {}
    for weight in jax.tree.leaves(weights, is_leaf=lambda node: isinstance(node, Quantized)):
        alike = kinds.setdefault(Matmul.of(weight, 1, model.dtype), [])
        if len(alike) < _MOST_MATRICES and bytes_of(alike) < _BEYOND_THE_CACHE:
            alike.append(weight)
    for kind, alike in kinds.items():
        yield from ((kind._replace(rows=rows), alike) for rows in ROW_COUNTS)


def try_plans(route: PallasRoute, kind: Matmul, weights: Sequence[Any], earlier: Plan | None = None) -> list[Trial]:
    """The first is the plan that an untuned route has."""
    kernels = ["triton", *["hopper"] * (route.hopper and fits_hopper(kind))]
    usual = PallasRoute().plan(weights[0], kind.rows, kind.dtype)
    by_xla = [Plan("xla")] * (kind.outputs * kind.inputs <= _MOST_WIDENED)
    plans = [usual, earlier or usual, *by_xla, *(Plan(kernel, tiles) for kernel in kernels for tiles in _TILES)]
    # Each has inputs of its own, or XLA would share work among them.
    xs = list(jax.random.normal(jax.random.key(0), (len(weights), kind.rows, kind.inputs)))
    expected = _products(Route(), xs[:1], weights[:1], kind.dtype)[0]

    def trial(plan: Plan) -> Trial:
        planned = PallasRoute(interpret=route.interpret, tuning=Tuning(((kind, plan),)))
        run = functools.partial(_products, planned, xs, weights, kind.dtype)
        try:
            error = float(jnp.abs(run()[0] - expected).max() / jnp.abs(expected).max())
        except Exception as failure:  # Pallas and XLA raise many kinds, as when tiles outgrow shared memory
            return Trial(plan, fault=first_line(failure))
        if not error <= _TOLERANCES[kind.dtype]:
            return Trial(plan, fault=f"it is wrong by {error:.1e}")
        return Trial(plan, best_seconds(run) / len(weights))

    return list(map(trial, dict.fromkeys(plans)))


@functools.partial(jax.jit, static_argnames=["route", "dtype"])
def _products(route: Route, xs: Sequence[Array], weights: Sequence[Any], dtype: str) -> Any:
    return [matmul(route, Rows(x, jnp.ones(len(x), bool)), one, dtype) for x, one in zip(xs, weights, strict=True)]


def try_graphs(model: Model, drafter: Drafter, route: PallasRoute, tuning: Tuning) -> list[Trial]:
    """The loop as XLA runs it unasked, and then as one CUDA graph. Each way is whether it is the latter."""

    def run(one_graph: bool) -> tuple[float, np.ndarray]:
        tuned = PallasRoute(interpret=route.interpret, tuning=tuning.with_graph(loop_key(model, drafter), one_graph))
        return try_loop(replace(model, route=tuned), drafter)

    seconds, expected = run(False)
    try:
        graphed, tokens = run(True)
    except RuntimeError as failure:
        return [Trial(False, seconds), Trial(True, fault=first_line(failure))]
    same = np.array_equal(tokens, expected)
    return [Trial(False, seconds), Trial(True, graphed) if same else Trial(True, fault="it changes the tokens")]


def winner(trials: Sequence[Trial]) -> Trial:
    """The first stays, unless another is faster by more than noise."""
    best = min(trials, key=lambda trial: trial.seconds)
    if best.fault:
        raise ModelError(f"no kernel passes on this card; with {best.way}, {best.fault}")
    return best if best.seconds < _WORTH_A_CHANGE * trials[0].seconds else trials[0]
