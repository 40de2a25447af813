"""Trees of draft tokens."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Tree(NamedTuple):
    """Each row's last token and the guesses after it, [batch, nodes]. Node 0 is the root; parents precede children."""

    tokens: Array
    parents: Array
    live: Array  # False for padding; a live node's parent is live

    @classmethod
    def root(cls, tokens: Array) -> "Tree":
        """The tree of plain decoding, from [batch] tokens."""
        column = tokens[:, None]
        return cls(column, jnp.zeros_like(column), jnp.ones_like(column, bool))

    def ancestry(self) -> Array:
        """bool [batch, nodes, nodes]: whether j is i or an ancestor of i. Empty for a dead i."""
        nodes = self.tokens.shape[1]
        mask, jump = jnp.broadcast_to(jnp.eye(nodes, dtype=bool), (*self.tokens.shape, nodes)), self.parents
        for _ in range((nodes - 1).bit_length()):  # each round doubles the reach
            mask |= jnp.take_along_axis(mask, jump[..., None], axis=1, mode="clip")
            jump = jnp.take_along_axis(jump, jump, axis=1, mode="clip")
        return mask & self.live[..., None]

    def accepted(self, choices: Array, ancestry: Array) -> Array:
        """The path from the root along which each node is the token that the target chose at its parent."""
        index = jnp.arange(self.tokens.shape[1])
        guessed = self.live & (index > 0) & (self.tokens == jnp.take_along_axis(choices, self.parents, axis=1))
        # If a drafter proposes a token twice under one parent, the first is taken.
        earlier_sibling = (self.parents[:, :, None] == self.parents[:, None, :]) & (index[:, None] > index)
        right = (index == 0) | (guessed & ~jnp.any(earlier_sibling & guessed[:, None, :], axis=-1))
        return self.live & jnp.all(right[:, None, :] | ~ancestry, axis=-1)
