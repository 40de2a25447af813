"""The rule that picks a token: the argmax of the filtered logits plus Gumbel noise.

The noise depends on (seed, position, token) alone. So a seed gives the same text whatever was
drafted, whatever else is in the batch, and however JAX's random numbers are configured.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.random import threefry2x32_p


class SamplingRule(NamedTuple):
    """One value for each row. The filters apply in this order, and keep ties."""

    temperature: Array  # 0 is greedy
    top_k: Array  # 0 keeps all
    top_p: Array
    min_p: Array
    seed: Array  # uint32 [batch, 2]


def gumbel_noise(seed: Array, positions: Array, tokens: Array) -> Array:
    """uint32 [batch, 2], [batch, nodes], and tokens [..., count] -> [batch, nodes, count]."""
    words = seed[:, 0, None, None], seed[:, 1, None, None]
    counters = positions.astype(jnp.uint32)[..., None], tokens.astype(jnp.uint32)
    bits, _ = threefry2x32_p.bind(*jnp.broadcast_arrays(*words, *counters))
    uniform = ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23
    return -jnp.log(-jnp.log(uniform))


def sample(logits: Array, rule: SamplingRule, positions: Array) -> Array:
    """[batch, nodes, vocab] -> the token to stand at each of `positions`, [batch, nodes]."""
    vocab_size = logits.shape[-1]
    greedy = (rule.temperature == 0)[:, None, None]
    temperature = jnp.where(greedy, 1, rule.temperature[:, None, None])
    scores = (logits - logits.max(axis=-1, keepdims=True)) / temperature

    needs_sort = jnp.any((rule.temperature > 0) & ((rule.top_k > 0) | (rule.top_p < 1)))
    no_floor = jnp.full_like(scores[..., :1], -jnp.inf)
    floor = jax.lax.cond(needs_sort, lambda: _lowest_kept(scores, rule), lambda: no_floor)
    floor = jnp.maximum(floor, jnp.log(rule.min_p)[:, None, None])

    noise = jnp.where(greedy, 0, gumbel_noise(rule.seed, positions, jnp.arange(vocab_size)))
    return jnp.argmax(jnp.where(scores < floor, -jnp.inf, scores + noise), axis=-1).astype(jnp.int32)


def _lowest_kept(scores: Array, rule: SamplingRule) -> Array:
    """The lowest score that top-k, and then top-p, let through."""
    vocab_size = scores.shape[-1]
    ranked = jnp.sort(scores, axis=-1, descending=True)
    count = jnp.where(rule.top_k > 0, jnp.minimum(rule.top_k, vocab_size), vocab_size)
    in_top_k = ranked >= jnp.take_along_axis(ranked, count[:, None, None] - 1, axis=-1)
    probabilities = jax.nn.softmax(ranked, where=in_top_k)
    top_p = rule.top_p[:, None, None]
    in_nucleus = (jnp.cumsum(probabilities, axis=-1) - probabilities < top_p) | (top_p >= 1)
    return jnp.min(ranked, axis=-1, keepdims=True, where=in_top_k & in_nucleus, initial=0)
