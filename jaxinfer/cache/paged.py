"""The attention layers' state.

A forward pass only reads it, and hands back each layer's entries for the new tokens. `commit` then
keeps those on the accepted path, so a rejected draft never touches a page.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxinfer.ops.attention import HEAD_ALIGNMENT, PagedInputs, Stored, TreeInputs, element_type, elements_of
from jaxinfer.ops.quantized import Scaled
from jaxinfer.ops.route import Route

PAGE_SIZE = 16
CODE_TYPES = {"int8": jnp.dtype("int8"), "fp8": jnp.dtype("uint8")}  # older GPUs can read FP8 only as bytes


class Entry(NamedTuple):
    """What one layer would store for the new tokens."""

    keys: Stored  # [batch, nodes, kv_heads, stored head size]
    values: Stored
    receipt: Array  # a scalar that exists only once the layer has read the pool


class Held(NamedTuple):
    """Uncommitted entries of earlier passes, which let a tree grow a few nodes at a time."""

    entries: list[Entry]  # each layer's
    size: Array  # where the next pass puts its own

    @property
    def room(self) -> int:
        return elements_of(self.entries[0].keys).shape[1]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True)
class PoolLayout:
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
        """At least that many, and a number that the route can read."""
        page_codes = self.layers * 2 * self.kv_heads * PAGE_SIZE * self.stored_head_size
        return route.addressable_pages(pages, page_codes) if self.dtype in CODE_TYPES else pages

    def allocate(self, pages: int) -> Stored:
        """One pool serves all the layers, so that committing a path is one write."""
        return self._zeros((self.layers, 2, self.kv_heads, pages, PAGE_SIZE), self.dtype)

    def hold(self, batch: int, room: int) -> Held:
        dtype = self.dtype if self.dtype in CODE_TYPES else element_type(self.dtype)
        side = self._zeros((batch, room, self.kv_heads), dtype)
        return Held([Entry(side, side, jnp.float32(0))] * self.layers, jnp.int32(0))

    def _zeros(self, vectors: tuple[int, ...], dtype: DTypeLike) -> Stored:
        shape = (*vectors, self.stored_head_size)
        if self.dtype in CODE_TYPES:
            return Scaled(jnp.zeros(shape, CODE_TYPES[self.dtype]), jnp.zeros((*vectors, 1), jnp.float32))
        return jnp.zeros(shape, dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedCache:
    pool: Stored  # [layers, 2, kv_heads, pages, page_size, stored head size]
    page_table: Array  # int32 [batch, pages of a row]
    lengths: Array  # int32 [batch]

    @classmethod
    def empty(cls, layout: PoolLayout, batch: int, capacity: int) -> "PagedCache":
        """A pool of its own, with room for `capacity` tokens in each row."""
        pages = batch * max(1, pages_for(capacity))
        page_table = jnp.arange(pages, dtype=jnp.int32).reshape(batch, -1)
        return cls(layout.allocate(pages), page_table, jnp.zeros(batch, jnp.int32))

    def attend(
        self,
        route: Route,
        layer: Array,
        queries: Array,
        keys: Array,
        values: Array,
        mask: Array,
        held: tuple[Entry, Array] | None = None,
    ) -> tuple[Array, Entry]:
        """Attention for new tokens, [batch, nodes, heads, head_size], and the entry that would store them.

        With `held`, an earlier entry and a place in it, they join that entry, and the mask spans all of it.
        """
        head_size, elements = queries.shape[-1], elements_of(self.pool)
        padding = [(0, 0)] * 3 + [(0, elements.shape[-1] - head_size)]

        def rounded(x: Array) -> Stored:
            """Now, so that a key has the same value in the tree as later in its page."""
            x = jnp.pad(x, padding)
            return (
                Scaled.of(x, elements.dtype)
                if isinstance(self.pool, Scaled)
                else x.astype(element_type(elements.dtype))
            )

        new = rounded(keys), rounded(values)
        if held:
            earlier, place = held
            put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=place, axis=1)
            new = jax.tree.map(put, (earlier.keys, earlier.values), new)
        tree = TreeInputs(jnp.pad(queries, padding), *new, mask)
        output = route.attention(tree, PagedInputs(self.pool, layer, self.page_table, self.lengths), head_size**-0.5)
        return output[..., :head_size], Entry(*new, receipt=output[0, 0, 0, 0])

    def commit(self, route: Route, entries: Sequence[Entry], path: Array) -> "PagedCache":
        """Appends the nodes marked in `path`, bool [batch, nodes], to their rows."""
        positions = self.lengths[:, None] + jnp.cumsum(path, axis=1, dtype=jnp.int32) - 1
        pages = jnp.take_along_axis(self.page_table, positions // PAGE_SIZE, axis=1, mode="clip")
        slots = jnp.where(path, pages * PAGE_SIZE + positions % PAGE_SIZE, -1).ravel()
        # This changes no slot. It shows XLA that the write follows the last read, or XLA would copy
        # the pool to be safe; an optimization barrier is dropped before that decision.
        slots = jnp.maximum(slots, jnp.minimum(entries[-1].receipt.view(jnp.int32), -1))

        def write(pool: Array, *sides: Array) -> Array:
            stacked = jnp.stack(sides).reshape(len(entries), 2, len(slots), *sides[0].shape[-2:])
            return route.write_pages(pool, stacked, slots)

        pool = jax.tree.map(write, self.pool, *(side for entry in entries for side in (entry.keys, entry.values)))
        return replace(self, pool=pool, lengths=self.lengths + path.sum(axis=1, dtype=jnp.int32))
