"""The attention layers' state.

A forward pass only reads it, and hands back each layer's entries for the new tokens. `commit` then
keeps those on the accepted path, so a rejected draft never touches a page.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxinfer.ops.attention import HEAD_ALIGNMENT, PagedInputs, TreeInputs, element_type
from jaxinfer.ops.route import Route

PAGE_SIZE = 16


class Entry(NamedTuple):
    """What one layer would store for the new tokens."""

    keys: Array  # [batch, nodes, kv_heads, stored head size]
    values: Array
    receipt: Array  # a scalar that exists only once the layer has read the pool


class Held(NamedTuple):
    """Uncommitted entries of earlier passes, which let a tree grow a few nodes at a time."""

    entries: list[Entry]  # each layer's
    size: Array  # where the next pass puts its own

    @property
    def room(self) -> int:
        return self.entries[0].keys.shape[1]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True)
class PoolLayout:
    layers: int
    kv_heads: int
    head_size: int
    dtype: DTypeLike

    @property
    def stored_head_size(self) -> int:
        return self.head_size + -self.head_size % HEAD_ALIGNMENT

    @property
    def bytes_per_token(self) -> int:
        return self.layers * 2 * self.kv_heads * self.stored_head_size * jnp.dtype(self.dtype).itemsize

    def allocate(self, pages: int) -> Array:
        """One array serves all the layers, so that committing a path is one write."""
        return jnp.zeros((self.layers, 2, self.kv_heads, pages, PAGE_SIZE, self.stored_head_size), self.dtype)

    def hold(self, batch: int, room: int) -> Held:
        side = jnp.zeros((batch, room, self.kv_heads, self.stored_head_size), element_type(self.dtype))
        return Held([Entry(side, side, jnp.float32(0))] * self.layers, jnp.int32(0))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedCache:
    pool: Array  # [layers, 2, kv_heads, pages, page_size, stored head size]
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
        head_size = queries.shape[-1]
        padding = [(0, 0)] * 3 + [(0, self.pool.shape[-1] - head_size)]
        # Rounded now, so that a key has the same value in the tree as later in its page.
        keys, values = (jnp.pad(x.astype(element_type(self.pool.dtype)), padding) for x in (keys, values))
        if held:
            earlier, place = held
            keys = jax.lax.dynamic_update_slice_in_dim(earlier.keys, keys, place, axis=1)
            values = jax.lax.dynamic_update_slice_in_dim(earlier.values, values, place, axis=1)
        tree = TreeInputs(jnp.pad(queries, padding), keys, values, mask)
        output = route.attention(tree, PagedInputs(self.pool, layer, self.page_table, self.lengths), head_size**-0.5)
        return output[..., :head_size], Entry(keys, values, receipt=output[0, 0, 0, 0])

    def commit(self, route: Route, entries: Sequence[Entry], path: Array) -> "PagedCache":
        """Appends the nodes marked in `path`, bool [batch, nodes], to their rows."""
        positions = self.lengths[:, None] + jnp.cumsum(path, axis=1, dtype=jnp.int32) - 1
        pages = jnp.take_along_axis(self.page_table, positions // PAGE_SIZE, axis=1, mode="clip")
        slots = jnp.where(path, pages * PAGE_SIZE + positions % PAGE_SIZE, -1).ravel()
        # This changes no slot. It shows XLA that the write follows the last read, or XLA would copy
        # the pool to be safe; an optimization barrier is dropped before that decision.
        slots = jnp.maximum(slots, jnp.minimum(entries[-1].receipt.view(jnp.int32), -1))
        stacked = jnp.stack([side for entry in entries for side in (entry.keys, entry.values)])
        pool = route.write_pages(self.pool, stacked.reshape(len(entries), 2, len(slots), *stacked.shape[-2:]), slots)
        return replace(self, pool=pool, lengths=self.lengths + path.sum(axis=1, dtype=jnp.int32))
