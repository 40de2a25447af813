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

from jaxinfer.backends.route import Route
from jaxinfer.kv_cache.cache import Cache, CacheLayout, Entries, Entry, LayerRead


class RowGroup(NamedTuple):
    """Some rows of one width, and where their new tokens are in the flat list."""

    cache: Cache
    live: Array  # bool [rows, width]: marks the new tokens, which are a prefix of each row
    places: Array  # [rows, width]: each cell's index in the flat list

    @property
    def mask(self) -> Array:
        return jnp.tri(self.live.shape[1], dtype=bool) & self.live[..., None]

    def rows_of(self, flat: Any) -> Any:
        """A pytree of [1, tokens, ...] -> the same of [rows, width, ...]."""
        return jax.tree.map(lambda array: jnp.take(array[0], self.places, axis=0, mode="clip"), flat)


@dataclass(frozen=True)
class PackedCache:
    """A `PassCache` for a forward pass whose batch is a single row of all the new tokens."""

    groups: tuple[RowGroup, ...]  # their caches have the same pools
    cells: Array  # [tokens]: each token's index among the flattened [rows, width] cells of all the groups
    live: Array  # bool [tokens]

    @classmethod
    def of(cls, caches: Sequence[Cache], live: Sequence[Array], tokens: int) -> "PackedCache":
        """Builds the packed cache from each group's cache and `live` mask.

        `live` marks each group's new tokens, of which there must be no more than `tokens` in all.
        """
        marks = jnp.concatenate([group.ravel() for group in live])
        ends = itertools.accumulate(group.size for group in live[:-1])
        places = jnp.split(jnp.cumsum(marks, dtype=jnp.int32) - 1, list(ends))
        groups = (
            RowGroup(cache, is_new, place.reshape(is_new.shape))
            for cache, is_new, place in zip(caches, live, places, strict=True)
        )
        return cls(tuple(groups), jnp.flatnonzero(marks, size=tokens), jnp.arange(tokens) < marks.sum())

    def flat(self, by_group: Sequence[Array]) -> Array:
        """Each group's [rows, width, ...] -> [1, tokens, ...]."""
        first, *later_groups = (rows.reshape(-1, *rows.shape[2:]) for rows in by_group)
        tokens = jnp.take(first, self.cells, axis=0, mode="clip")
        start = len(first)
        for cells in later_groups:  # joining the groups first would copy all their padding
            in_group = (self.cells >= start).reshape(-1, *[1] * (cells.ndim - 1))
            tokens = jnp.where(in_group, jnp.take(cells, self.cells - start, axis=0, mode="clip"), tokens)
            start += len(cells)
        return tokens[None]

    @property
    def layout(self) -> CacheLayout:
        return self.groups[0].cache.layout

    def read(self, read: LayerRead, inputs: Any, mask: Array | None) -> tuple[Array, Entry]:
        """Reads each group's cache in turn, and flattens the outputs. The entry's content has a part for each group."""
        outputs = []
        entries = []
        for index, group in enumerate(self.groups):
            shared = None if read.shared is None else read.shared[index]
            output, entry = group.cache.read(read._replace(shared=shared), group.rows_of(inputs), group.mask)
            outputs.append(output)
            entries.append(entry)
        # No group may write to a pool until all the groups have read it.
        read_token = functools.reduce(jnp.add, (entry.read_token for entry in entries))
        return self.flat(outputs), Entry([entry.content for entry in entries], read_token)

    def commit(self, route: Route, entries: Entries) -> list[Cache]:
        """Appends all the new tokens to their rows. Returns each group's cache."""
        pools = self.groups[0].cache.pools
        caches = []
        for index, group in enumerate(self.groups):
            group_entries = {place: entry._replace(content=entry.content[index]) for place, entry in entries.items()}
            caches.append(replace(group.cache, pools=pools).commit(route, group_entries, group.live))
            pools = caches[-1].pools
        return [replace(cache, pools=pools) for cache in caches]
