"""The cache of all of a model's layers.

A forward pass only reads the cache, and hands back each layer's entry for the new tokens. `commit` then keeps the
tokens on the accepted path, so a rejected draft leaves no trace.

Full attention keeps pages, more as a sequence grows. The other layers need a fixed amount, and keep it in the
sequence's slot: a ring of pages as long as a sliding window, or a recurrent state.

Beside its mixer's cache, a layer may keep *histories*: the last few inputs of a convolution, each under a name.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.route import Route
from jaxinfer.kv_cache.paged import pages_for
from jaxinfer.kv_cache.pool import Past, Pending, PoolLayout, RowPlaces, Unit

Pools = tuple[Any, ...]  # the arrays for each of `CacheLayout.pools`


class LayerPlace(NamedTuple):
    """Where a layer is cached."""

    pool: int  # an index into `CacheLayout.pools`
    layer: int  # among that pool's layers


class Entry(NamedTuple):
    """What a layer would store for the new tokens."""

    content: Any
    read_token: Array  # a scalar that exists only once the layer has read its pool; see `_after_reading`
    histories: Mapping[str, "Entry"] = {}  # by name; see `CacheLayout.entries_of`

    def with_histories(self, histories: Mapping[str, "Entry"]) -> "Entry":
        return self._replace(histories={**self.histories, **histories})


Entries = dict[LayerPlace, Entry]


class PendingEntries(NamedTuple):
    """Uncommitted cache entries of earlier draft passes, which let a tree grow a few nodes at a time."""

    entries: Entries
    size: Array  # where the next pass puts its nodes

    @property
    def max_nodes(self) -> int:
        """The capacity of the entries, in nodes per row."""
        return jax.tree.leaves(self.entries)[0].shape[1]

    def of_layer(self, place: LayerPlace) -> Pending:
        return Pending(self.entries[place].content, self.size)


@dataclass(frozen=True)
class CacheLayout:
    """The shape of each pool, and the place of each layer."""

    pools: tuple[PoolLayout, ...]
    places: tuple[LayerPlace, ...]
    histories: tuple[tuple[int, str, LayerPlace], ...] = ()  # the layer, the name and the place of each

    @classmethod
    def of(
        cls,
        storing: Sequence[PoolLayout],
        sharing: Sequence[PoolLayout] = (),
        histories: Sequence[Mapping[str, PoolLayout]] = (),
    ) -> "CacheLayout":
        """Takes each layer's layout and the layouts of its histories, and gives equal layouts one pool.

        The `sharing` layers follow all the others. Each reads the cache of the last layer that has its layout.
        """
        named = [(layer, name, layout) for layer, by_name in enumerate(histories) for name, layout in by_name.items()]
        distinct = dict.fromkeys([*storing, *(layout for _, _, layout in named)])
        layouts = sorted(distinct, key=lambda layout: layout.kind)
        counts = Counter[PoolLayout]()

        def last_place(layout: PoolLayout) -> LayerPlace:
            return LayerPlace(layouts.index(layout), counts[layout] - 1)

        def new_place(layout: PoolLayout) -> LayerPlace:
            counts[layout] += 1
            return last_place(layout)

        places = (*map(new_place, storing), *map(last_place, sharing))
        history_places = tuple((layer, name, new_place(layout)) for layer, name, layout in named)
        return cls(tuple(replace(layout, layers=counts[layout]) for layout in layouts), places, history_places)

    def history_places(self, layer: int) -> dict[str, LayerPlace]:
        return {name: place for owner, name, place in self.histories if owner == layer}

    def entries_of(self, layer: int, entry: Entry) -> Entries:
        """Takes a layer's entry apart, into one entry for each place that the layer is cached in."""
        histories = {place: entry.histories[name] for name, place in self.history_places(layer).items()}
        return {self.places[layer]: entry._replace(histories={})} | histories

    @property
    def bytes_per_token(self) -> int:
        """The bytes that one token takes in all the paged pools. Pools of slots do not count."""
        return sum(pool.bytes_per_token for pool in self.pools if pool.unit == "page")

    @property
    def bytes_per_slot(self) -> int:
        return sum(pool.bytes_per_slot for pool in self.pools)

    def usable_pages(self, pages: int, route: Route) -> int:
        return max((pool.usable_pages(pages, route) for pool in self.pools if pool.unit == "page"), default=pages)

    def sized_for(self, tokens: int) -> "CacheLayout":
        return replace(self, pools=tuple(pool.sized_for(tokens) for pool in self.pools))

    def allocate(self, route: Route, pages: int, slots: int) -> Pools:
        pages = self.usable_pages(pages, route)
        return tuple(pool.allocate(pages if pool.unit == "page" else slots, route) for pool in self.pools)

    def new_pending(self, batch: int, max_nodes: int) -> PendingEntries:
        places = *self.places, *(place for _, _, place in self.histories)
        entries = {
            place: Entry(self.pools[place.pool].blank_entry(batch, max_nodes), jnp.float32(0)) for place in places
        }
        return PendingEntries(entries, jnp.int32(0))

    def copy_out(self, route: Route, unit: Unit, pools: Pools, place: Array) -> Pools:
        """The content of one page or one slot in each pool. It is None for the pools of the other unit."""
        return tuple(
            layout.copy_out(route, pool, place) if layout.unit == unit else None
            for layout, pool in zip(self.pools, pools, strict=True)
        )

    def copy_in(self, route: Route, unit: Unit, pools: Pools, place: Array, contents: Pools) -> Pools:
        return tuple(
            layout.copy_in(route, pool, place, content) if layout.unit == unit else pool
            for layout, pool, content in zip(self.pools, pools, contents, strict=True)
        )


