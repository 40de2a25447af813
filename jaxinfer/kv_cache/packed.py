"""The cache for a pass over a flat list of tokens, which come from many sequences and have no padding between them.

The matmuls take the list as it is. Attention and recurrent layers need each sequence in a row of its own, so here their
inputs are laid out in rows, and their outputs flattened again. The rows come in groups of different widths, so that a
sequence with one new token needs no row as wide as a prompt's chunk.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.attention import AttentionOptions, Stored
from jaxinfer.backends.route import Route
from jaxinfer.kv_cache.cache import Cache, CacheLayout, Kind
from jaxinfer.kv_cache.paged import KVEntry, PagedKV
from jaxinfer.kv_cache.recurrent import DeltaWeights, StateEntry, StateLayout


class RowGroup(NamedTuple):
    """Some rows of one width, and where their new tokens are in the flat list."""

    cache: Cache
    live: Array  # bool [rows, width]: each row's first few
    places: Array  # [rows, width]

    @property
    def mask(self) -> Array:
        return jnp.tri(self.live.shape[1], dtype=bool) & self.live[..., None]

    def rows_of(self, flat: Any) -> Any:
        """A pytree of [1, tokens, ...] -> the same of [rows, width, ...]."""
        return jax.tree.map(lambda array: jnp.take(array[0], self.places, axis=0, mode="clip"), flat)


@dataclass(frozen=True)
class PackedCache:
    """Stands in for a `Cache` in one forward pass, whose batch is a single row of all the new tokens."""

    groups: tuple[RowGroup, ...]  # their caches have the same pools
    cells: Array  # [tokens]: where each is among the cells of all the groups
    live: Array  # bool [tokens]

    @classmethod
    def of(cls, caches: Sequence[Cache], live: Sequence[Array], tokens: int) -> "PackedCache":
        """`live` marks each group's new tokens, of which there must be no more than `tokens` in all."""
        marks = jnp.concatenate([one.ravel() for one in live])
        ends = itertools.accumulate(one.size for one in live[:-1])
        places = jnp.split(jnp.cumsum(marks, dtype=jnp.int32) - 1, list(ends))
        groups = (
            RowGroup(cache, own, at.reshape(own.shape)) for cache, own, at in zip(caches, live, places, strict=True)
        )
        return cls(tuple(groups), jnp.flatnonzero(marks, size=tokens), jnp.arange(tokens) < marks.sum())

    def flat(self, by_group: Sequence[Array]) -> Array:
        """Each group's [rows, width, ...] -> [1, tokens, ...]."""
        first, *others = (rows.reshape(-1, *rows.shape[2:]) for rows in by_group)
        tokens = jnp.take(first, self.cells, axis=0, mode="clip")
        start = len(first)
        for cells in others:  # joining the groups first would copy all their padding
            is_own = (self.cells >= start).reshape(-1, *[1] * (cells.ndim - 1))
            tokens = jnp.where(is_own, jnp.take(cells, self.cells - start, axis=0, mode="clip"), tokens)
            start += len(cells)
        return tokens[None]

    @property
    def positions(self) -> Array:
        return self.flat([one.cache.lengths[:, None] + jnp.arange(one.live.shape[1]) for one in self.groups])

    @property
    def layout(self) -> CacheLayout:
        return self.groups[0].cache.layout

    @property
    def pages(self) -> "PackedKV":
        return PackedKV(self, "pages")

    @property
    def rings(self) -> "PackedKV":
        return PackedKV(self, "rings")

    @property
    def states(self) -> "PackedStates":
        return PackedStates(self)

    def commit(self, route: Route, entries: Sequence[Any]) -> list[Cache]:
        """Appends all the new tokens to their rows. Returns each group's cache."""
        pools = self.groups[0].cache.pools
        caches = []
        for at, group in enumerate(self.groups):
            own = [
                KVEntry._make([*group.rows_of(entry[:2]), entry.read_token])
                if isinstance(entry, KVEntry)
                else entry[at]
                for entry in entries
            ]
            caches.append(replace(group.cache, pools=pools).commit(route, own, group.live))
            pools = caches[-1].pools
        return [replace(cache, pools=pools) for cache in caches]


class PackedKV(NamedTuple):
    """`PagedKV`'s interface, for flat tokens."""

    packed: PackedCache
    kind: Kind

    @property
    def pool(self) -> Stored:
        return self._of(self.packed.groups[0]).pool

    def attend(
        self, route: Route, layer: Array, heads: Sequence[Array], mask: Array, scoring: AttentionOptions, pending: None
    ) -> tuple[Array, KVEntry]:
        new = self._of(self.packed.groups[0]).entry(*heads[1:])[:2]
        return self.attend_to(route, layer, heads[0], new, mask, scoring)

    def attend_to(
        self, route: Route, layer: Array, queries: Array, new: Sequence[Stored], mask: Array, scoring: AttentionOptions
    ) -> tuple[Array, KVEntry]:
        results = [
            self._of(group).attend_to(route, layer, group.rows_of(queries), group.rows_of(new), group.mask, scoring)
            for group in self.packed.groups
        ]
        outputs, entries = zip(*results, strict=True)
        return self.packed.flat(outputs), KVEntry(new[0], new[1], _after_all(entries))

    def _of(self, group: RowGroup) -> PagedKV:
        return getattr(group.cache, self.kind)


class PackedStates(NamedTuple):
    """`RecurrentState`'s interface, for flat tokens. A layer has an entry for each group."""

    packed: PackedCache

    @property
    def layout(self) -> StateLayout:
        return self.packed.groups[0].cache.states.layout

    def gated_delta_net(
        self, route: Route, layer: Array, inputs: Array, rates: Array, weights: DeltaWeights, mask: Array, pending: None
    ) -> tuple[Array, list[StateEntry]]:
        results = [
            group.cache.states.gated_delta_net(
                route, layer, group.rows_of(inputs), group.rows_of(rates), weights, group.mask
            )
            for group in self.packed.groups
        ]
        outputs, entries = zip(*results, strict=True)
        return self.packed.flat(outputs), [entry._replace(read_token=_after_all(entries)) for entry in entries]


def _after_all(entries: Sequence[KVEntry | StateEntry]) -> Array:
    """No group may write to a pool until all have read it; see `after_reading`."""
    return functools.reduce(jnp.add, (entry.read_token for entry in entries))
