"""The rule that picks a token: the argmax of the filtered logits plus Gumbel noise.

The noise depends on (seed, position, token) alone. So a seed gives the same text whatever was
drafted, whatever else is in the batch, and however JAX's random numbers are configured.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.random import threefry2x32_p

T = TypeVar("T")
Sum = Callable[[Array, Array | bool], Array]  # (x, where): sums x over the last axis, where `where` is true

_DIGIT_BITS = 4


class SamplingRule(NamedTuple):
    """Each row's temperature, filters and seed. The filters apply in this order, and keep ties."""

    temperature: Array  # 0 is greedy
    top_k: Array  # 0 or less keeps all
    top_p: Array
    min_p: Array
    seed: Array  # uint32 [batch, 2]


@jax.tree_util.register_static
@dataclass(frozen=True)
class RunPlan:
    """The sampling features that a run of the decoding loop is compiled for.

    On a GPU, each branch or loop that depends on data waits for the host. A program that has a plan has no such
    branches. A program without a plan branches in each step, and serves all requests.
    """

    sampled: bool = False
    top_k: bool = False
    top_p: bool = False
    penalties: bool = False  # or a bias, or `min_tokens`
    top_logprobs: bool = False

    @classmethod
    def everything(cls) -> "RunPlan":
        return cls(True, True, True, True, True)


def planned_feature(plan: RunPlan | None, feature: str) -> bool | None:
    """Returns the plan's field named `feature`, or None if there is no plan and each step must decide."""
    return None if plan is None else getattr(plan, feature)


def if_needed(is_used: bool | None, needed: Array, work: Callable[[], T], skip: Callable[[], T]) -> T:
    """Runs `work` or `skip`. `is_used` decides at trace time; if it is None, `needed` decides at run time.

    `work` must give the right result even when `needed` is false.
    """
    if is_used is None:
        return jax.lax.cond(needed, work, skip)
    return work() if is_used else skip()


def gumbel_noise(seed: Array, positions: Array, tokens: Array) -> Array:
    """Returns Gumbel noise, [batch, nodes, count], that depends only on the seed, the position and the token.

    `seed` is uint32 [batch, 2], `positions` is [batch, nodes], and `tokens` is [..., count].
    """
    words = seed[:, 0, None, None], seed[:, 1, None, None]
    counters = positions.astype(jnp.uint32)[..., None], tokens.astype(jnp.uint32)
    bits, _ = threefry2x32_p.bind(*jnp.broadcast_arrays(*words, *counters))
    uniform = ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23
    return -jnp.log(-jnp.log(uniform))


def with_masks(logits: Array, masks: Array | None) -> Array:
    """Sets to -inf the logits, [..., vocab], of the tokens whose bits in uint32 [..., words] are 0."""
    if masks is None:
        return logits
    bits = (masks[..., None] >> jnp.arange(32, dtype=jnp.uint32)) & 1 == 1
    return jnp.where(bits.reshape(*masks.shape[:-1], -1)[..., : logits.shape[-1]], logits, -jnp.inf)


def _sum(x: Array, where: Array | bool = True) -> Array:
    return jnp.where(where, x, 0).sum(axis=-1)


def sample(logits: Array, rule: SamplingRule, positions: Array, plan: RunPlan | None = None, add: Sum = _sum) -> Array:
    """Samples the token for each of `positions`, [batch, nodes], from logits of [batch, nodes, vocab]."""
    if plan and not plan.sampled:
        return jnp.argmax(logits, axis=-1).astype(jnp.int32)
    vocab_size = logits.shape[-1]
    greedy = (rule.temperature == 0)[:, None, None]
    temperature = jnp.where(greedy, 1, rule.temperature[:, None, None])
    scores = (logits - logits.max(axis=-1, keepdims=True)) / temperature

    floor = jnp.maximum(_lowest_kept(scores, rule, plan, add), jnp.log(rule.min_p)[:, None, None])

    noise = jnp.where(greedy, 0, gumbel_noise(rule.seed, positions, jnp.arange(vocab_size)))
    return jnp.argmax(jnp.where(scores < floor, -jnp.inf, scores + noise), axis=-1).astype(jnp.int32)


def _lowest_kept(scores: Array, rule: SamplingRule, plan: RunPlan | None, add: Sum) -> Array:
    """The lowest score that top-k, and then top-p, let through."""
    sampled, top_k, top_p = (value[:, None, None] for value in (rule.temperature > 0, rule.top_k, rule.top_p))
    no_floor = jnp.full_like(scores[..., :1], -jnp.inf)

    def floor_where(is_used: bool | None, cuts: Array, search: Callable[[], Array]) -> Array:
        """Returns the threshold that `search` finds for the rows that `cuts` marks, and -inf for the other rows."""
        return if_needed(is_used, cuts.any(), lambda: jnp.where(cuts, search(), no_floor), lambda: no_floor)

    def most_likely() -> Array:
        return _score_reaching(scores, jnp.ones_like(scores), top_k, _sum)  # counts sum exactly in any order

    def nucleus() -> Array:
        weights = jnp.where(scores < top_k_floor, 0, jnp.exp(scores))
        return _score_reaching(scores, weights, top_p * add(weights, True)[..., None], add)

    top_k_floor = floor_where(planned_feature(plan, "top_k"), sampled & (top_k > 0), most_likely)
    return jnp.maximum(top_k_floor, floor_where(planned_feature(plan, "top_p"), sampled & (top_p < 1), nucleus))


def _score_reaching(scores: Array, weights: Array, goal: Array, add: Sum) -> Array:
    """Finds the top-k or top-p threshold: the highest score at which the cumulative weight reaches `goal`.

    The cumulative weight of a score is the sum of `weights` over all the scores at or above it. `goal` is k with
    weights of 1, or the nucleus's mass with weights of exp(score). Returns -inf if the total is less than `goal`.

    Radix select, with no sort. Scores are <= 0, so the bits of |score| order them. Each pass fixes the next
    `_DIGIT_BITS` bits of the threshold, from the most significant bit down.
    """
    magnitude_bits = jnp.abs(scores).view(jnp.uint32)
    digits = jnp.arange(1, 2**_DIGIT_BITS, dtype=jnp.uint32)

    def settle(place: Array, found: Array) -> Array:
        shift = (32 - _DIGIT_BITS * (place + 1)).astype(jnp.uint32)
        is_above_candidate = magnitude_bits[..., None, :] < (found + (digits << shift))[..., None]
        is_short_of_goal = add(weights[..., None, :], is_above_candidate) < goal
        return found + (is_short_of_goal.sum(axis=-1, keepdims=True, dtype=jnp.uint32) << shift)

    found = jax.lax.fori_loop(0, 32 // _DIGIT_BITS, settle, jnp.zeros_like(magnitude_bits[..., :1]))
    return -jnp.minimum(found, jnp.float32(jnp.inf).view(jnp.uint32)).view(jnp.float32)
