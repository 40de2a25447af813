"""A batch of sequences as the loop sees them."""

from enum import IntEnum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinfer.cache.paged import pages_for
from jaxinfer.decode.alternatives import Alternatives
from jaxinfer.ops.sampling import RunPlan, SamplingRule


class Status(IntEnum):
    RUNNING = 0
    STOPPED = 1  # on an end token
    AT_LIMIT = 2
    BROKEN = 3  # the logits were not finite


class Penalties(NamedTuple):
    """One value for each row."""

    repetition: Array  # divides the positive logit, or multiplies the negative one, of any token so far; 1 is off
    frequency: Array  # subtracted for each time that a token was generated
    presence: Array  # subtracted once if a token was generated


class Bias(NamedTuple):
    """What is added to the logits of some tokens. Both are [batch, count], and padded with zeros."""

    tokens: Array
    values: Array


class Sequences(NamedTuple):
    """Fields are [batch] unless marked. Those that are None cost nothing."""

    tokens: Array  # [batch, width]: the prompt, then the output
    logprobs: Array  # [batch, width], of the generated tokens, and of a scored prompt
    sources: Array  # int8 [batch, width]: 1 + an index into `Drafter.sources`, or 0 if nothing guessed the token
    page_table: Array  # [batch, pages of a row]: where the row is cached, in the target's pool and in any other
    lengths: Array
    prompt_lengths: Array
    limits: Array  # the length at which a row ends
    status: Array
    steps: Array
    rule: SamplingRule
    penalties: Penalties
    scopes: Array  # uint32 [batch, 2], from `cache_salt`. What one scope teaches a drafter must not serve another
    bias: Bias | None = None
    speculative: Array | None = None  # a row that is not gets a tree of one node
    alternatives: Alternatives | None = None
    scores_prompt: Array | None = None  # it needs `alternatives`
    pauses: Array | None = None  # prefill caches no more tokens than this
    plan: RunPlan | None = None  # static

    @classmethod
    def greedy(cls, tokens: Array, lengths: Array) -> "Sequences":
        """Prompts that run to the end of their buffer, each in pages of its own."""
        batch, width = tokens.shape

        def each(value: float, dtype: type = jnp.float32) -> Array:
            return jnp.full(batch, value, dtype)

        return cls(
            tokens=tokens,
            logprobs=jnp.zeros(tokens.shape, jnp.float32),
            sources=jnp.zeros(tokens.shape, jnp.int8),
            page_table=jnp.arange(batch * pages_for(width), dtype=jnp.int32).reshape(batch, -1),
            lengths=lengths,
            prompt_lengths=jnp.copy(lengths),
            limits=each(width, jnp.int32),
            status=each(Status.RUNNING.value, jnp.int32),
            steps=each(0, jnp.int32),
            rule=SamplingRule(each(0), each(0, jnp.int32), each(1), each(0), jnp.zeros((batch, 2), jnp.uint32)),
            penalties=Penalties(each(1), each(0), each(0)),
            scopes=jnp.zeros((batch, 2), jnp.uint32),
        )

    @property
    def running(self) -> Array:
        return self.status == Status.RUNNING.value

    @property
    def last_tokens(self) -> Array:
        return self.tokens_at(self.lengths[:, None] - 1)[:, 0]

    def before_pause(self, cached: Array, counts: Array) -> Array:
        """How many of `counts` more tokens prefill may cache."""
        return counts if self.pauses is None else jnp.minimum(counts, self.pauses - cached)

    def tokens_at(self, positions: Array) -> Array:
        """[batch, n] -> [batch, n]. A position outside the buffer reads its nearest end."""
        return jnp.take_along_axis(self.tokens, jnp.maximum(positions, 0), axis=1, mode="clip")

    def credit(self, positions: Array, sources: Array, guessed: Array) -> "Sequences":
        """Notes which source guessed the token at each position. All three are [batch, n]."""
        slots = jnp.arange(len(positions))[:, None], jnp.where(guessed, positions, self.tokens.shape[1])
        return self._replace(sources=self.sources.at[slots].set((sources + 1).astype(jnp.int8), mode="drop"))
