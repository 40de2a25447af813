"""From the tokens' hidden states to a vector for each sequence: pooling, and then dense layers and norms."""

import functools
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.layers import MatmulInput
from jaxinfer.backends.route import Route

# As sentence-transformers names them, and in the order in which its older files join several.
POOLING_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")

_SMALLEST_SQUARED_NORM = 1e-24


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dense:
    weight: Array  # float32 [outputs, inputs]
    bias: Array
    activation: str = field(metadata={"static": True})

    def __call__(self, route: Route, x: Array, live: Array) -> Array:
        return route.activate(route.linear(MatmulInput(x, live), self.weight), self.bias, self.activation, live)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Normalize:
    """Gives each vector a length of 1."""

    def __call__(self, route: Route, x: Array, live: Array) -> Array:
        width = x.shape[1]
        gain = jnp.full(width, width**-0.5, jnp.float32)  # turns an RMS norm into a Euclidean norm
        return route.prepare(MatmulInput(x, live, gain, _SMALLEST_SQUARED_NORM / width))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Head:
    layers: tuple[Dense | Normalize, ...]
    pooling: tuple[str, ...] = field(metadata={"static": True})  # the modes' results are concatenated

    @property
    def normalizes(self) -> bool:
        return bool(self.layers) and isinstance(self.layers[-1], Normalize)


@functools.partial(jax.jit, static_argnums=(0, 1))
def apply_head(route: Route, count: int, head: Head, states: Array, positions: Array, segments: Array) -> Array:
    """[rows, hidden] -> [count, dimensions].

    `segments`, [rows], is the sequence that each row is pooled into, or -1. A sequence with no rows gets any values.
    """
    lengths = jax.ops.segment_sum(jnp.ones_like(segments), segments, count)
    pooled = [_pool(route, mode, states, positions.ravel(), segments, lengths) for mode in head.pooling]
    x = jnp.concatenate(pooled, axis=1)
    for layer in head.layers:
        x = layer(route, x, lengths > 0)
    return x


def _pool(route: Route, mode: str, states: Array, positions: Array, segments: Array, lengths: Array) -> Array:
    count = len(lengths)
    if mode in ("cls", "lasttoken"):
        pick = jax.ops.segment_min if mode == "cls" else jax.ops.segment_max
        return route.take_rows(states, pick(jnp.arange(len(states)), segments, count).clip(0, len(states) - 1))
    if mode == "max":
        return jnp.where(lengths[:, None] > 0, jax.ops.segment_max(states, segments, count), 0)
    divisors = lengths
    if mode == "weightedmean":
        states *= (positions + 1)[:, None]
        divisors = jax.ops.segment_sum(positions + 1, segments, count)
    divisors = jnp.maximum(divisors, 1).astype(jnp.float32)[:, None]
    if mode == "mean_sqrt_len_tokens":
        divisors = jnp.sqrt(divisors)
    return route.segment_sum(states, segments, count) / divisors
