"""The reference for a mixture of experts. There is no capacity limit, so no token is dropped."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class ExpertPicks(NamedTuple):
    """The router's result: the experts that each row goes to, and their weights."""

    experts: Array  # int32 [rows, picks], distinct in a row; a negative one is skipped
    weights: Array  # [rows, picks]
    total: int  # the experts to pick from


def pick(logits: Array, picks: int, normalized: bool, live: Array) -> ExpertPicks:
    """The weights are a softmax over the picks if `normalized`, or else over all the experts."""
    best, experts = jax.lax.top_k(logits, picks)
    weights = jnp.exp(best - jax.nn.logsumexp(best if normalized else logits, axis=-1, keepdims=True))
    return ExpertPicks(jnp.where(live[:, None], experts, -1), weights, logits.shape[-1])


def each_expert(x: Array, picks: ExpertPicks, outputs: int, multiply: Callable[[Array, Array], Array]) -> Array:
    """Calls multiply(expert, [rows, inputs]) for each picked expert. `Route.grouped_linear` has the shapes."""
    x = x.reshape(len(picks.experts), -1, x.shape[-1])

    def add_expert(expert: Array, y: Array) -> Array:
        picked = picks.experts == expert

        def with_expert() -> Array:
            inputs = jnp.take_along_axis(x, picked.argmax(axis=1)[:, None, None], axis=1, mode="clip")[:, 0]
            return jnp.where(picked[..., None], multiply(expert, inputs)[:, None], y)

        return jax.lax.cond(picked.any(), with_expert, lambda: y)

    y = jax.lax.fori_loop(0, picks.total, add_expert, jnp.zeros((*picks.experts.shape, outputs), jnp.float32))
    return y.reshape(-1, outputs)


def mix(outputs: Array, picks: ExpertPicks) -> Array:
    weighted = outputs.reshape(*picks.experts.shape, -1) * picks.weights[..., None]
    return jnp.sum(weighted, axis=1, where=picks.experts[..., None] >= 0)
