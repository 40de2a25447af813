"""Attention over whole sequences, a block of scores at a time, so no array of a long row is [length, length]."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.attention import MASKED, UNLIMITED, AttentionOptions

BLOCK = 512  # the most queries, and the most keys, in a block
_STRIPS = 4  # of a short row's causal scores


class _Block(NamedTuple):
    """Some consecutive tokens of each row."""

    heads: Array  # queries [batch, kv_heads, group, tokens, head_size], or keys [batch, kv_heads, tokens, head_size]
    places: Array  # [batch, tokens]: each token's index in its row
    positions: Array  # each token's position in its sequence; negative for padding


def sequence_attention(
    queries: Array, keys: Array, values: Array, positions: Array, scoring: AttentionOptions, causal: bool
) -> Array:
    """`Route.sequence_attention`, in the keys' dtype."""
    batch, length, heads, head_size = queries.shape
    kv_heads = keys.shape[2]
    if causal and length <= 2 * BLOCK:
        return _short_causal_attention(queries, keys, values, positions, scoring)
    block_count = -(-length // BLOCK)
    block_size = -(-length // block_count)

    def in_blocks(x: Array, padding: int = 0) -> Array:
        """[batch, length, ...] -> [blocks, batch, block_size, ...]."""
        x = jnp.pad(
            x, [(0, 0), (0, block_count * block_size - length), *[(0, 0)] * (x.ndim - 2)], constant_values=padding
        )
        return x.reshape(batch, block_count, block_size, *x.shape[2:]).swapaxes(0, 1)

    places_and_positions = in_blocks(jnp.broadcast_to(jnp.arange(length), positions.shape)), in_blocks(positions, -1)
    queries = in_blocks(queries.reshape(batch, length, kv_heads, -1, head_size)).transpose(0, 1, 3, 4, 2, 5)
    keys, values = (in_blocks(x).swapaxes(2, 3) for x in (keys, values))

    @jax.checkpoint
    def attend(block: _Block) -> tuple[Array, Array]:
        return _weighted_sums(block, _Block(keys, *places_and_positions), values, scoring, causal)

    weighted, total = jax.lax.map(attend, _Block(queries, *places_and_positions))
    output = (weighted / jnp.where(total == 0, 1, total)).transpose(1, 0, 4, 2, 3, 5)
    return output.reshape(batch, -1, heads, head_size)[:, :length]


def _short_causal_attention(
    queries: Array, keys: Array, values: Array, positions: Array, scoring: AttentionOptions
) -> Array:
    """Each strip of queries meets all the keys up to its end at once, and a gradient keeps the weights.

    That takes a third fewer matmuls than blocks do, and has no loop to compile.
    """
    batch, length, heads, head_size = queries.shape
    kv_heads = keys.shape[2]
    places = jnp.broadcast_to(jnp.arange(length), positions.shape)
    queries = queries.reshape(batch, length, kv_heads, -1, head_size).transpose(0, 2, 3, 1, 4)
    keys = keys.swapaxes(1, 2)
    values = values.swapaxes(1, 2)
    whole_row = _Block(keys, places, positions)
    # In a branch, as XLA would otherwise compute the mask again for each head, inside the loop that takes exponents.
    biases = jax.lax.cond(
        jnp.any(positions >= 0),
        lambda: jnp.where(_visible(whole_row, whole_row, scoring, causal=True), 0, jnp.float32(MASKED)),
        lambda: jnp.full((batch, 1, 1, length, length), MASKED, jnp.float32),
    )
    size = max(-(-length // _STRIPS), BLOCK // 4)
    outputs = []
    for start in range(0, length, size):
        end = start + size
        strip = queries[..., start:end, :]
        scores = _product("bhgqd,bhkd->bhgqk", strip, keys[:, :, :end]) * scoring.scale + biases[..., start:end, :end]
        sinks = _sinks(strip, scoring)
        peak = jax.lax.stop_gradient(jnp.maximum(scores.max(axis=-1, keepdims=True), sinks))
        weighted, total = _weigh(jnp.exp(scores - peak), values[:, :, :end])
        outputs.append(weighted / (total + jnp.exp(sinks - peak)))
    return jnp.concatenate(outputs, axis=3).transpose(0, 3, 1, 2, 4).reshape(batch, length, heads, head_size)


def _product(subscripts: str, left: Array, right: Array) -> Array:
    precision = "highest" if right.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=jnp.float32)


def _visible(queries: _Block, keys: _Block, scoring: AttentionOptions, causal: bool) -> Array:
    distance = queries.places[:, :, None] - keys.places[:, None, :]
    # Of two tokens in one sequence, the earlier is no further back than the later one's position.
    sees = (distance >= 0) & (distance <= queries.positions[:, :, None])
    if not causal:
        sees |= (distance < 0) & (-distance <= keys.positions[:, None, :])
    sees &= (abs(distance) < (scoring.window or UNLIMITED)) & (keys.positions >= 0)[:, None]
    return sees[:, None, None]


def _sinks(queries: Array, scoring: AttentionOptions) -> Array:
    """Without sinks, the maximum starts at MASKED / 2, so masked scores get no weight even if a query sees nothing."""
    column = jnp.zeros((*queries.shape[:-1], 1), jnp.float32)
    return column + (MASKED / 2 if scoring.sinks is None else scoring.sinks.reshape(column.shape[1], -1, 1, 1))


def _weigh(weights: Array, values: Array) -> tuple[Array, Array]:
    return _product("bhgqk,bhkd->bhgqd", weights.astype(values.dtype), values), weights.sum(axis=-1, keepdims=True)


def _weighted_sums(
    queries: _Block, keys: _Block, values: Array, scoring: AttentionOptions, causal: bool
) -> tuple[Array, Array]:
    """Returns the softmax's numerator and denominator, over all the blocks of keys.

    A first pass finds the maximum score. With a running maximum, each block would depend on all the earlier blocks, and
    the backward pass would have to keep every partial sum.
    """
    visible = functools.partial(_visible, queries, scoring=scoring, causal=causal)

    def scores(block: _Block) -> Array:
        products = _product("bhgqd,bhkd->bhgqk", queries.heads, block.heads)
        return jnp.where(visible(block), products * scoring.scale, MASKED)

    def raised(peak: Array, block: _Block) -> tuple[Array, None]:
        highest = jax.lax.cond(visible(block).any(), lambda: scores(block).max(axis=-1, keepdims=True), lambda: peak)
        return jax.lax.stop_gradient(jnp.maximum(peak, highest)), None

    sinks = _sinks(queries.heads, scoring)
    peak, _ = jax.lax.scan(raised, jax.lax.stop_gradient(sinks), keys)
    zero_sums = jnp.zeros(queries.heads.shape, jnp.float32), jnp.zeros_like(sinks)

    @jax.checkpoint
    def sums_of(block: _Block, values: Array) -> tuple[Array, Array]:
        return jax.lax.cond(
            visible(block).any(), lambda: _weigh(jnp.exp(scores(block) - peak), values), lambda: zero_sums
        )

    def added(sums: tuple[Array, Array], block: tuple[_Block, Array]) -> tuple[tuple[Array, Array], None]:
        return jax.tree.map(jnp.add, sums, sums_of(*block)), None

    return jax.lax.scan(added, (zero_sums[0], jnp.exp(sinks - peak)), (keys, values))[0]
