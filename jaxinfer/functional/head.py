"""From the last hidden states to tokens' log-probabilities, a block of logits at a time."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.functional.derivatives import is_zero, jvp_without_zeros
from jaxinfer.models.decoder import output_logits
from jaxinfer.models.model import Model

_LOGITS_AT_ONCE = 2**24
_TOKENS_AT_ONCE = 96  # with fewer, reading the head takes longer than multiplying by it


def token_logprobs(model: Model, hidden: Array, tokens: Array, scored: Array) -> Array:
    """[rows, hidden] -> [rows]: each token's log-probability after its hidden state, or 0 where not `scored`."""
    total = len(tokens)
    blocks = max(-(-total * model.config.vocab_size // _LOGITS_AT_ONCE), total // _TOKENS_AT_ONCE)
    size = -(-total // blocks)
    order = jnp.argsort(~scored, stable=True)  # so that the last blocks can be skipped

    def in_blocks(x: Array) -> Array:
        padding = [(0, -total % size)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x[order], padding).reshape(-1, size, *x.shape[1:])

    # Without the layers' adapters, a model whose head is frozen has no tangents.
    model = replace(model, adapters=model.adapters and model.adapters._replace(layers=()))
    logprobs = _score_blocks(model, in_blocks(hidden), in_blocks(tokens), in_blocks(scored).any(axis=1))
    return jnp.where(scored, logprobs.ravel()[jnp.argsort(order)], 0)


def _score_block(model: Model, hidden: Array, tokens: Array) -> Array:
    scores = output_logits(model, hidden[None], jnp.ones((1, len(tokens)), bool))[0]
    return jnp.take_along_axis(scores, tokens[:, None], axis=1)[:, 0] - jax.nn.logsumexp(scores, axis=1)


def _score_with_remat(model: Model, hidden: Array, tokens: Array, is_needed: Array) -> Array:
    @jax.checkpoint
    def score(block: tuple[Array, Array, Array]) -> Array:
        hidden, tokens, is_needed = block
        return jax.lax.cond(
            is_needed, lambda: _score_block(model, hidden, tokens), lambda: jnp.zeros_like(hidden[:, 0])
        )

    return jax.lax.map(score, (hidden, tokens, is_needed))


_score_blocks = jax.custom_jvp(_score_with_remat)


@functools.partial(_score_blocks.defjvp, symbolic_zeros=True)
def _derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """A token's score depends on its own hidden state alone, so its slope can be taken while its logits are at hand.

    That saves one of the three multiplications by the head, if the head is frozen and on one device.
    """
    model, *blocks = primals
    if not is_zero(tangents[0]) or model.placement.shards > 1:
        return jvp_without_zeros(_score_with_remat, primals, tangents)

    def score_with_slopes(block: list[Array]) -> tuple[Array, Array]:
        hidden, tokens, is_needed = block

        def compute() -> tuple[Array, Array]:
            scores, pull_back = jax.vjp(lambda hidden: _score_block(model, hidden, tokens), hidden)
            return scores, pull_back(jnp.ones_like(scores))[0]

        return jax.lax.cond(is_needed, compute, lambda: (jnp.zeros_like(hidden[:, 0]), jnp.zeros_like(hidden)))

    scores, slopes = jax.lax.map(score_with_slopes, blocks)
    return scores, jnp.sum(slopes * tangents[1], axis=-1)
