"""The cache of sparse attention: pages of keys and values, and in each page an index key for each group of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.attention import Stored, element_type
from jaxinfer.backends.route import Route
from jaxinfer.kv_cache.paged import CODE_TYPES, PAGE_SIZE, KVEntry, PagedLayout
from jaxinfer.kv_cache.pool import PoolLayout, RowPlaces


class IndexedPool(NamedTuple):
    kv: Stored  # as in `PagedKV`
    index_keys: Array  # [layers, 1, 1, pages, groups of a page, index_size]


class IndexedEntry(NamedTuple):
    kv: KVEntry
    index_keys: Array  # [batch, nodes, index_size]: of the group that would end at each node


@dataclass(frozen=True)
class IndexedLayout(PoolLayout):
    """The shape of an `IndexedPool`."""

    kv_heads: int
    head_size: int
    dtype: str  # of the keys and values
    index_size: int
    group_size: int  # it divides a page's size

    kind = "pages"
    description = "of sparse attention"
    unit = "page"

    @property
    def kv(self) -> PagedLayout:
        return PagedLayout(self.layers, self.kv_heads, self.head_size, self.dtype)

    @property
    def index_dtype(self) -> str:
        """Beside an 8-bit cache, the index keys are the bits of bfloat16."""
        return "uint16" if self.dtype in CODE_TYPES else self.dtype

    @property
    def page_groups(self) -> int:
        return PAGE_SIZE // self.group_size

    @property
    def bytes_per_token(self) -> int:
        index_bytes = self.layers * self.index_size * jnp.dtype(self.index_dtype).itemsize
        return self.kv.bytes_per_token + -(-index_bytes // self.group_size)

    def usable_pages(self, pages: int, route: Route) -> int:
        return self.kv.usable_pages(pages, route)

    def allocate(self, count: int, route: Route) -> IndexedPool:
        shape = self.layers, 1, 1, count, self.page_groups, self.index_size
        return IndexedPool(self.kv.allocate(count, route), route.zeros(shape, self.index_dtype))

    def blank_entry(self, batch: int, max_nodes: int) -> IndexedEntry:
        index_keys = jnp.zeros((batch, max_nodes, self.index_size), self.index_dtype)
        return IndexedEntry(self.kv.blank_entry(batch, max_nodes), index_keys)

    def to_index_dtype(self, index_keys: Array) -> Array:
        return index_keys.astype(element_type(self.index_dtype)).view(self.index_dtype)

    def read_index_keys(self, route: Route, pool: IndexedPool, layer: Array, pages: Array) -> Array:
        """[batch, pages] -> [batch, groups, index_size]. Past a row's length, the pages may be any numbers."""
        count = pool.index_keys.shape[3]
        by_page = pool.index_keys.reshape(-1, self.page_groups * self.index_size)
        taken = route.take_rows(by_page, (layer * count + pages.clip(0, count - 1)).ravel())
        return taken.reshape(len(pages), -1, self.index_size)

    def commit(
        self, route: Route, pool: IndexedPool, rows: RowPlaces, entries: Sequence[IndexedEntry], path: Array
    ) -> IndexedPool:
        lengths = rows.lengths[:, None] + jnp.cumsum(path, axis=1, dtype=jnp.int32)  # up to each node
        page, group = jnp.divmod(lengths // self.group_size - 1, self.page_groups)
        addresses = jnp.take_along_axis(rows.page_table, page, axis=1, mode="clip") * self.page_groups + group
        addresses = jnp.where(path & (lengths % self.group_size == 0), addresses, -1).ravel()
        new = jnp.stack([entry.index_keys for entry in entries]).reshape(self.layers, 1, -1, 1, self.index_size)
        kv = self.kv.commit(route, pool.kv, rows, [entry.kv for entry in entries], path)
        return IndexedPool(kv, route.write_pages(pool.index_keys, new, addresses))

    def copy_out(self, route: Route, pool: IndexedPool, place: Array) -> Any:
        by_layer = [
            self.read_index_keys(route, pool, jnp.int32(layer), place[None, None]) for layer in range(self.layers)
        ]
        return IndexedPool(self.kv.copy_out(route, pool.kv, place), jnp.stack(by_layer)[:, :, :, None])

    def copy_in(self, route: Route, pool: IndexedPool, place: Array, content: Any) -> IndexedPool:
        addresses = place * self.page_groups + jnp.arange(self.page_groups, dtype=jnp.int32)
        kv = self.kv.copy_in(route, pool.kv, place, content.kv)
        return IndexedPool(kv, route.write_pages(pool.index_keys, content.index_keys, addresses))