class LayerRead(NamedTuple):
    """One layer's use of the cache. Each function returns the layer's outputs and its entry."""

    pool: int
    layer: Array  # int32 []. It is traced, so that equal layers share their code
    after_past: Callable[[Past[Any], Any, Array], tuple[Array, Any]]  # (past, inputs, mask)
    over_sequences: Callable[[Any, Any, Array, Any], tuple[Array, Any]]  # (layout, inputs, positions, shared entry)
    pending: Pending | None = None
    shared: Any = None


class PassCache(Protocol):
    """What a forward pass needs of a cache: `Cache`, `PackedCache` or `NoCache`."""

    @property
    def layout(self) -> CacheLayout: ...

    def read(self, read: LayerRead, inputs: Any, mask: Array | None) -> tuple[Array, Entry]:
        """Mixes the new tokens with the earlier tokens. `inputs` and the outputs are [batch, nodes, ...]."""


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
        """A cache with new pools, which can hold `capacity` tokens in each row."""
        layout = layout.sized_for(capacity)
        pages = batch * max(1, pages_for(capacity))
        page_table = jnp.arange(pages, dtype=jnp.int32).reshape(batch, -1)
        slots = jnp.arange(batch, dtype=jnp.int32)
        return cls(layout, layout.allocate(route, pages, batch), page_table, slots, jnp.zeros(batch, jnp.int32))

    def past(self, pool: int, layer: Array) -> Past[Any]:
        rows = RowPlaces(self.page_table, self.slots, self.lengths)
        return Past(self.layout.pools[pool], self.pools[pool], layer, rows)

    def read(self, read: LayerRead, inputs: Any, mask: Array | None) -> tuple[Array, Entry]:
        assert mask is not None, "rows with a cache need a mask"
        past = self.past(read.pool, read.layer)._replace(pending=read.pending, shared=read.shared)
        outputs, content = read.after_past(past, inputs, mask)
        return outputs, Entry(content, read_token=outputs[(0,) * outputs.ndim].astype(jnp.float32))

    def commit(self, route: Route, entries: Mapping[LayerPlace, Entry], path: Array) -> "Cache":
        """Appends the nodes marked in `path`, bool [batch, nodes], to their rows."""
        pools = []
        for index, (layout, pool) in enumerate(zip(self.layout.pools, self.pools, strict=True)):
            layer_entries = [entries[LayerPlace(index, layer)] for layer in range(layout.layers)]
            slots = _after_reading(self.slots, layer_entries[-1].read_token)
            lengths = _after_reading(self.lengths, layer_entries[-1].read_token)
            rows = RowPlaces(self.page_table, slots, lengths)
            pools.append(layout.commit(route, pool, rows, [entry.content for entry in layer_entries], path))
        return replace(self, pools=tuple(pools), lengths=self.lengths + path.sum(axis=1, dtype=jnp.int32))


def _after_reading(counts: Array, read_token: Array) -> Array:
    """Returns `counts` unchanged (all must be >= -1), but with a data dependency on `read_token`.

    The dependency shows XLA that a write to the pool follows the last read. Without it, XLA would copy the pool. An
    optimization barrier would not do, as XLA drops barriers before it decides on copies.
    """
    return jnp.maximum(counts, jnp.minimum(read_token.view(jnp.int32), -1))
