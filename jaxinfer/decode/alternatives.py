"""The likeliest tokens at each position, for the rows that ask for them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinfer.defaults import MAX_TOP_LOGPROBS
from jaxinfer.ops.route import Route


class Alternatives(NamedTuple):
    """Position p is kept at p % window, so the host reads them after each run."""

    wanted: Array  # bool [batch]
    tokens: Array  # [batch, window, count], best first
    logprobs: Array

    @staticmethod
    def count(vocab_size: int) -> int:
        return min(MAX_TOP_LOGPROBS, vocab_size)

    def record(self, route: Route, logits: Array, positions: Array, kept: Array) -> tuple["Alternatives", Array]:
        """From [batch, nodes, vocab], where `kept`. Returns each node's log-sum-exp too."""
        (batch, window, count), flat = self.tokens.shape, logits.reshape(kept.size, -1)
        log_total, tokens = route.summarize(flat, count, kept.ravel())
        logprobs = jnp.take_along_axis(flat, tokens, axis=-1, mode="clip") - log_total[:, None]
        slots = jnp.repeat(jnp.arange(batch), kept.shape[1]), jnp.where(kept, positions % window, window).ravel()
        new = self.tokens.at[slots].set(tokens, mode="drop"), self.logprobs.at[slots].set(logprobs, mode="drop")
        return Alternatives(self.wanted, *new), log_total.reshape(kept.shape)
