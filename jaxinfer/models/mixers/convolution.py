"""The causal depthwise convolution, which caches the last few inputs of each sequence."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.route import Route
from jaxinfer.kv_cache.cache import Entry
from jaxinfer.kv_cache.pool import Past, PoolLayout, RowPlaces
from jaxinfer.models.layer import LayerContext


@dataclass(frozen=True)
class ConvolutionLayout(PoolLayout):
    """A pool of each sequence's last inputs: float32 [slots, layers, taps - 1, channels]."""

    channels: int
    taps: int

    kind = "taps"
    description = "of short convolution"

    @property
    def bytes_per_slot(self) -> int:
        return 4 * self.layers * (self.taps - 1) * self.channels

    def allocate(self, count: int, route: Route) -> Array:
        return route.zeros((count, self.layers, self.taps - 1, self.channels), jnp.float32)

    def blank_entry(self, batch: int, max_nodes: int) -> Array:
        return jnp.zeros((batch, max_nodes, self.channels), jnp.float32)

    def commit(self, route: Route, pool: Array, rows: RowPlaces, entries: Sequence[Array], path: Array) -> Array:
        return commit_inputs(pool, rows, jnp.stack(entries, axis=1), path)


def convolve(context: LayerContext[Any], channels: Array, weights: Array) -> tuple[Array, Entry]:
    """Convolves [batch * nodes, channels] with [channels, taps], where the context's pool is a `ConvolutionLayout`."""
    outputs, entry = context.read_cache(
        context.by_node(channels),
        functools.partial(_after_past, context.route, weights),
        functools.partial(_over_sequences, context.route, weights),
    )
    return outputs.reshape(channels.shape), entry


def _after_past(
    route: Route, weights: Array, past: Past[ConvolutionLayout], channels: Array, mask: Array
) -> tuple[Array, Array]:
    pending = past.pending
    earlier = pending.entry if pending else past.layout.blank_entry(len(mask), 0)
    outputs = convolve_after_past(route, weights, past, past.pool, earlier, channels, mask_by_pass(past, mask))
    return outputs, pending.joined(channels) if pending else channels


def _over_sequences(
    route: Route, weights: Array, layout: ConvolutionLayout, channels: Array, positions: Array, shared: None
) -> tuple[Array, None]:
    return convolve_over_sequences(route, weights, channels, positions), None


def mask_by_pass(past: Past[Any], mask: Array) -> Array:
    """Lays a mask out as the kernels take it: the columns of any pending nodes, and then those of the new nodes."""
    if past.pending is None:
        return mask
    size = past.pending.size
    among_new = jax.lax.dynamic_slice_in_dim(mask, size, mask.shape[1], axis=2)
    return jnp.concatenate([mask & (jnp.arange(mask.shape[2]) < size), among_new], axis=2)


def convolve_after_past(
    route: Route, weights: Array, past: Past[Any], pool: Array, earlier: Array, channels: Array, mask: Array
) -> Array:
    """Convolves each node's inputs with those of its ancestors and of the cached tokens.

    Args:
        weights: [channels, taps].
        pool: [slots, layers, taps - 1, channels].
        earlier, channels: the inputs of the pending nodes and of the new nodes, [batch, nodes, channels].
        mask: from `mask_by_pass`.
    """
    taps = weights.shape[1]
    rows = past.rows
    cached = pool.reshape(-1, *pool.shape[2:])[rows.slots * pool.shape[1] + past.layer]
    cached = jnp.where(rows.lengths[:, None, None] > 0, cached, 0)
    history = jnp.concatenate([cached, earlier, channels], axis=1)
    return route.convolve(history, _latest_inputs(mask, taps, cached=taps - 1), weights.T, mask.any(axis=-1))


def convolve_over_sequences(route: Route, weights: Array, channels: Array, positions: Array) -> Array:
    """Convolves rows of whole sequences, [batch, length, channels]."""
    length = positions.shape[1]
    lags = jnp.arange(weights.shape[1])[::-1]
    latest = jnp.where(positions[..., None] >= lags, jnp.arange(length)[:, None] - lags, length)
    return route.convolve(jnp.pad(channels, [(0, 0), (0, 1), (0, 0)]), latest, weights.T, positions >= 0)


def commit_inputs(pool: Array, rows: RowPlaces, inputs: Array, path: Array) -> Array:
    """Returns the pool with the last inputs of each row's path. `inputs` is [batch, layers, nodes, channels]."""
    kept = pool.shape[2]
    cached = jnp.where(rows.lengths[:, None, None, None] > 0, pool[rows.slots], 0)
    latest = _latest_inputs(path, kept, cached=kept)[:, None, :, None]
    inputs = jnp.take_along_axis(jnp.concatenate([cached, inputs], axis=2), latest, axis=2, mode="clip")
    return pool.at[jnp.where(path.any(axis=1), rows.slots, len(pool))].set(inputs, mode="drop")


def _latest_inputs(paths: Array, count: int, *, cached: int) -> Array:
    """bool [..., nodes] -> [..., count]: the indices of each path's last `count` convolution inputs.

    The indices are into the `cached` inputs followed by the new nodes' inputs.
    """
    seen = jnp.pad(paths, [(0, 0)] * (paths.ndim - 1) + [(cached, 0)], constant_values=True)
    suffix_counts = jax.lax.cumsum(seen.astype(jnp.int32), axis=seen.ndim - 1, reverse=True)
    has_enough_left = suffix_counts[..., None, :] >= jnp.arange(count, 0, -1)[:, None]
    return jnp.maximum(has_enough_left.sum(axis=-1, dtype=jnp.int32) - 1, 0)
