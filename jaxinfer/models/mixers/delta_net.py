"""Gated DeltaNet (Yang et al., arXiv 2412.06464): linear attention, with a fixed-size state for each sequence."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.delta import DeltaInputs, DeltaStates, DeltaSteps
from jaxinfer.backends.reference.layers import SILU
from jaxinfer.backends.route import Route
from jaxinfer.kv_cache.cache import Entry
from jaxinfer.kv_cache.pool import Past, PoolLayout, RowPlaces
from jaxinfer.models.layer import Layer, LayerContext, layer_record
from jaxinfer.models.mixers.base import Mixer, head_obstacles
from jaxinfer.models.weight_spec import Segment, WeightSpec
from jaxinfer.quant.arrays import Weight

_CHUNK_TOKENS = 64  # of a pass over whole sequences
_TOTAL_DECAY = 1e20  # a rate at which nothing is left of a state


@layer_record
class DeltaNetLayer(Layer):
    """The weights of a layer whose mixer is Gated DeltaNet."""

    delta_in: Weight  # queries, keys, values, and a gate for the outputs
    delta_rates: Weight
    convolution: Array  # [channels, taps]
    log_speeds: Array
    rate_bias: Array
    delta_norm: Array
    delta_out: Weight


@dataclass(frozen=True)
class DeltaNet(Mixer):
    """The shape of a Gated DeltaNet layer."""

    key_heads: int
    heads: int
    key_size: int
    value_size: int
    taps: int  # the convolution's kernel size

    weights_type = DeltaNetLayer

    def __str__(self) -> str:
        return f"Gated DeltaNet ({self.heads} heads of {self.key_size} x {self.value_size})"

    @property
    def channels(self) -> int:
        """The number of the convolution's channels: the queries, the keys and the values."""
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    def weight_specs(self, layer: int, hidden_size: int) -> Iterator[WeightSpec]:
        keys = Segment(self.key_heads, self.key_size)
        values = Segment(self.heads, self.value_size)
        heads = Segment(self.heads)
        yield WeightSpec("delta_in", layer, (keys, keys, values, values), hidden_size, "segments")
        yield WeightSpec("delta_rates", layer, (heads, heads), hidden_size, "segments", exact=True)
        yield WeightSpec("convolution", layer, (keys, keys, values), self.taps, "segments", exact=True)
        yield WeightSpec("log_speeds", layer, (heads,), split="segments")
        yield WeightSpec("rate_bias", layer, (heads,), split="segments")
        yield WeightSpec("delta_norm", layer, (Segment(self.value_size),))
        yield WeightSpec("delta_out", layer, (Segment(hidden_size),), self.heads * self.value_size, "inputs")

    def pool_layout(self, dtype: str) -> "StateLayout":
        return StateLayout(1, self)

    def shard(self, shards: int) -> "DeltaNet":
        return replace(self, heads=self.heads // shards, key_heads=max(1, self.key_heads // shards))

    def obstacles_to_sharding(self, shards: int) -> Iterator[str]:
        return head_obstacles(self.heads, self.key_heads, shards)

    def fingerprint_numbers(self) -> Iterator[float]:
        """Yields the settings that go into the model's fingerprint.

        Existing snapshots are named by that fingerprint, so a new setting must yield a number only when it is enabled.
        """
        yield self.key_heads

    @jax.named_scope("delta")
    def apply(self, context: LayerContext[DeltaNetLayer], x: Array) -> tuple[Array, Entry]:
        weights = context.weights
        normed = context.normed(x, weights.attention_norm)
        channels, gates = jnp.split(context.project("delta_in", normed), [self.channels], axis=1)
        rates = context.project("delta_rates", normed)
        outputs, entry = context.read_cache(
            (context.by_node(channels), context.by_node(rates)),
            functools.partial(mix_after_past, context.route, weights),
            functools.partial(_mix_over_sequences, context.route, weights),
        )
        outputs = context.norm(outputs.reshape(len(x), self.heads, self.value_size), weights.delta_norm)
        return context.project_back(x, "delta_out", context.gated(SILU, gates, outputs)), entry


class StatePool(NamedTuple):
    """Every slot's state. It is float32 in any model, as rounding would add up over the context."""

    matrices: Array  # [slots, layers, heads, key_size, value_size]
    inputs: Array  # [slots, layers, taps - 1, channels]: the convolution's last inputs


class StateEntry(NamedTuple):
    """The changes that one layer would make to its state for the new tokens."""

    inputs: Array  # [batch, nodes, channels]
    steps: DeltaSteps


@dataclass(frozen=True)
class StateLayout(PoolLayout):
    """The shape of a `StatePool`."""

    mixer: DeltaNet

    kind = "states"
    description = "of Gated DeltaNet"

    @property
    def bytes_per_slot(self) -> int:
        mixer = self.mixer
        floats = mixer.heads * mixer.key_size * mixer.value_size + (mixer.taps - 1) * mixer.channels
        return 4 * self.layers * floats

    def allocate(self, count: int, route: Route) -> StatePool:
        mixer = self.mixer
        matrices = route.zeros((count, self.layers, mixer.heads, mixer.key_size, mixer.value_size), jnp.float32)
        inputs = route.zeros((count, self.layers, mixer.taps - 1, mixer.channels), jnp.float32)
        return StatePool(matrices, inputs)

    def blank_entry(self, batch: int, max_nodes: int) -> StateEntry:
        mixer = self.mixer

        def zeros(*shape: int) -> Array:
            return jnp.zeros((batch, max_nodes, *shape), jnp.float32)

        keys = zeros(mixer.key_heads, mixer.key_size)
        updates = zeros(mixer.heads, mixer.value_size)
        return StateEntry(zeros(mixer.channels), DeltaSteps(keys, updates, zeros(mixer.heads)))

    def commit(
        self, route: Route, pool: StatePool, rows: RowPlaces, entries: Sequence[StateEntry], path: Array
    ) -> StatePool:
        """Moves each row's state along its path."""
        taps = self.mixer.taps
        inputs, steps = jax.tree.map(lambda *layers: jnp.stack(layers, axis=1), *entries)
        cached = jnp.where(rows.lengths[:, None, None, None] > 0, pool.inputs[rows.slots], 0)
        latest = _latest_inputs(path, taps - 1, cached=taps - 1)[:, None, :, None]
        inputs = jnp.take_along_axis(jnp.concatenate([cached, inputs], axis=2), latest, axis=2, mode="clip")
        written_slots = jnp.where(path.any(axis=1), rows.slots, len(pool.inputs))
        return StatePool(
            route.advance_states(DeltaStates(pool.matrices, rows.slots, rows.lengths), steps, path),
            pool.inputs.at[written_slots].set(inputs, mode="drop"),
        )


def mix_after_past(
    route: Route, weights: DeltaNetLayer, past: Past[StateLayout], inputs: tuple[Array, Array], mask: Array
) -> tuple[Array, StateEntry]:
    """Returns the outputs, [batch, nodes, heads, value_size], and the entry for them."""
    channels, rates = inputs
    layout, pool, layer, rows, pending, _ = past
    taps = layout.mixer.taps
    earlier = pending.entry if pending else layout.blank_entry(len(mask), 0)
    if pending:  # the kernels take the columns of the earlier nodes, and then those of the new nodes
        among_new = jax.lax.dynamic_slice_in_dim(mask, pending.size, mask.shape[1], axis=2)
        mask = jnp.concatenate([mask & (jnp.arange(mask.shape[2]) < pending.size), among_new], axis=2)

    cached = pool.inputs.reshape(-1, *pool.inputs.shape[2:])[rows.slots * layout.layers + layer]
    cached = jnp.where(rows.lengths[:, None, None] > 0, cached, 0)
    history = jnp.concatenate([cached, earlier.inputs, channels], axis=1)
    latest = _latest_inputs(mask, taps, cached=taps - 1)
    qkv = route.convolve(history, latest, weights.convolution.T, mask.any(axis=-1))
    tree = DeltaInputs(qkv, rates, weights.log_speeds, weights.rate_bias, mask, earlier.steps)
    outputs, steps = route.delta_rule(tree, DeltaStates(pool.matrices, rows.slots, rows.lengths), layer)
    entry = StateEntry(channels, steps)
    return outputs, pending.joined(entry) if pending else entry


def _latest_inputs(paths: Array, count: int, *, cached: int) -> Array:
    """bool [..., nodes] -> [..., count]: the indices of each path's last `count` convolution inputs.

    The indices are into the `cached` inputs followed by the new nodes' inputs.
    """
    seen = jnp.pad(paths, [(0, 0)] * (paths.ndim - 1) + [(cached, 0)], constant_values=True)
    suffix_counts = jax.lax.cumsum(seen.astype(jnp.int32), axis=seen.ndim - 1, reverse=True)
    has_enough_left = suffix_counts[..., None, :] >= jnp.arange(count, 0, -1)[:, None]
    return jnp.maximum(has_enough_left.sum(axis=-1, dtype=jnp.int32) - 1, 0)


def _mix_over_sequences(
    route: Route,
    weights: DeltaNetLayer,
    layout: StateLayout,
    inputs: tuple[Array, Array],
    positions: Array,
    shared: None,
) -> tuple[Array, None]:
    """Runs the delta rule over whole sequences a chunk at a time, and carries the state from chunk to chunk."""
    channels, rates = inputs
    mixer = layout.mixer
    batch, length = positions.shape
    lags = jnp.arange(mixer.taps)[::-1]
    latest = jnp.where(positions[..., None] >= lags, jnp.arange(length)[:, None] - lags, length)
    qkv = route.convolve(jnp.pad(channels, [(0, 0), (0, 1), (0, 0)]), latest, weights.convolution.T, positions >= 0)
    resets_state = (positions == 0)[..., None] & (jnp.arange(2 * mixer.heads) >= mixer.heads)
    rates = jnp.where(resets_state, _TOTAL_DECAY, rates)
    size = min(length, _CHUNK_TOKENS)

    def in_chunks(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -length % size), (0, 0)])
        return x.reshape(batch, -1, size, x.shape[-1]).swapaxes(0, 1)

    whole_chunk = jnp.ones((batch, size), bool)
    causal = jnp.tri(size, dtype=bool) & whole_chunk[..., None]
    no_steps = layout.blank_entry(batch, 0).steps

    @jax.checkpoint
    def advance(matrices: Array, chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        states = DeltaStates(matrices, jnp.arange(batch), jnp.ones(batch, jnp.int32))
        tree = DeltaInputs(*chunk, weights.log_speeds, weights.rate_bias, causal, no_steps)
        outputs, steps = route.delta_rule(tree, states, jnp.int32(0))
        return route.advance_states(states, jax.tree.map(lambda x: x[:, None], steps), whole_chunk), outputs

    start = jnp.zeros((batch, 1, mixer.heads, mixer.key_size, mixer.value_size), jnp.float32)
    _, outputs = jax.lax.scan(advance, start, (in_chunks(qkv), in_chunks(rates)))
    return outputs.swapaxes(0, 1).reshape(batch, -1, *outputs.shape[3:])[:, :length], None
