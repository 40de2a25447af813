"""A route for training, where many short blocks look back on a few sequences."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.ops.attention import PagedInputs, Scoring, TreeInputs
from jaxinfer.ops.route import Route


@dataclass(frozen=True)
class AnchorRoute(Route):
    """The pool holds each sequence's pages in turn, and the batch has as many rows for each, in the same order.

    The reference route would gather a sequence's keys again for each of its rows, and scatter their gradients.
    """

    sequences: int

    def pool_dtype(self, dtype: str) -> str:
        return "float32"

    def attention(self, tree: TreeInputs, past: PagedInputs, scoring: Scoring) -> Array:
        assert not isinstance(past.pool, tuple) and scoring.window is None and scoring.sinks is None
        size, kv_heads = tree.queries.shape[-1], past.pool.shape[2]
        keys, values = past.pool[past.layer].reshape(2, kv_heads, self.sequences, -1, size)

        # h: KV heads, s: sequences, a: anchors, n and m: nodes, g: the queries of a KV head, t: cached tokens.
        queries, own_keys, own_values, mask = jax.tree.map(lambda x: x.reshape(self.sequences, -1, *x.shape[1:]), tree)
        queries = queries.reshape(*queries.shape[:3], kv_heads, -1, size) * scoring.scale
        cached = jnp.arange(keys.shape[2]) < past.lengths.reshape(self.sequences, -1, 1, 1, 1)
        far = jnp.where(cached, jnp.einsum("sanhgd,hstd->hsangt", queries, keys), -jnp.inf)
        near = jnp.where(mask[..., None, :], jnp.einsum("sanhgd,samhd->hsangm", queries, own_keys), -jnp.inf)

        peak = jax.lax.stop_gradient(jnp.maximum(far.max(axis=-1, keepdims=True), near.max(axis=-1, keepdims=True)))
        far, near = jnp.exp(far - peak), jnp.exp(near - peak)
        mixed = jnp.einsum("hsangt,hstd->hsangd", far, values) + jnp.einsum("hsangm,samhd->hsangd", near, own_values)
        mixed /= far.sum(axis=-1, keepdims=True) + near.sum(axis=-1, keepdims=True)
        return mixed.transpose(1, 2, 3, 0, 4, 5).reshape(tree.queries.shape)
