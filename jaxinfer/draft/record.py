"""How well a draft model has been doing on a request, beside lookup."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinfer.decode.ledger import trust
from jaxinfer.draft.candidates import Candidates

_FADE = 0.98  # at each step; so a model that was given up is tried again now and then
_PRIOR_MISSES, _PRIOR_RESCUE_RATE = 3.0, 0.65


class Reading(NamedTuple):
    """The first choices at a node that the model read."""

    lookup_token: Array  # -1 if it had none
    model_token: Array
    model_chance: Array

    @classmethod
    def blank(cls, *shape: int) -> "Reading":
        return cls(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32))

    @classmethod
    def of(cls, guesses: Candidates, odds: Candidates) -> "Reading":
        lookup_token = jnp.where(guesses.chances[..., 0] > 0, guesses.tokens[..., 0], -1)
        return cls(lookup_token, odds.tokens[..., 0], odds.chances[..., 0])


class Record(NamedTuple):
    """Running sums over the nodes that the model read and the target accepted. Each is [batch]."""

    readings: Array
    lookup_hits: Array
    model_hits: Array
    expected_hits: Array

    @classmethod
    def blank(cls) -> "Record":
        return cls(*[jnp.float32(0)] * 4)

    @property
    def rescue_rate(self) -> Array:
        """The share of lookup's misses that the model turns into hits."""
        rescues = self.model_hits - self.lookup_hits + _PRIOR_MISSES * _PRIOR_RESCUE_RATE
        return jnp.maximum(rescues, 0) / (self.readings - self.lookup_hits + _PRIOR_MISSES)

    @property
    def trust(self) -> Array:
        return trust(self.model_hits, self.expected_hits)

    def add(self, readings: Reading, choices: Array, counted: Array) -> "Record":
        new = counted, readings.lookup_token == choices, readings.model_token == choices, readings.model_chance
        return Record(*(old * _FADE + jnp.where(counted, x, 0).sum(axis=1) for old, x in zip(self, new, strict=True)))
