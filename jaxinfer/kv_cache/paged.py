"""The attention layers' state: a pool of pages of keys and values, and a table of each row's pages."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.attention import (
    HEAD_ALIGNMENT,
    AttentionOptions,
    PagedInputs,
    Stored,
    TreeInputs,
    element_type,
    elements_of,
)
from jaxinfer.backends.route import Route
from jaxinfer.quant.arrays import QuantizedKV

PAGE_SIZE = 16
CODE_TYPES = {"int8": jnp.dtype("int8"), "fp8": jnp.dtype("uint8")}  # older GPUs can read FP8 only as bytes


class KVEntry(NamedTuple):
    """The keys and values that one layer would store for the new tokens."""

    keys: Stored  # [batch, nodes, kv_heads, stored head size]
    values: Stored
    read_token: Array  # a scalar that exists only once the layer has read the pool


def put(earlier: Any, new: Any, place: Array) -> Any:
    """Writes a pass's nodes among those of earlier passes. Both are pytrees of [batch, nodes, ...]."""
    return jax.tree.map(functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=place, axis=1), earlier, new)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True)
class PoolLayout:
    """The shape and dtype of a pool of KV pages."""

    layers: int
    kv_heads: int
    head_size: int
    dtype: str  # a float type, or "int8" or "fp8" with a float32 scale for each key and each value

    @property
    def stored_head_size(self) -> int:
        return self.head_size + -self.head_size % HEAD_ALIGNMENT

    @property
    def bytes_per_token(self) -> int:
        size = self.stored_head_size
        vector = size + 4 if self.dtype in CODE_TYPES else size * jnp.dtype(self.dtype).itemsize
        return self.layers * 2 * self.kv_heads * vector

    def usable_pages(self, pages: int, route: Route) -> int:
        """Rounds a number of pages up to one that the route can address."""
        page_codes = self.layers * 2 * self.kv_heads * PAGE_SIZE * self.stored_head_size
        return route.addressable_pages(pages, page_codes) if self.dtype in CODE_TYPES else pages

    def allocate(self, pages: int, route: Route) -> Stored:
        """One pool serves all the layers, so that committing a path is one write."""
        return self._zeros((self.layers, 2, self.kv_heads, pages, PAGE_SIZE), route)

    def blank_entry(self, batch: int, room: int) -> KVEntry:
        side = self._zeros((batch, room, self.kv_heads), Route())
        return KVEntry(side, side, jnp.float32(0))

    def _zeros(self, vectors: tuple[int, ...], route: Route) -> Stored:
        shape = (*vectors, self.stored_head_size)
        if self.dtype in CODE_TYPES:
            return QuantizedKV(route.zeros(shape, CODE_TYPES[self.dtype]), route.zeros((*vectors, 1), jnp.float32))
        return route.zeros(shape, self.dtype)


class PagedKV(NamedTuple):
    """A pool of KV pages, with a batch's page table and lengths."""

    pool: Stored  # [layers, 2, kv_heads, pages, page_size, stored head size]
    table: Array  # int32 [batch, pages of a row]; positions wrap around it
    lengths: Array  # int32 [batch]

    def attend(
        self,
        route: Route,
        layer: Array,
        heads: Sequence[Array],
        mask: Array,
        scoring: AttentionOptions,
        pending: tuple[KVEntry, Array] | None = None,
    ) -> tuple[Array, KVEntry]:
        """Attention for new queries, keys and values, [batch, nodes, heads, head_size], and the entry for them.

        With `pending`, an earlier entry and a place in it, they join that entry, and the mask spans all of it.
        """
        new = self.entry(*heads[1:])[:2]
        if pending:
            new = put(pending[0][:2], jax.tree.map(lambda x, like: x.view(like.dtype), new, pending[0][:2]), pending[1])
        return self.attend_to(route, layer, heads[0], new, mask, scoring)

    def attend_to(
        self, route: Route, layer: Array, queries: Array, new: Sequence[Stored], mask: Array, scoring: AttentionOptions
    ) -> tuple[Array, KVEntry]:
        """`attend`, where the new keys and values are already as an entry has them."""
        keys, values = new
        past = PagedInputs(self.pool, layer, self.table, self.lengths)
        output = route.attention(TreeInputs(self._padded(queries), keys, values, mask), past, scoring)
        return output[..., : queries.shape[-1]], KVEntry(keys, values, read_token=output[0, 0, 0, 0])

    def entry(self, keys: Array, values: Array) -> KVEntry:
        """Rounded now, so that a key has the same value in the tree as later in its page."""
        dtype = elements_of(self.pool).dtype

        def rounded(x: Array) -> Stored:
            if isinstance(self.pool, QuantizedKV):
                return QuantizedKV.of(x, dtype)
            return x if x.dtype == dtype else x.astype(element_type(dtype))

        return KVEntry(rounded(self._padded(keys)), rounded(self._padded(values)), read_token=jnp.float32(0))

    def _padded(self, heads: Array) -> Array:
        return jnp.pad(heads, [(0, 0)] * 3 + [(0, elements_of(self.pool).shape[-1] - heads.shape[-1])])

    def commit(self, route: Route, entries: Sequence[KVEntry], path: Array) -> Stored:
        """Appends the nodes marked in `path`, bool [batch, nodes], to their rows. Returns the pool."""
        capacity = self.table.shape[1] * PAGE_SIZE
        taken = jnp.cumsum(path, axis=1, dtype=jnp.int32)
        positions = (self.lengths[:, None] + taken - 1) % capacity
        pages = jnp.take_along_axis(self.table, positions // PAGE_SIZE, axis=1, mode="clip")
        kept = path & (taken > taken[:, -1:] - capacity)  # a chunk may lap a ring
        slots = jnp.where(kept, pages * PAGE_SIZE + positions % PAGE_SIZE, -1).ravel()
        slots = after_reading(slots, entries[-1].read_token)

        def write(pool: Array, *sides: Array) -> Array:
            stacked = jnp.stack([side.view(pool.dtype) for side in sides])
            return route.write_pages(pool, stacked.reshape(len(entries), 2, len(slots), *sides[0].shape[-2:]), slots)

        return jax.tree.map(write, self.pool, *(side for entry in entries for side in (entry.keys, entry.values)))


def after_reading(slots: Array, read_token: Array) -> Array:
    """Changes no slot from -1 up. It shows XLA that a write follows the last read, or XLA would copy the pool.

    An optimization barrier is dropped before that decision.
    """
    return jnp.maximum(slots, jnp.minimum(read_token.view(jnp.int32), -1))
