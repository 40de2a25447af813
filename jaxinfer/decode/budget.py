"""How much drafting pays.

The aim is tokens a second. So a second is worth the tokens that the batch has lately made in one, and a
tree is as large as leaves its nodes' chances of acceptance furthest above the worth of the time that they add.

In a dense model each node adds more time than the one before. With experts the first nodes add most, as later
ones find theirs already read: a long copy can pay there although no part of it would.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinfer.decode.costs import Costs

_LOWEST_PRICE = 0.02  # growing a node takes a little time too


class Budget(NamedTuple):
    """The terms of one step."""

    prices: Array  # [nodes]: the least chance with which a row's k-th likeliest node can pay; 0 for the root
    trust: Array  # [batch]: accepted guesses, over those that the drafter expected
    tokens_per_s: Array  # the worth of a second
    costs: Costs
    charges: Array  # [nodes]: the worth of the time that the k-th node adds

    @classmethod
    def of(cls, costs: Costs, running: Array, speedup: Array, trust: Array) -> "Budget":
        """`speedup` is each row's, over plain decoding. Every row is taken to grow as large a tree."""
        rows = jnp.maximum(running.sum(), 1)
        seconds = costs.of_verifying(rows * jnp.arange(1, len(costs.verify[1:]) // len(running) + 1))
        tokens_per_s = jnp.sum(speedup, where=running) / seconds[0]
        charges = jnp.pad(jnp.maximum(tokens_per_s * jnp.diff(seconds) / rows, _LOWEST_PRICE), (1, 0))
        onward = jnp.tri(len(charges), dtype=bool).T
        means = jnp.cumsum(charges * onward, axis=1) / jnp.maximum(jnp.cumsum(onward, axis=1), 1)  # [first, last]
        return cls(jnp.min(means, axis=1, where=onward, initial=jnp.inf), trust, tokens_per_s, costs, charges)

    @property
    def nodes(self) -> int:
        """The most nodes that a row's tree may have."""
        return len(self.prices)

    def trusted(self, chances: Array) -> Array:
        """Corrects [batch, ...] chances by each row's record."""
        return chances * self.trust.reshape(-1, *[1] * (chances.ndim - 1))

    def path_chances(self, chances: Array, ancestry: Array) -> Array:
        """From each node's chance given its parent, [batch, nodes], to the trusted chance of its whole path."""
        chances = self.trusted(chances).at[:, 0].set(chances[:, 0])
        return jnp.prod(jnp.where(ancestry, chances[:, None, :], 1), axis=-1) * (chances > 0)

    def price_at(self, ranks: Array) -> Array:
        return self.prices.at[ranks].get(mode="fill", fill_value=jnp.inf)

    def pays(self, path_chances: Array) -> Array:
        """Which nodes are worth verifying. If a node is, so is its parent."""
        ranks = rank(path_chances)
        surplus = path_chances - self.charges.at[ranks].get(mode="fill", fill_value=jnp.inf)
        up_to = ranks[..., None, :] <= ranks[..., :, None]
        totals = jnp.where(up_to, surplus[..., None, :], 0).sum(axis=-1)
        last = jnp.take_along_axis(ranks, totals.argmax(axis=-1, keepdims=True), axis=-1)
        return (ranks <= last) & (path_chances > 0)


def rank(chances: Array) -> Array:
    """Each node's place in its row, from the likeliest. Of equals, the earlier comes first."""
    earlier = jnp.tri(chances.shape[-1], k=-1, dtype=bool)
    mine, theirs = chances[..., :, None], chances[..., None, :]
    return jnp.sum((theirs > mine) | ((theirs == mine) & earlier), axis=-1, dtype=jnp.int32)
