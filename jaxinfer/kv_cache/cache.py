"""The cache of all of a model's layers.

A forward pass only reads it, and hands back each layer's entry for the new tokens. `commit` then keeps those on the
accepted path, so a rejected draft leaves no trace.

Full attention keeps pages, more as a sequence grows. The other layers need a fixed amount, and keep it in the
sequence's slot: a ring of pages as long as a sliding window, or a recurrent state.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.route import Route
from jaxinfer.kv_cache.paged import PAGE_SIZE, PagedKV, PoolLayout, pages_for
from jaxinfer.kv_cache.recurrent import RecurrentState, StateLayout

Kind = Literal["pages", "rings", "states"]

Unit = Literal["page", "slot"]


class Pools(NamedTuple):
    """The arrays behind each kind of layer's cache. Each is None if the model has no such layer."""

    pages: Any = None
    rings: Any = None
    states: Any = None


class PendingEntries(NamedTuple):
    """Uncommitted cache entries of earlier draft passes, which let a tree grow a few nodes at a time."""

    entries: list[Any]  # each layer's
    size: Array  # where the next pass puts its own

    @property
    def room(self) -> int:
        return jax.tree.leaves(self.entries)[0].shape[1]


@dataclass(frozen=True)
class CacheLayout:
    """Which kind of cache each layer has, and the shape of each pool."""

    kinds: tuple[Kind, ...]  # of each layer, up to any that share the keys and values of others
    pages: PoolLayout | None = None
    rings: PoolLayout | None = None
    states: StateLayout | None = None
    ring_pages: int = 0

    @property
    def bytes_per_token(self) -> int:
        return self.pages.bytes_per_token if self.pages else 0

    @property
    def bytes_per_slot(self) -> int:
        ring = self.rings.bytes_per_token * self.ring_pages * PAGE_SIZE if self.rings else 0
        return ring + (self.states.bytes_per_slot if self.states else 0)

    def index_of(self, layer: int) -> Array:
        """Among the layers of its kind."""
        return jnp.int32(self.kinds[:layer].count(self.kinds[layer]))

    def within(self, tokens: int) -> "CacheLayout":
        """Shrinks the rings for sequences that never grow past that many tokens."""
        return replace(self, ring_pages=min(self.ring_pages, max(1, pages_for(tokens))))

    def allocate(self, route: Route, pages: int, slots: int) -> Pools:
        return Pools(
            self.pages and self.pages.allocate(self.pages.usable_pages(pages, route), route),
            self.rings and self.rings.allocate(self.rings.usable_pages(slots * self.ring_pages, route), route),
            self.states and self.states.allocate(slots, route),
        )

    def ring_of(self, slots: Array) -> Array:
        """[...] -> [..., ring_pages]."""
        return slots[..., None] * self.ring_pages + jnp.arange(self.ring_pages, dtype=jnp.int32)

    def new_pending(self, batch: int, room: int) -> PendingEntries:
        return PendingEntries([getattr(self, kind).blank_entry(batch, room) for kind in self.kinds], jnp.int32(0))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cache:
    """A batch's view of the cache: the pools, and each row's pages, slot and length."""

    layout: CacheLayout = field(metadata={"static": True})
    pools: Pools
    page_table: Array  # int32 [batch, pages of a row]
    slots: Array  # int32 [batch]
    lengths: Array  # int32 [batch]

    @classmethod
    def empty(cls, layout: CacheLayout, route: Route, batch: int, capacity: int) -> "Cache":
        """Pools of its own, with room for `capacity` tokens in each row."""
        layout = layout.within(capacity)
        pages = batch * max(1, pages_for(capacity))
        page_table = jnp.arange(pages, dtype=jnp.int32).reshape(batch, -1)
        slots = jnp.arange(batch, dtype=jnp.int32)
        return cls(layout, layout.allocate(route, pages, batch), page_table, slots, jnp.zeros(batch, jnp.int32))

    @property
    def pages(self) -> PagedKV:
        return PagedKV(self.pools.pages, self.page_table, self.lengths)

    @property
    def rings(self) -> PagedKV:
        return PagedKV(self.pools.rings, self.layout.ring_of(self.slots), self.lengths)

    @property
    def states(self) -> RecurrentState:
        assert self.layout.states
        return RecurrentState(self.layout.states, self.pools.states, self.slots, self.lengths)

    def commit(self, route: Route, entries: Sequence[Any], path: Array) -> "Cache":
        """Appends the nodes marked in `path`, bool [batch, nodes], to their rows."""
        pools = {}
        for kind in dict.fromkeys(self.layout.kinds):
            own = [entry for entry, its_kind in zip(entries, self.layout.kinds, strict=True) if its_kind == kind]
            pools[kind] = getattr(self, kind).commit(route, own, path)
        return replace(self, pools=Pools(**pools), lengths=self.lengths + path.sum(axis=1, dtype=jnp.int32))


def copy_from_pools(route: Route, layout: CacheLayout, unit: Unit, pools: Pools, place: Array) -> Pools:
    """Copies out one page or one slot. Keys and values are [layers, 2, tokens, kv_heads, width]."""
    if unit == "page":
        return Pools(pages=jax.tree.map(functools.partial(_read_pages, route, place[None]), pools.pages))
    rings = jax.tree.map(functools.partial(_read_pages, route, layout.ring_of(place)), pools.rings)
    return Pools(rings=rings, states=jax.tree.map(lambda pool: pool[place], pools.states))


def copy_into_pools(route: Route, layout: CacheLayout, unit: Unit, pools: Pools, place: Array, content: Pools) -> Pools:
    pages = place[None] if unit == "page" else layout.ring_of(place)
    slots = (pages[:, None] * PAGE_SIZE + jnp.arange(PAGE_SIZE, dtype=jnp.int32)).ravel()
    write = functools.partial(route.write_pages, slots=slots)
    if unit == "page":
        return pools._replace(pages=jax.tree.map(write, pools.pages, content.pages))
    states = jax.tree.map(lambda pool, state: pool.at[place].set(state), pools.states, content.states)
    return pools._replace(rings=jax.tree.map(write, pools.rings, content.rings), states=states)


def _read_pages(route: Route, pages: Array, pool: Array) -> Array:
    *heads, count, page_size, width = pool.shape
    rows = jnp.arange(math.prod(heads))[:, None] * count + pages
    return route.take_rows(pool.reshape(-1, page_size * width), rows.ravel()).reshape(*heads, -1, width).swapaxes(2, 3)
