"""A batch of sequences as the loop sees them."""

from enum import IntEnum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinfer.ops.sampling import SamplingRule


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


class Sequences(NamedTuple):
    """Fields are [batch] unless marked."""

    tokens: Array  # [batch, width]: the prompt, then the output
    logprobs: Array  # [batch, width], of the generated tokens
    lengths: Array
    prompt_lengths: Array
    limits: Array  # the length at which a row ends
    status: Array
    steps: Array
    rule: SamplingRule
    penalties: Penalties

    @property
    def running(self) -> Array:
        return self.status == Status.RUNNING.value

    @property
    def last_tokens(self) -> Array:
        return self.tokens_at(self.lengths[:, None] - 1)[:, 0]

    def tokens_at(self, positions: Array) -> Array:
        """[batch, n] -> [batch, n]. A position outside the buffer reads its nearest end."""
        return jnp.take_along_axis(self.tokens, jnp.maximum(positions, 0), axis=1, mode="clip")
