"""How sparse attention's indexer chooses the keys that a token attends to.

Each few consecutive tokens form a group, which has one index key. A token scores the groups that are complete by its
position, and attends to the best of them and to the tokens of its own unfinished group. Of two groups with the same
score, the earlier wins.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.sparse import Selection
from jaxinfer.backends.route import Route
from jaxinfer.kv_cache.paged import PAGE_SIZE
from jaxinfer.kv_cache.pool import RowPlaces


@dataclass(frozen=True)
class Indexer:
    """The shape of an indexer."""

    heads: int  # of its queries
    size: int
    group_size: int
    picks: int  # the most complete groups that a token attends to

    def select(self, route: Route, queries: Array, keys: Array, rows: RowPlaces, mask: Array) -> Selection:
        """Lists each node's keys.

        Args:
            queries: [batch, nodes, heads, size].
            keys: [batch, groups + tree, size]: those of all the rows' pages, and then one for each node of the tree.
            mask: bool [batch, nodes, tree].
        """
        lengths = rows.lengths[:, None, None]
        seen = lengths + jnp.cumsum(mask, axis=2, dtype=jnp.int32)  # the tokens up to each ancestor
        own_group, unfinished = jnp.divmod(seen[..., -1:], self.group_size)
        cached_count = keys.shape[1] - mask.shape[2]
        cached_groups = jnp.broadcast_to(jnp.arange(cached_count, dtype=jnp.int32), (*mask.shape[:2], cached_count))
        groups = jnp.concatenate([cached_groups, seen // self.group_size - 1], axis=2)
        is_complete = jnp.concatenate(
            [cached_groups < lengths // self.group_size, mask & (seen % self.group_size == 0)], axis=2
        )

        live = mask.any(axis=2)
        best = self._best(route, queries, keys, live, is_complete)
        # A pick of an incomplete group becomes the node's own group, which sorts last.
        picked = jnp.take_along_axis(jnp.where(is_complete, groups, own_group), best, axis=2)
        picked = jnp.concatenate([jnp.sort(picked, axis=2), own_group], axis=2)
        positions = picked[..., None] * self.group_size + jnp.arange(self.group_size, dtype=jnp.int32)
        positions = jnp.clip(positions.reshape(*live.shape, -1), 0, jnp.maximum(seen[..., -1:] - 1, 0))
        counts = jnp.minimum(own_group, self.picks) * self.group_size + unfinished
        return Selection(_sources(positions, rows, mask), jnp.where(live, counts[..., 0], 0))

    def visible_in_sequences(self, route: Route, queries: Array, keys: Array, places: Array, positions: Array) -> Array:
        """Returns bool [batch, tokens, length]: which tokens of rows of whole sequences some of them attend to.

        Args:
            queries: [batch, tokens, heads, size].
            keys: [batch, length, size]: of the group that would end at each token.
            places: [tokens]: the queries' indices in their rows.
            positions: [batch, length], as in `NoCache`.
        """
        all_places = jnp.arange(positions.shape[1])
        distances = places[:, None] - all_places
        own_positions = positions[:, places, None]
        is_earlier = (distances >= 0) & (distances <= own_positions)
        to_group_end = (-1 - positions) % self.group_size
        is_complete = is_earlier & (to_group_end == 0)[:, None]

        best = self._best(route, queries, keys, own_positions[..., 0] >= 0, is_complete)
        is_picked = jnp.put_along_axis(jnp.zeros_like(is_complete), best, True, axis=2, inplace=False)
        group_ends = (all_places + to_group_end)[:, None]
        is_unfinished = group_ends > places[:, None]
        return is_earlier & (is_unfinished | jnp.take_along_axis(is_picked, group_ends, axis=2, mode="clip"))

    def _best(self, route: Route, queries: Array, keys: Array, live: Array, is_complete: Array) -> Array:
        """The indices of each node's best keys. If too few are complete, some of the others follow."""
        products = route.index_products(queries, keys, live)
        # The heads are added one by one. With a reduction, XLA would choose the order itself.
        scores = functools.reduce(jnp.add, jnp.unstack(jnp.where(products > 0, products, 0), axis=2))
        scores = jax.lax.optimization_barrier(jnp.where(is_complete, scores, -1))  # see `gpu.xla._top_k`
        return jax.lax.top_k(scores.reshape(live.size, -1), min(self.picks, keys.shape[1]))[1].reshape(*live.shape, -1)


def _sources(positions: Array, rows: RowPlaces, mask: Array) -> Array:
    """Maps each node's positions to `Selection.sources`."""
    depths = positions - rows.lengths[:, None, None]
    ancestors = jnp.argsort(~mask, axis=2, stable=True).astype(jnp.int32)
    in_tree = jnp.take_along_axis(ancestors, jnp.maximum(depths, 0), axis=2, mode="clip")
    pages = jnp.take_along_axis(rows.page_table[:, None], positions // PAGE_SIZE, axis=2, mode="clip")
    return jnp.where(depths < 0, pages * PAGE_SIZE + positions % PAGE_SIZE, ~in_tree)
