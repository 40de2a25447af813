"""Stands in for the cache in a pass over whole sequences, as training makes. Memory grows only as their length does."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.attention import AttentionOptions, element_type
from jaxinfer.backends.reference.blockwise import causal_attention
from jaxinfer.backends.reference.delta import DeltaInputs, DeltaStates
from jaxinfer.backends.route import Route
from jaxinfer.kv_cache.cache import CacheLayout
from jaxinfer.kv_cache.paged import CODE_TYPES, KVEntry, PoolLayout
from jaxinfer.kv_cache.recurrent import DeltaWeights, StateLayout
from jaxinfer.quant.arrays import QuantizedKV

_DELTA_CHUNK = 64  # tokens
_TOTAL_DECAY = 1e20  # a rate at which nothing is left of a state


class NoCache(NamedTuple):
    """`Cache`'s interface, for rows that each hold some sequences one after another, and then padding."""

    layout: CacheLayout
    positions: Array  # [batch, length]: from 0 in each sequence, and negative for padding

    @property
    def pages(self) -> "UncachedKV":
        assert self.layout.pages
        return UncachedKV(self.layout.pages, self.positions)

    @property
    def rings(self) -> "UncachedKV":
        assert self.layout.rings
        return UncachedKV(self.layout.rings, self.positions)

    @property
    def states(self) -> "UncachedStates":
        assert self.layout.states
        return UncachedStates(self.layout.states, self.positions)


class UncachedKV(NamedTuple):
    """`PagedKV`'s interface. Keys and values are rounded as a cache would, so the results are the sampler's."""

    layout: PoolLayout
    positions: Array

    @property
    def pool(self) -> Array:
        """Only its type is read."""
        return jnp.zeros((), "float32" if self.layout.dtype in CODE_TYPES else element_type(self.layout.dtype))

    def attend(
        self, route: Route, layer: Array, heads: Sequence[Array], mask: Array, scoring: AttentionOptions, pending: None
    ) -> tuple[Array, KVEntry]:
        return self.attend_to(route, layer, heads[0], list(map(self._rounded, heads[1:])), mask, scoring)

    def attend_to(
        self, route: Route, layer: Array, queries: Array, new: Sequence[Array], mask: Array, scoring: AttentionOptions
    ) -> tuple[Array, KVEntry]:
        keys, values = new
        output = causal_attention(queries.astype(keys.dtype), keys, values, self.positions, scoring)
        return output, KVEntry(keys, values, jnp.float32(0))

    def _rounded(self, x: Array) -> Array:
        if self.layout.dtype not in CODE_TYPES:
            return x.astype(self.pool.dtype)
        fixed = jax.lax.stop_gradient(x)  # the gradient passes straight through the rounding
        return x - fixed + QuantizedKV.of(fixed, CODE_TYPES[self.layout.dtype]).dequantize()


class UncachedStates(NamedTuple):
    """`RecurrentState`'s interface. It takes the tokens a chunk at a time, and carries the state between them."""

    layout: StateLayout
    positions: Array

    def gated_delta_net(
        self, route: Route, layer: Array, inputs: Array, rates: Array, weights: DeltaWeights, mask: Array, pending: None
    ) -> tuple[Array, None]:
        layout = self.layout
        batch, length = self.positions.shape
        back = jnp.arange(layout.taps)[::-1]
        taps = jnp.where(self.positions[..., None] >= back, jnp.arange(length)[:, None] - back, length)
        qkv = route.convolve(jnp.pad(inputs, [(0, 0), (0, 1), (0, 0)]), taps, weights.convolution.T, mask)
        forgets = (self.positions == 0)[..., None] & (jnp.arange(2 * layout.heads) >= layout.heads)
        rates = jnp.where(forgets, _TOTAL_DECAY, rates)
        size = min(length, _DELTA_CHUNK)

        def in_chunks(x: Array) -> Array:
            x = jnp.pad(x, [(0, 0), (0, -length % size), (0, 0)])
            return x.reshape(batch, -1, size, x.shape[-1]).swapaxes(0, 1)

        every = jnp.ones((batch, size), bool)
        causal = jnp.tri(size, dtype=bool) & every[..., None]
        earlier = layout.blank_entry(batch, 0).steps

        @jax.checkpoint
        def advance(pool: Array, chunk: tuple[Array, Array]) -> tuple[Array, Array]:
            states = DeltaStates(pool, jnp.arange(batch), jnp.ones(batch, jnp.int32))
            tree = DeltaInputs(*chunk, weights.log_speeds, weights.rate_bias, causal, earlier)
            outputs, steps = route.delta_rule(tree, states, jnp.int32(0))
            return route.advance_states(states, jax.tree.map(lambda x: x[:, None], steps), every), outputs

        start = jnp.zeros((batch, 1, layout.heads, layout.key_size, layout.value_size), jnp.float32)
        _, outputs = jax.lax.scan(advance, start, (in_chunks(qkv), in_chunks(rates)))
        return outputs.swapaxes(0, 1).reshape(batch, -1, *outputs.shape[3:])[:, :length], None
