"""The reference for attention over pages and a tree, and for writing to pages."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxinfer.quant.arrays import QuantizedKV

Stored = Array | QuantizedKV  # keys or values, as a cache holds them

HEAD_ALIGNMENT = 32  # the kernels want head sizes padded to a multiple of this
UNLIMITED = 2**30  # a window that hides nothing
_KEYS_PER_BLOCK = 256
MASKED = -1e30  # finite, so that a query that sees nothing yields zeros and not NaN


class TreeInputs(NamedTuple):
    """Attention's inputs for the new tokens. A node sees itself and its ancestors; padding sees nothing."""

    queries: Array  # float32 [batch, nodes, heads, head_size]
    keys: Stored  # [batch, tree, kv_heads, head_size], in the pool's dtype; may include earlier passes' nodes
    values: Stored
    mask: Array  # bool [batch, nodes, tree]


class PagedInputs(NamedTuple):
    """Attention's inputs for the cached tokens, which every node sees. Past a row's length, pages may hold garbage."""

    # [layers, sides, kv_heads, pages, page_size, head_size]: keys, then values. With one side, keys are the values too.
    pool: Stored
    layer: Array  # int32 []
    page_table: Array  # int32 [batch, pages of a row]
    lengths: Array  # int32 [batch]


class AttentionOptions(NamedTuple):
    """How attention scores are computed: their scale, a sliding window, and sinks."""

    scale: float
    # The most keys that a query sees, its own key included. With a window, positions wrap around the page table.
    window: int | None = None
    sinks: Array | None = None  # [heads]: an extra score in each softmax, with no value vector


class _Softmax(NamedTuple):
    """The running state of an online softmax, for [batch, kv_heads, group, nodes] queries."""

    peak: Array
    total: Array
    weighted: Array


def element_type(pool_dtype: DTypeLike) -> DTypeLike:
    """Returns the dtype of a pool's values. A pool of uint16 holds the bits of bfloat16; see `Route.pool_dtype`."""
    return jnp.bfloat16 if jnp.dtype(pool_dtype) == jnp.uint16 else pool_dtype


def codes_or_array(stored: Stored) -> Array:
    """Returns the codes of quantized keys or values, or the array itself if it is not quantized."""
    return stored.codes if isinstance(stored, QuantizedKV) else stored


def as_floats(stored: Stored) -> Array:
    return stored.dequantize() if isinstance(stored, QuantizedKV) else stored.view(element_type(stored.dtype))


def paged_tree_attention(
    tree: TreeInputs, past: PagedInputs, scoring: AttentionOptions, *, two_way: bool = False
) -> Array:
    """With `two_way`, the nodes are a chain, and each also sees all later nodes."""
    batch, nodes, heads, head_size = tree.queries.shape
    kv_heads, _, page_size = codes_or_array(past.pool).shape[2:5]
    queries = tree.queries.reshape(batch, nodes, kv_heads, heads // kv_heads, head_size).transpose(0, 2, 3, 1, 4)
    table_width = past.page_table.shape[1]
    block_pages = min(table_width, -(-_KEYS_PER_BLOCK // page_size))
    block_size = block_pages * page_size
    window = scoring.window or UNLIMITED
    oldest = jnp.maximum(past.lengths + 1 - window, 0)[:, None]  # the first position that a root sees
    first_visible = past.lengths[:, None] + tree.mask.sum(axis=-1, dtype=jnp.int32) - window  # the same for each node
    in_window = jax.lax.cumsum(tree.mask.astype(jnp.int32), axis=2, reverse=True) <= window if scoring.window else True

    def accumulate(state: _Softmax, keys: Array, values: Array, visible: Array) -> _Softmax:
        visible = visible[:, None, None]
        scores = jnp.einsum("bhgnd,bkhd->bhgnk", queries, keys.astype(jnp.float32), precision="highest")
        scores = jnp.where(visible, scores * scoring.scale, MASKED)
        peak = jnp.maximum(state.peak, scores.max(axis=-1, keepdims=True))
        weights = jnp.where(visible, jnp.exp(scores - peak), 0)
        rescale = jnp.exp(state.peak - peak)
        weighted = jnp.einsum("bhgnk,bkhd->bhgnd", weights, values.astype(jnp.float32), precision="highest")
        total = state.total * rescale + weights.sum(axis=-1, keepdims=True)
        return _Softmax(peak, total, state.weighted * rescale + weighted)

    def accumulate_block(block: Array | int, state: _Softmax) -> _Softmax:
        positions = oldest + block * block_size + jnp.arange(block_size, dtype=jnp.int32)
        present = positions < past.lengths[:, None]
        pages = jnp.take_along_axis(past.page_table, positions // page_size % table_width, axis=1)
        rows = pool_rows(codes_or_array(past.pool), past.layer, pages * page_size + positions % page_size)
        stored = as_floats(jax.tree.map(lambda pool: pool.reshape(-1, pool.shape[-1])[rows], past.pool))
        sides = jnp.where(present[..., None, None], stored, 0)
        visible = present[:, None] & (positions[:, None] >= first_visible[..., None])
        return accumulate(state, sides[0], sides[-1], visible)

    column = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
    state = _Softmax(column + MASKED, column, jnp.zeros_like(queries))
    if scoring.sinks is not None:
        state = state._replace(peak=column + scoring.sinks.reshape(kv_heads, -1, 1, 1), total=column + 1)
    if block_pages == table_width:  # with no loop, JAX can differentiate the attention
        state = accumulate_block(0, state)
    else:
        state = jax.lax.fori_loop(0, -(-jnp.minimum(past.lengths.max(), window) // block_size), accumulate_block, state)
    # A weight of zero does not hide a NaN value, but the mask does hide a NaN key.
    keys = as_floats(tree.keys)
    values = as_floats(tree.values)
    finite = jnp.isfinite(values)
    visible = tree.mask & in_window
    if two_way:
        visible |= tree.mask.swapaxes(1, 2)
    state = accumulate(state, jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0), visible)
    output = state.weighted / jnp.where(state.total == 0, 1, state.total)
    return output.transpose(0, 3, 1, 2, 4).reshape(tree.queries.shape)


def write_pages(pool: Array, entries: Array, addresses: Array) -> Array:
    """Stores [layers, sides, tokens, kv_heads, head_size] at addresses of page * page_size + offset.

    A negative address skips its token.
    """
    flat = pool.reshape(-1, pool.shape[-1])
    rows = jax.vmap(lambda layer: pool_rows(pool, layer, addresses))(jnp.arange(len(pool), dtype=jnp.int32))
    rows = jnp.where(addresses[:, None] >= 0, rows, len(flat))
    return flat.at[rows].set(entries.view(pool.dtype), mode="drop").reshape(pool.shape)


def pool_rows(pool: Array, layer: Array, addresses: Array) -> Array:
    """Maps addresses, [...], to the flattened pool's rows that hold their keys and values, [sides, ..., kv_heads].

    The pool is flattened because XLA transposes a pool that is indexed on an inner axis.
    """
    _, sides, kv_heads, pages, page_size, _ = pool.shape
    side = jnp.arange(sides, dtype=jnp.int32).reshape(sides, *[1] * addresses.ndim, 1)
    heads = (layer * sides + side) * kv_heads + jnp.arange(kv_heads, dtype=jnp.int32)
    return heads * pages * page_size + addresses[..., None]
