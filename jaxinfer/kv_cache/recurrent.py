"""The state of Gated DeltaNet layers: for each sequence, a matrix a head and the convolution's last inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.delta import DeltaInputs, DeltaStates, DeltaSteps
from jaxinfer.backends.route import Route
from jaxinfer.kv_cache.paged import after_reading, put


class StatePool(NamedTuple):
    """Every slot's Gated DeltaNet state. It is float32 in any model, as rounding would add up over the context."""

    matrices: Array  # [slots, layers, heads, key_size, value_size]
    inputs: Array  # [slots, layers, taps - 1, channels]


class StateEntry(NamedTuple):
    """The changes that one Gated DeltaNet layer would make to its state for the new tokens."""

    inputs: Array  # [batch, nodes, channels]
    steps: DeltaSteps
    read_token: Array  # a scalar that exists only once the layer has read the pool


class DeltaWeights(NamedTuple):
    """The small weights of a Gated DeltaNet layer: its convolution and its decay."""

    convolution: Array  # [channels, taps]
    log_speeds: Array
    rate_bias: Array


@dataclass(frozen=True)
class StateLayout:
    """The shape of a `StatePool`."""

    layers: int
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    @property
    def bytes_per_slot(self) -> int:
        return 4 * self.layers * (self.heads * self.key_size * self.value_size + (self.taps - 1) * self.channels)

    def allocate(self, slots: int, route: Route) -> StatePool:
        shapes = (self.heads, self.key_size, self.value_size), (self.taps - 1, self.channels)
        return StatePool(*(route.zeros((slots, self.layers, *shape), jnp.float32) for shape in shapes))

    def blank_entry(self, batch: int, room: int) -> StateEntry:
        def zeros(*shape: int) -> Array:
            return jnp.zeros((batch, room, *shape), jnp.float32)

        steps = DeltaSteps(zeros(self.key_heads, self.key_size), zeros(self.heads, self.value_size), zeros(self.heads))
        return StateEntry(zeros(self.channels), steps, jnp.float32(0))


class RecurrentState(NamedTuple):
    """A pool of Gated DeltaNet states, with a batch's slots and lengths."""

    layout: StateLayout
    pool: StatePool
    slots: Array  # int32 [batch]
    lengths: Array  # int32 [batch]

    def gated_delta_net(
        self,
        route: Route,
        layer: Array,
        inputs: Array,
        rates: Array,
        weights: DeltaWeights,
        mask: Array,
        pending: tuple[StateEntry, Array] | None = None,
    ) -> tuple[Array, StateEntry]:
        """As `PagedKV.attend`: the outputs, [batch, nodes, heads, value_size], and the entry for them."""
        earlier, place = pending or (self.layout.blank_entry(len(mask), 0), None)
        if place is not None:
            own = jax.lax.dynamic_slice_in_dim(mask, place, mask.shape[1], axis=2)
            mask = jnp.concatenate([mask & (jnp.arange(mask.shape[2]) < place), own], axis=2)

        cached = self.pool.inputs.reshape(-1, *self.pool.inputs.shape[2:])[self.slots * self.layout.layers + layer]
        history = jnp.concatenate([jnp.where(self.lengths[:, None, None] > 0, cached, 0), earlier.inputs, inputs], 1)
        qkv = route.convolve(history, self._latest(mask, self.layout.taps), weights.convolution.T, mask.any(axis=-1))
        tree = DeltaInputs(qkv, rates, weights.log_speeds, weights.rate_bias, mask, earlier.steps)
        outputs, steps = route.delta_rule(tree, DeltaStates(self.pool.matrices, self.slots, self.lengths), layer)
        if place is not None:
            inputs, steps = put(earlier[:2], (inputs, steps), place)
        return outputs, StateEntry(inputs, steps, read_token=outputs[0, 0, 0, 0])

    def commit(self, route: Route, entries: Sequence[StateEntry], path: Array) -> StatePool:
        """Moves each row's state along its path, bool [batch, nodes]. The other nodes leave no trace."""
        slots = after_reading(self.slots, entries[-1].read_token)
        inputs, steps = jax.tree.map(lambda *layers: jnp.stack(layers, axis=1), *(entry[:2] for entry in entries))
        cached = jnp.where(self.lengths[:, None, None, None] > 0, self.pool.inputs[slots], 0)
        latest = self._latest(path, self.layout.taps - 1)[:, None, :, None]
        inputs = jnp.take_along_axis(jnp.concatenate([cached, inputs], axis=2), latest, axis=2, mode="clip")
        return StatePool(
            route.advance_states(DeltaStates(self.pool.matrices, slots, self.lengths), steps, path),
            self.pool.inputs.at[jnp.where(path.any(axis=1), slots, len(self.pool.inputs))].set(inputs, mode="drop"),
        )

    def _latest(self, paths: Array, count: int) -> Array:
        """bool [..., nodes] -> [..., count]: where each path's last inputs are, among the cached and the new."""
        seen = jnp.pad(paths, [(0, 0)] * (paths.ndim - 1) + [(self.layout.taps - 1, 0)], constant_values=True)
        from_here = jax.lax.cumsum(seen.astype(jnp.int32), axis=seen.ndim - 1, reverse=True)
        enough = from_here[..., None, :] >= jnp.arange(count, 0, -1)[:, None]
        return jnp.maximum(enough.sum(axis=-1, dtype=jnp.int32) - 1, 0)
