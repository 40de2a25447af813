"""Statistics of speculative decoding."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxinfer.decode.budget import MAX_NODES, Costs
from jaxinfer.decode.verify import Tree, Verdict

_DECAY = 0.97  # of the running sums, at each step
# Pseudo-counts. Each running ratio starts at its prior, and returns to the prior as real evidence decays.
_PRIOR_STEPS = 3.0
_PRIOR_SPEEDUP = 1.5
_PRIOR_HITS = 3.0
_TRUST_MARGIN = 1.15  # a good drafter has runs of bad luck


def trust(hits: Array, expected_hits: Array) -> Array:
    """The factor, at most 1, that scales a drafter's probabilities down if it has had fewer hits than it predicted."""
    return jnp.minimum(_TRUST_MARGIN * (hits + _PRIOR_HITS) / (expected_hits + _PRIOR_HITS), 1)


class SpeculationStats(NamedTuple):
    """How well drafting has gone for each request: running sums that size its trees, and totals for `Stats`."""

    # Running sums.
    tokens: Array
    plain_steps: Array  # the time taken, in steps without a drafter
    hits: Array  # right guesses
    expected_hits: Array
    # Totals.
    offered: Array  # [batch, depth]: steps that verified a guess at depth 1, 2, ... below an accepted node
    accepted: Array  # [batch, depth]
    draft_s: Array
    verify_s: Array

    @classmethod
    def new_row(cls) -> "SpeculationStats":
        """A new request's statistics: on the host, and without the batch axis."""
        zero: Any = np.float32(0)
        by_depth: Any = np.zeros(MAX_NODES - 1, np.int32)
        return cls(zero, zero, zero, zero, by_depth, by_depth, zero, zero)

    @property
    def speedup(self) -> Array:
        return jnp.maximum((self.tokens + _PRIOR_STEPS * _PRIOR_SPEEDUP) / (self.plain_steps + _PRIOR_STEPS), 1)

    @property
    def trust(self) -> Array:
        return trust(self.hits, self.expected_hits)

    def record(
        self, tree: Tree, depths: Array, chances: Array, verdict: Verdict, costs: Costs, draft_s: ArrayLike
    ) -> "SpeculationStats":
        """Adds a step. A guess below an accepted node counts toward trust even if it was not verified."""
        running = tree.live[:, 0]
        parent_accepted = jnp.take_along_axis(verdict.path, tree.parents, axis=1).at[:, 0].set(False) & (chances > 0)
        is_hit = parent_accepted & (tree.tokens == jnp.take_along_axis(verdict.choices, tree.parents, axis=1))
        verify_s = costs.of_verifying(tree.live.sum())

        def decayed(sums: Array, new: ArrayLike) -> Array:
            return jnp.where(running, sums * _DECAY + new, sums)

        def by_depth(nodes: Array) -> Array:
            return jnp.any(nodes[..., None] & (depths[..., None] == jnp.arange(1, MAX_NODES)), axis=1)

        return SpeculationStats(
            tokens=decayed(self.tokens, verdict.path.sum(axis=1)),
            plain_steps=decayed(self.plain_steps, (verify_s + draft_s) / costs.of_verifying(running.sum())),
            hits=decayed(self.hits, is_hit.sum(axis=1)),
            expected_hits=decayed(self.expected_hits, jnp.sum(chances, axis=1, where=parent_accepted)),
            offered=self.offered + by_depth(parent_accepted & tree.live),
            accepted=self.accepted + by_depth(is_hit & tree.live),
            draft_s=self.draft_s + running * draft_s,
            verify_s=self.verify_s + running * verify_s,
        )
