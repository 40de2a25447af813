"""The reference for sparse attention, in which each node has its own list of keys."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.attention import PagedInputs, Stored, TreeInputs, codes_or_array, pool_rows

_NODES_AT_ONCE = 32  # whose keys and values are gathered


class Selection(NamedTuple):
    """The keys that each node attends to, in the order of their positions."""

    # int32 [batch, nodes, most keys]: page * page_size + offset for a cached key, or else ~(the index in the tree).
    # Those past a node's count are in range too.
    sources: Array
    counts: Array  # int32 [batch, nodes]; 0 for padding


def attend_to_gathered(
    attend: Callable[[TreeInputs, PagedInputs], Array], tree: TreeInputs, past: PagedInputs, selection: Selection
) -> Array:
    """Copies each node's keys and values into pages of their own, where the node is a sequence for `attend`.

    Its last key is that sequence's new token. The tree's mask, and the pages' table and lengths, are not read.
    """
    batch, nodes, most_keys = selection.sources.shape
    kv_heads, _, page_size = codes_or_array(past.pool).shape[2:5]
    tree_size = tree.mask.shape[2]
    pages = -(-most_keys // page_size)
    step = min(batch * nodes, _NODES_AT_ONCE)

    def gather(rows: Array, sources: Array) -> Stored:
        """[step], [step, keys] -> [sides, step, keys, kv_heads, width]."""
        cached_rows = pool_rows(codes_or_array(past.pool), past.layer, jnp.maximum(sources, 0))
        new_rows = rows[:, None] * tree_size + jnp.maximum(~sources, 0)

        def from_both(pool: Array, *sides: Array) -> Array:
            new = jnp.stack([side.view(pool.dtype).reshape(-1, *side.shape[2:])[new_rows] for side in sides])
            return jnp.where(sources[..., None, None] < 0, new, pool.reshape(-1, pool.shape[-1])[cached_rows])

        return jax.tree.map(from_both, past.pool, tree.keys, tree.values)

    def as_pool(gathered: Array) -> Array:
        return gathered.transpose(0, 3, 1, 2, 4).reshape(1, 2, kv_heads, step * pages, page_size, -1)

    def attend_in_step(inputs: tuple[Array, Array, Array, Array]) -> Array:
        rows, queries, sources, counts = inputs
        lengths = jnp.maximum(counts - 1, 0)
        pool = jax.tree.map(as_pool, gather(rows, jnp.pad(sources, [(0, 0), (0, -most_keys % page_size)])))
        last = gather(rows, jnp.take_along_axis(sources, lengths[:, None], axis=1))
        keys = jax.tree.map(lambda sides: sides[0], last)
        values = jax.tree.map(lambda sides: sides[1], last)
        table = jnp.arange(step * pages, dtype=jnp.int32).reshape(step, pages)
        new = TreeInputs(queries[:, None], keys, values, counts[:, None, None] > 0)
        return attend(new, PagedInputs(pool, jnp.int32(0), table, lengths))[:, 0]

    def in_steps(x: Array) -> Array:
        x = jax.lax.collapse(x, 0, 2)
        return jnp.pad(x, [(0, -len(x) % step), *[(0, 0)] * (x.ndim - 1)]).reshape(-1, step, *x.shape[1:])

    rows = jnp.indices((batch, nodes), jnp.int32)[0]
    outputs = jax.lax.map(attend_in_step, jax.tree.map(in_steps, (rows, tree.queries, *selection)))
    return jax.lax.collapse(outputs, 0, 2)[: batch * nodes].reshape(tree.queries.shape)
