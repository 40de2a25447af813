"""How much drafting pays.

The aim is tokens a second. So a second is worth the tokens that the batch has lately made in one, and a
node pays when its chance of acceptance exceeds the worth of the time that it adds to the step.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.decode.costs import Costs

_LOWEST_PRICE = 0.02  # growing a node takes a little time too


class Budget(NamedTuple):
    """The terms of one step."""

    prices: Array  # [nodes]: the chance of acceptance that a row's k-th likeliest node needs; 0 for the root
    trust: Array  # [batch]: accepted guesses, over those that the drafter expected
    tokens_per_s: Array  # the worth of a second
    costs: Costs

    @classmethod
    def of(cls, costs: Costs, running: Array, speedup: Array, trust: Array) -> "Budget":
        """`speedup` is each row's, over plain decoding. Every row is taken to grow as large a tree."""
        rows = jnp.maximum(running.sum(), 1)
        seconds = costs.of_verifying(rows * jnp.arange(1, len(costs.verify[1:]) // len(running) + 1))
        tokens_per_s = jnp.sum(speedup, where=running) / seconds[0]
        prices = jnp.maximum(tokens_per_s * jnp.diff(seconds) / rows, _LOWEST_PRICE)
        return cls(jax.lax.cummax(jnp.pad(prices, (1, 0))), trust, tokens_per_s, costs)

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
        return path_chances > self.price_at(rank(path_chances))


def rank(chances: Array) -> Array:
    """Each node's place in its row, from the likeliest. Of equals, the earlier comes first."""
    earlier = jnp.tri(chances.shape[-1], k=-1, dtype=bool)
    mine, theirs = chances[..., :, None], chances[..., None, :]
    return jnp.sum((theirs > mine) | ((theirs == mine) & earlier), axis=-1, dtype=jnp.int32)
