"""Attention over whole sequences, a block of scores at a time, so no array is [length, length]."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.attention import MASKED, UNLIMITED, AttentionOptions

BLOCK = 512  # the most queries, and the most keys, in a block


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


def _weighted_sums(
    queries: _Block, keys: _Block, values: Array, scoring: AttentionOptions, causal: bool
) -> tuple[Array, Array]:
    """Returns the softmax's numerator and denominator, over all the blocks of keys.

    A first pass finds the maximum score. With a running maximum, each block would depend on all the earlier blocks, and
    the backward pass would have to keep every partial sum.
    """
    precision = "highest" if values.dtype == jnp.float32 else None

    def product(subscripts: str, left: Array, right: Array) -> Array:
        return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=jnp.float32)

    def visible(block: _Block) -> Array:
        distance = queries.places[:, :, None] - block.places[:, None, :]
        # Of two tokens in one sequence, the earlier is no further back than the later one's position.
        sees = (distance >= 0) & (distance <= queries.positions[:, :, None])
        if not causal:
            sees |= (distance < 0) & (-distance <= block.positions[:, None, :])
        sees &= (abs(distance) < (scoring.window or UNLIMITED)) & (block.positions >= 0)[:, None]
        return sees[:, None, None]

    def scores(block: _Block) -> Array:
        return jnp.where(
            visible(block), product("bhgqd,bhkd->bhgqk", queries.heads, block.heads) * scoring.scale, MASKED
        )

    def raised(peak: Array, block: _Block) -> tuple[Array, None]:
        highest = jax.lax.cond(visible(block).any(), lambda: scores(block).max(axis=-1, keepdims=True), lambda: peak)
        return jax.lax.stop_gradient(jnp.maximum(peak, highest)), None

    column = jnp.zeros((*queries.heads.shape[:-1], 1), jnp.float32)
    # Without sinks, the maximum starts at MASKED / 2, so masked scores get no weight even if a query sees nothing.
    sinks = column + (MASKED / 2 if scoring.sinks is None else scoring.sinks.reshape(column.shape[1], -1, 1, 1))
    peak, _ = jax.lax.scan(raised, jax.lax.stop_gradient(sinks), keys)
    zero_sums = jnp.zeros(queries.heads.shape, jnp.float32), column

    @jax.checkpoint
    def sums_of(block: _Block, values: Array) -> tuple[Array, Array]:
        def weigh() -> tuple[Array, Array]:
            weights = jnp.exp(scores(block) - peak)
            return product("bhgqk,bhkd->bhgqd", weights.astype(values.dtype), values), weights.sum(
                axis=-1, keepdims=True
            )

        return jax.lax.cond(visible(block).any(), weigh, lambda: zero_sums)

    def added(sums: tuple[Array, Array], block: tuple[_Block, Array]) -> tuple[tuple[Array, Array], None]:
        return jax.tree.map(jnp.add, sums, sums_of(*block)), None

    return jax.lax.scan(added, (zero_sums[0], jnp.exp(sinks - peak)), (keys, values))[0]
