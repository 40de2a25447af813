"""Hyper-connections (Zhu et al., arXiv 2409.19606), as Qwen4 has them: the residual is several streams side by side.

A mixer or an MLP reads a gated mean of the normed streams, and its output is added to each stream with a weight.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.layers import SIGMOID, MatmulInput
from jaxinfer.backends.route import Route
from jaxinfer.models.layer import LayerContext
from jaxinfer.models.weight_spec import Segment, WeightSpec


@dataclass(frozen=True)
class Streams:
    """The shape of a model's hyper-connections."""

    count: int
    rank: int  # of the two matrices that give the gates

    def layer_specs(self, layer: int, hidden_size: int) -> Iterator[WeightSpec]:
        """`down` has the rank's rows, and then a row for the weight with which the output joins each stream."""
        width = self.count * hidden_size
        for half in ("attention", "mlp"):
            yield WeightSpec(f"{half}_streams_norm", layer, (Segment(width),))
            yield WeightSpec(f"{half}_streams_down", layer, (Segment(self.rank), Segment(self.count)), width)
            yield WeightSpec(f"{half}_streams_up", layer, (Segment(width),), self.rank)

    def final_specs(self, hidden_size: int) -> Iterator[WeightSpec]:
        width = self.count * hidden_size
        yield WeightSpec("final_streams_down", None, (Segment(self.rank),), width)
        yield WeightSpec("final_streams_up", None, (Segment(width),), self.rank)


class Reading(NamedTuple):
    """What was read from the streams for one mixer or MLP."""

    inputs: Array  # [rows, hidden]
    write_logits: Array  # [rows, streams]


def norm_each_stream(route: Route, streams: int, rows: MatmulInput) -> Array:
    """Applies the RMS norm of `rows` to each stream of [rows, streams * hidden]. The gain spans all the streams."""
    assert rows.gain is not None
    by_stream = rows.x.reshape(len(rows.x) * streams, -1)
    ones = jnp.ones(by_stream.shape[1], jnp.float32)
    normed = route.prepare(MatmulInput(by_stream, rows.live.repeat(streams), ones, rows.epsilon))
    return normed.reshape(rows.x.shape) * rows.gain


def read_streams(
    route: Route, streams: Streams, rows: MatmulInput, project: Callable[..., Array], name: str
) -> Reading:
    """`project` multiplies by the fields whose names start with `name`."""
    normed = norm_each_stream(route, streams.count, rows)
    projected = project(f"{name}_streams_down", MatmulInput(normed, rows.live)) / streams.count
    low_rank, write_logits = jnp.split(projected, [streams.rank], axis=1)
    low_rank = route.activate(low_rank, jnp.zeros(streams.rank, jnp.float32), "silu", rows.live)
    gates = project(f"{name}_streams_up", MatmulInput(low_rank, rows.live))
    gated = route.prepare(MatmulInput(jnp.concatenate([gates, normed], axis=1), rows.live, gate=SIGMOID))
    # The streams are added one by one. With a reduction, XLA would choose the order itself.
    total = functools.reduce(jnp.add, jnp.split(gated, streams.count, axis=1))
    return Reading(total / streams.count, write_logits)


def read_for_layer(context: LayerContext[Any], streams: Streams, half: str, x: Array) -> Reading:
    """Reads the input of a layer's `half`, "attention" or "mlp"."""
    rows = context.normed(x, getattr(context.weights, f"{half}_streams_norm"))
    return read_streams(context.route, streams, rows, context.project, half)


def spread_over_streams(context: LayerContext[Any], logits: Array, y: Array) -> Array:
    """Returns y, [rows, hidden], times the sigmoid of each stream's logit, [rows, streams], side by side."""
    gates = logits.repeat(y.shape[1], axis=1)
    return context.route.prepare(context.gated(SIGMOID, gates, jnp.tile(y, logits.shape[1])))


def write_streams(context: LayerContext[Any], reading: Reading, x: Array, y: Array) -> Array:
    """Adds y, the output for `reading`, to the streams x."""
    return x + spread_over_streams(context, reading.write_logits, 2 * y)
