"""The attention layers' state: a pool of pages of keys and values, and a table of each row's pages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.attention import (
    HEAD_ALIGNMENT,
    AttentionOptions,
    PagedInputs,
    Stored,
    TreeInputs,
    codes_or_array,
    element_type,
)
from jaxinfer.backends.reference.sparse import Selection
from jaxinfer.backends.route import Route
from jaxinfer.kv_cache.pool import PoolLayout, RowPlaces, Unit
from jaxinfer.quant.arrays import QuantizedKV

PAGE_SIZE = 16
CODE_TYPES = {"int8": jnp.dtype("int8"), "fp8": jnp.dtype("uint8")}  # older GPUs can read FP8 only as bytes


class KVEntry(NamedTuple):
    """The keys and values that one layer would store for the new tokens."""

    keys: Stored  # [batch, nodes, kv_heads, stored head size]
    values: Stored


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True)
class PagedLayout(PoolLayout):
    """The shape and dtype of a pool of KV pages, for full attention."""

    kv_heads: int
    head_size: int
    dtype: str  # a float type, or "int8" or "fp8" with a float32 scale for each key and each value

    kind = "pages"
    description = "of full attention"
    unit: ClassVar[Unit] = "page"
    sides: ClassVar[int] = 2  # keys and values

    @property
    def stored_head_size(self) -> int:
        return self.head_size + -self.head_size % HEAD_ALIGNMENT

    @property
    def bytes_per_token(self) -> int:
        size = self.stored_head_size
        vector = size + 4 if self.dtype in CODE_TYPES else size * jnp.dtype(self.dtype).itemsize
        return self.layers * self.sides * self.kv_heads * vector

    def usable_pages(self, pages: int, route: Route) -> int:
        page_codes = self.layers * self.sides * self.kv_heads * PAGE_SIZE * self.stored_head_size
        return route.addressable_pages(pages, page_codes) if self.dtype in CODE_TYPES else pages

    def allocate(self, count: int, route: Route) -> Stored:
        """Allocates a pool of `count` pages. One pool serves all the layers, so that committing a path is one write."""
        return self._zeros((self.layers, self.sides, self.kv_heads, count, PAGE_SIZE), route)

    def blank_entry(self, batch: int, max_nodes: int) -> KVEntry:
        side = self._zeros((batch, max_nodes, self.kv_heads), Route())
        return KVEntry(side, side)

    def view(self, pool: Stored, rows: RowPlaces) -> "PagedKV":
        return PagedKV(pool, rows.page_table, rows.lengths)

    def commit(self, route: Route, pool: Stored, rows: RowPlaces, entries: Sequence[KVEntry], path: Array) -> Stored:
        return self.view(pool, rows).commit(route, entries, path)

    def copy_out(self, route: Route, pool: Stored, place: Array) -> Stored:
        """The content of the page or the slot numbered `place`, as [layers, sides, tokens, kv_heads, width]."""
        pages = self._pages_at(place)

        def read(array: Array) -> Array:
            *heads, count, page_size, width = array.shape
            rows = jnp.arange(math.prod(heads))[:, None] * count + pages
            taken = route.take_rows(array.reshape(-1, page_size * width), rows.ravel())
            return taken.reshape(*heads, -1, width).swapaxes(2, 3)

        return jax.tree.map(read, pool)

    def copy_in(self, route: Route, pool: Stored, place: Array, content: Stored) -> Stored:
        addresses = self._pages_at(place)[:, None] * PAGE_SIZE + jnp.arange(PAGE_SIZE, dtype=jnp.int32)
        return jax.tree.map(lambda array, part: route.write_pages(array, part, addresses.ravel()), pool, content)

    def _pages_at(self, place: Array) -> Array:
        return place[..., None]

    def _zeros(self, vectors: tuple[int, ...], route: Route) -> Stored:
        shape = (*vectors, self.stored_head_size)
        if self.dtype in CODE_TYPES:
            return QuantizedKV(route.zeros(shape, CODE_TYPES[self.dtype]), route.zeros((*vectors, 1), jnp.float32))
        return route.zeros(shape, self.dtype)


@dataclass(frozen=True)
class LatentLayout(PagedLayout):
    """A pool for latent attention. It stores one vector for each token, which serves as the key and as the value."""

    description = "of latent attention"
    sides = 1


@dataclass(frozen=True)
class RingLayout(PagedLayout):
    """A pool for attention with a sliding window. Each slot is a ring buffer of pages, as long as the window."""

    ring_pages: int

    kind = "rings"
    description = "with a sliding window"
    unit: ClassVar[Unit] = "slot"

    @property
    def bytes_per_slot(self) -> int:
        return self.bytes_per_token * self.ring_pages * PAGE_SIZE

    def sized_for(self, tokens: int) -> "RingLayout":
        return replace(self, ring_pages=min(self.ring_pages, max(1, pages_for(tokens))))

    def allocate(self, count: int, route: Route) -> Stored:
        return super().allocate(self.usable_pages(count * self.ring_pages, route), route)

    def view(self, pool: Stored, rows: RowPlaces) -> "PagedKV":
        return PagedKV(pool, self._pages_at(rows.slots), rows.lengths)

    def _pages_at(self, place: Array) -> Array:
        """[...] slots -> [..., ring_pages]."""
        return place[..., None] * self.ring_pages + jnp.arange(self.ring_pages, dtype=jnp.int32)


class PagedKV(NamedTuple):
    """A pool of KV pages, with a batch's page table and lengths."""

    pool: Stored  # [layers, sides, kv_heads, pages, page_size, stored head size]
    table: Array  # int32 [batch, pages of a row]; positions wrap around it
    lengths: Array  # int32 [batch]

    def attend(
        self, route: Route, layer: Array, queries: Array, new: KVEntry, mask: Array, options: AttentionOptions
    ) -> Array:
        """Attends to the cached keys and to the `new` keys. The queries are [batch, nodes, heads, head_size]."""
        past = PagedInputs(self.pool, layer, self.table, self.lengths)
        output = route.attention(TreeInputs(self._pad_heads(queries), *new, mask), past, options)
        return output[..., : queries.shape[-1]]

    def attend_to_selection(
        self, route: Route, layer: Array, queries: Array, new: KVEntry, mask: Array, selection: Selection, scale: float
    ) -> Array:
        """As `attend`, but each node sees only the keys of its `selection`."""
        past = PagedInputs(self.pool, layer, self.table, self.lengths)
        output = route.sparse_attention(TreeInputs(self._pad_heads(queries), *new, mask), past, selection, scale)
        return output[..., : queries.shape[-1]]

    def entry(self, keys: Array, values: Array) -> KVEntry:
        """Pads new keys and values, and rounds them to the pool's type.

        Rounding before attention gives a key the same value in the draft tree as it later has in its page.
        """
        dtype = codes_or_array(self.pool).dtype

        def to_pool_type(x: Array) -> Stored:
            if isinstance(self.pool, QuantizedKV):
                return QuantizedKV.of(x, dtype)
            return x if x.dtype == dtype else x.astype(element_type(dtype))

        return KVEntry(to_pool_type(self._pad_heads(keys)), to_pool_type(self._pad_heads(values)))

    def _pad_heads(self, heads: Array) -> Array:
        return jnp.pad(heads, [(0, 0)] * 3 + [(0, codes_or_array(self.pool).shape[-1] - heads.shape[-1])])

    def commit(self, route: Route, entries: Sequence[KVEntry], path: Array) -> Stored:
        """Appends the nodes marked in `path`, bool [batch, nodes], to their rows. Returns the pool."""
        capacity = self.table.shape[1] * PAGE_SIZE
        taken = jnp.cumsum(path, axis=1, dtype=jnp.int32)
        positions = (self.lengths[:, None] + taken - 1) % capacity
        pages = jnp.take_along_axis(self.table, positions // PAGE_SIZE, axis=1, mode="clip")
        kept = path & (taken > taken[:, -1:] - capacity)  # a chunk longer than the ring keeps only its last tokens
        addresses = jnp.where(kept, pages * PAGE_SIZE + positions % PAGE_SIZE, -1).ravel()
        layers, sides = codes_or_array(self.pool).shape[:2]

        def write(pool: Array, *parts: Array) -> Array:
            stacked = jnp.stack([part.view(pool.dtype) for part in parts])
            by_token = stacked.reshape(layers, sides, len(addresses), *stacked.shape[-2:])
            return route.write_pages(pool, by_token, addresses)

        return jax.tree.map(write, self.pool, *(side for entry in entries for side in entry[:sides]))
