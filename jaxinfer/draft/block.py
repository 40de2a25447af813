"""A block drafter and lookup, growing one tree.

One pass gives odds for each of the next few places. Every node at a depth is offered those of the next place,
blended with what lookup finds for that node's own path. The pass is skipped where it would not pay.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.decode.budget import Budget
from jaxinfer.decode.drafter import DraftState, Proposal, Seen
from jaxinfer.decode.sequences import Sequences
from jaxinfer.decode.tree import Tree
from jaxinfer.decode.verify import Verdict
from jaxinfer.draft.candidates import Candidates
from jaxinfer.draft.growth import Growth
from jaxinfer.draft.guesses import GUESSES, Guesser, Tip
from jaxinfer.draft.odds import blend
from jaxinfer.draft.record import Reading
from jaxinfer.draft.rider import Rider, with_latest
from jaxinfer.models.speculator import open_block, remember, run_block

_ASTRAY = 0.5  # scales a place's odds after a token that was not the first choice for the place before
_TOKENS_PER_RESCUE = 2.0  # a right first guess opens the way for the others


class _Places(NamedTuple):
    """A `Guesser`."""

    lookup: Guesser
    odds: Candidates  # [batch, guesses, GUESSES]

    def guess(self, sequences: Sequences, tip: Tip) -> Candidates:
        rows, places = jnp.arange(len(tip.depth)), self.odds.tokens.shape[1]
        at = jnp.minimum(tip.depth, places - 1)
        as_expected = (tip.depth == 0) | (tip.token == self.odds.tokens[rows, at - 1, 0])
        own = Candidates(*(field[rows, at] for field in self.odds))
        own = own.scaled(jnp.where(as_expected, 1, _ASTRAY) * (tip.depth < places))
        return blend(own, self.lookup.guess(sequences, tip))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class BlockDrafter(Rider):
    guesses: int = field(metadata={"static": True})
    mask_token: int | None = field(default=None, metadata={"static": True})  # DFlash's, where there is no lead

    def absorb(self, state: DraftState, seen: Seen) -> DraftState:
        context, cache = remember(self.net, seen.states, seen.kept, state.own_cache)
        return with_latest(state._replace(cache=cache), context, seen.kept)

    def outputs(self, state: DraftState, roots: Array, live: Array) -> Array:
        """[batch, guesses, hidden], for the tokens after the roots."""
        if self.mask_token is None:
            x = open_block(self.net, state.rows.latest, self.net.embed(self.target, roots), live)
        else:
            block = jnp.full((len(roots), 1 + self.guesses), self.mask_token).at[:, 0].set(roots)
            x = self.net.embed(self.target, block)
        return run_block(self.net, x, live, state.own_cache)[:, -self.guesses :]

    def propose(self, state: DraftState, sequences: Sequences, budget: Budget) -> tuple[Proposal, DraftState]:
        if budget.nodes == 1:
            return Proposal.chain(sequences.tokens[:, :0], 0.0), state
        budget, record, tip = self.with_own_costs(budget), state.rows.record, Tip.of_roots(sequences)
        lookup = state.shared.guess(sequences, tip)

        hoped = _TOKENS_PER_RESCUE * budget.trusted((1 - lookup.chances[:, 0]) * record.rescue_rate)
        live = sequences.running & (hoped > 0)
        seconds = budget.costs.of_drafting(live.sum() * self.guesses)
        live &= jnp.sum(hoped, where=live) > budget.tokens_per_s * seconds
        shape = len(live), self.guesses

        def read() -> Candidates:
            hidden = self.outputs(state, sequences.last_tokens, live)
            positions = sequences.lengths[:, None] + jnp.arange(self.guesses)
            return self.odds(hidden, jnp.broadcast_to(live[:, None], shape), sequences, positions)

        odds = jax.lax.cond(live.any(), read, lambda: Candidates.none(*shape, GUESSES))
        places = _Places(state.shared, odds.scaled(record.trust[:, None]))
        nodes = Growth.from_roots(places, sequences, budget.nodes, tip).grow(places, sequences, budget).nodes

        offered = places.odds.of_nodes(jnp.maximum(nodes.ancestry.sum(axis=-1) - 2, 0))
        own_chances = jnp.sum(offered.chances, axis=-1, where=offered.tokens == nodes.tokens[..., None])
        sources = (2 * own_chances > nodes.chances).astype(jnp.int32)
        first = Reading.of(lookup, blend(Candidates(*(field[:, 0] for field in odds)), lookup))
        proposal = Proposal(nodes.tokens, nodes.parents, nodes.chances, sources, seconds * live.any())
        return proposal, state._replace(step=(first, live))

    def observe(self, state: DraftState, sequences: Sequences, tree: Tree, verdict: Verdict) -> DraftState:
        record = state.rows.record
        if state.step is not None:
            first, live = jax.tree.map(lambda field: field[:, None], state.step)
            record = record.add(first, verdict.choices[:, :1], live)
        return self.learn(state, sequences, tree, verdict, record)
