"""Guesses at one next token."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Candidates(NamedTuple):
    """Both fields are [..., count]. A chance of zero is an empty place."""

    tokens: Array
    chances: Array

    @classmethod
    def none(cls, *shape: int) -> "Candidates":
        return cls(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32))

    def scaled(self, factor: Array | float) -> "Candidates":
        return self._replace(chances=self.chances * jnp.asarray(factor)[..., None])

    def of_nodes(self, nodes: Array) -> "Candidates":
        """From [batch, room, count], the lists of [batch, n] nodes."""
        return Candidates(*(jnp.take_along_axis(field, nodes[..., None], axis=1, mode="clip") for field in self))

    def best(self, count: int) -> "Candidates":
        chances, order = jax.lax.top_k(self.chances, count)
        return Candidates(jnp.take_along_axis(self.tokens, order, axis=-1, mode="clip"), chances)


def merge(*sources: Candidates) -> Candidates:
    """Joins lists. A token that several name gets the sum of its chances, at its first place."""
    tokens, chances = (jnp.concatenate(parts, axis=-1) for parts in zip(*sources, strict=True))
    same = tokens[..., :, None] == tokens[..., None, :]
    repeated = jnp.tril(same, k=-1).any(axis=-1)
    return Candidates(tokens, jnp.where(repeated, 0, jnp.where(same, chances[..., None, :], 0).sum(axis=-1)))
