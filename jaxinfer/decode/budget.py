"""Sizes each step's draft tree for the most tokens per second.

A step takes the size n that maximises `expected_accepted(n) - rate * step_time(n)`, where `rate` is the batch's recent
tokens per second. In a dense model each node adds more time than the one before. With experts the first nodes add most,
as later nodes find their experts already read, so a long chain can be worth verifying when no part of it is.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.models.model import Model

MAX_NODES = 16  # in a row's tree
_CATCH_UP_TOKENS = 32  # in a pass of a draft model that lags, over the whole batch
_BATCH_NODES = 64  # that the rows' trees share, unless each would then be too small
_MOST_BATCH_NODES = 512
_MAX_DRAFT_PASS_NODES = 8
_NOMINAL_BYTES_PER_S = 3e10

_NEVER = 1e3  # a threshold that no probability reaches
_LOWEST_THRESHOLD = 0.02  # growing a node takes a little time too


def tree_nodes(batch: int, fewest: int = 1) -> int:
    """The most nodes in each row's tree, for that batch size. Only a huge batch gets fewer than `fewest`."""
    return max(1, min(MAX_NODES, _BATCH_NODES // batch), min(fewest, _MOST_BATCH_NODES // batch))


def draft_pass_nodes(nodes_in_tree: int) -> int:
    """The most nodes of each row in one pass of a draft model."""
    return min(_MAX_DRAFT_PASS_NODES, nodes_in_tree)


def catch_up_chunk(batch: int, tokens: int = _CATCH_UP_TOKENS) -> int:
    """The tokens of each row in one pass of a draft model that lags."""
    return max(_MAX_DRAFT_PASS_NODES, tokens // batch)


class Costs(NamedTuple):
    """The seconds that a pass of the target, and of a draft model, takes for each number of nodes in the batch."""

    verify: Array | np.ndarray
    draft: Array | np.ndarray  # zeros without a draft model

    @classmethod
    def assumed(cls, target: Model, small: Model | None, batch: int) -> "Costs":
        """Estimates the costs from the models' sizes, where nothing can be timed. Only their ratios mean anything."""
        nodes = np.arange(batch * tree_nodes(batch, target.route.traits.fewest_tree_nodes) + 1)

        def roofline(model: Model) -> np.ndarray:
            def passes(read: np.ndarray | float, rows: np.ndarray) -> np.ndarray:
                return np.maximum(read, rows / model.route.traits.free_rows) + 0.1 * rows / model.route.traits.free_rows

            size = model.dense_bytes * passes(1, nodes)
            if experts := model.config.experts:
                read = experts.fraction_read(np.maximum(nodes, 1))
                size += model.expert_bytes * passes(read, nodes * experts.fraction_read(1))
            return (size / _NOMINAL_BYTES_PER_S).astype(np.float32)

        return cls(roofline(target), roofline(small) if small else np.zeros(len(nodes), np.float32))

    @classmethod
    def plain(cls, batch: int, seconds: float = 1.0) -> "Costs":
        """The costs of plain decoding, whose trees hold only their roots."""
        return cls(np.full(batch + 1, seconds, np.float32), np.zeros(batch + 1, np.float32))

    def tree_nodes(self, batch: int) -> int:
        """The most nodes in each row's tree."""
        return (len(self.verify) - 1) // batch

    def of_verifying(self, nodes: Array) -> Array:
        return jnp.take(self.verify, nodes, mode="clip")

    def of_drafting(self, nodes: Array) -> Array:
        """The seconds of a draft pass over that many nodes. Past the curve's end, extrapolates at the last slope."""
        beyond = jnp.maximum(nodes + 1 - len(self.draft), 0)
        return jnp.take(self.draft, nodes, mode="clip") + beyond * (self.draft[-1] - self.draft[-2])


def expected_speedup(costs: Costs, acceptance: float) -> float:
    """The expected speedup over plain decoding, for one row that drafts a chain of the best length.

    Each draft token is assumed to be accepted with probability `acceptance`.
    """
    guesses = np.arange(len(costs.verify) - 1)
    tokens = np.cumsum(acceptance**guesses)
    return float(np.max(tokens * costs.verify[1] / (costs.verify[1:] + guesses * costs.draft[1])))


class Budget(NamedTuple):
    """The threshold for each node of this step's tree. Drafters grow trees by it, and the loop prunes trees by it."""

    prices: Array  # [nodes]: the acceptance probability that a row's k-th likeliest node must exceed; 0 for the root
    trust: Array  # [batch]: accepted guesses / the accepted guesses that the drafter's probabilities predicted
    tokens_per_s: Array  # the batch's recent throughput
    costs: Costs
    marginal_costs: Array  # [nodes]: tokens_per_s * the seconds that the k-th node adds
    # A Python value. If set, a loop with a fixed count is faster than a loop that tests a condition.
    loops_wait_for_host: bool = False

    @classmethod
    def of(cls, costs: Costs, running: Array, speedup: Array, trust: Array) -> "Budget":
        """Computes a step's thresholds, assuming that all rows grow trees of one size.

        `speedup` is each row's recent speedup over plain decoding. The k-th node's threshold is the lowest mean
        marginal cost of any run of nodes that starts at k.
        """
        rows = jnp.maximum(running.sum(), 1)
        seconds = costs.of_verifying(rows * jnp.arange(1, costs.tree_nodes(len(running)) + 1))
        tokens_per_s = jnp.sum(speedup, where=running) / seconds[0]
        marginal_costs = jnp.pad(jnp.maximum(tokens_per_s * jnp.diff(seconds) / rows, _LOWEST_THRESHOLD), (1, 0))
        in_run = jnp.tri(len(marginal_costs), dtype=bool).T
        counts = jnp.maximum(jnp.cumsum(in_run, axis=1), 1)
        means = jnp.cumsum(marginal_costs * in_run, axis=1) / counts  # [first, last]
        return cls(jnp.min(means, axis=1, where=in_run, initial=jnp.inf), trust, tokens_per_s, costs, marginal_costs)

    @property
    def nodes(self) -> int:
        """The most nodes that a row's tree may have."""
        return len(self.prices)

    @property
    def pass_nodes(self) -> int:
        return draft_pass_nodes(self.nodes)

    def after(self, nodes: Array) -> "Budget":
        """Returns the budget for a tree that hangs below `nodes` other nodes."""
        ranks = jnp.arange(self.nodes)
        prices, marginal_costs = (
            jnp.where(ranks > 0, values.at[ranks + nodes].get(mode="fill", fill_value=_NEVER), 0)
            for values in (self.prices, self.marginal_costs)
        )
        return self._replace(prices=prices, marginal_costs=marginal_costs)

    def trusted(self, chances: Array) -> Array:
        """Scales [batch, ...] acceptance probabilities by each row's `trust`."""
        return chances * self.trust.reshape(-1, *[1] * (chances.ndim - 1))

    def path_chances(self, chances: Array, ancestry: Array) -> Array:
        """From each node's acceptance probability given its parent, [batch, nodes], to that of its whole path."""
        chances = self.trusted(chances).at[:, 0].set(chances[:, 0])
        return jnp.prod(jnp.where(ancestry, chances[:, None, :], 1), axis=-1) * (chances > 0)

    def threshold_at(self, ranks: Array) -> Array:
        return self.prices.at[ranks].get(mode="fill", fill_value=jnp.inf)

    def select(self, path_chances: Array) -> Array:
        """Returns a mask of the nodes to verify. If a node is selected, so is its parent."""
        ranks = rank(path_chances)
        surplus = path_chances - self.marginal_costs.at[ranks].get(mode="fill", fill_value=jnp.inf)
        ranked_up_to = ranks[..., None, :] <= ranks[..., :, None]
        totals = jnp.where(ranked_up_to, surplus[..., None, :], 0).sum(axis=-1)
        last_rank = jnp.take_along_axis(ranks, totals.argmax(axis=-1, keepdims=True), axis=-1)
        return (ranks <= last_rank) & (path_chances > 0)


def rank(chances: Array) -> Array:
    """Each node's rank in its row, 0 for the likeliest. In a tie, the earlier node ranks first."""
    earlier = jnp.tri(chances.shape[-1], k=-1, dtype=bool)
    own_chances = chances[..., :, None]
    other_chances = chances[..., None, :]
    return jnp.sum((other_chances > own_chances) | ((other_chances == own_chances) & earlier), axis=-1, dtype=jnp.int32)
