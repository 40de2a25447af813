"""Random inputs for the kernels, with NaN wherever a kernel must not look."""

import jax.numpy as jnp
import numpy as np

from jaxinfer.cache.paged import PAGE_SIZE, pages_for
from jaxinfer.decode.tree import Tree
from jaxinfer.ops.attention import PagedInputs, TreeInputs


def random_tree(rng: np.random.Generator, batch: int, nodes: int) -> Tree:
    """Its tokens are zeros. The last node of row 0 is dead, unless it is the root."""
    parents = rng.integers(0, np.maximum(np.arange(nodes), 1), (batch, nodes), dtype=np.int32)
    live = np.ones((batch, nodes), bool)
    live[0, -1] = nodes == 1
    return Tree(jnp.zeros((batch, nodes), jnp.int32), jnp.asarray(parents), jnp.asarray(live))


def attention_inputs(
    lengths: list[int], nodes: int, heads: int, kv_heads: int, head_size: int, dtype: str, *, chain: bool = False
) -> tuple[TreeInputs, PagedInputs]:
    """A tree for each row, or a prefill chain, after `lengths` tokens in shuffled pages of layer 1."""
    rng, batch, width = np.random.default_rng(0), len(lengths), pages_for(max(lengths)) + 1
    page_table = rng.permutation(batch * width).reshape(batch, width).astype(np.int32)
    pool = np.full((2, 2, kv_heads, batch * width, PAGE_SIZE, head_size), np.nan, np.float32)
    for row, length in enumerate(lengths):
        page, offset = np.divmod(np.arange(length), PAGE_SIZE)
        pool[1][:, :, page_table[row, page], offset] = rng.normal(size=(2, kv_heads, length, head_size))

    queries = jnp.asarray(rng.normal(size=(batch, nodes, heads, head_size)), dtype).astype(jnp.float32)
    keys, values = (jnp.asarray(rng.normal(size=(batch, nodes, kv_heads, head_size)), dtype) for _ in range(2))
    mask = jnp.tile(jnp.tri(nodes, dtype=bool), (batch, 1, 1)) if chain else random_tree(rng, batch, nodes).ancestry()
    past = PagedInputs(jnp.asarray(pool, dtype), jnp.int32(1), jnp.asarray(page_table), jnp.asarray(lengths, jnp.int32))
    return TreeInputs(queries, keys, values, mask), past
