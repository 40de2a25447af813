"""Drafting with a network that predicts several positions in one pass, such as DFlash.

Every node at a depth gets the candidates for the next position, blended with what lookup finds for that node's own
path. The pass is skipped where it would cost more than it gains.
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.decode.budget import Budget
from jaxinfer.decode.drafter import DraftState, Proposal, Seen
from jaxinfer.decode.sequences import Sequences
from jaxinfer.decode.verify import Tree, Verdict
from jaxinfer.models.speculator import cache_context, initial_block_states, run_block
from jaxinfer.spec.candidates import GUESSES, Candidates, blend
from jaxinfer.spec.hidden_state import HiddenStateDrafter, with_latest
from jaxinfer.spec.passes import FirstChoices
from jaxinfer.spec.tree_builder import CandidateSource, PathEnd, TreeBuilder

_OFF_PATH_FACTOR = 0.5  # scales a position's probabilities if the token before was not the block's first choice
_TOKENS_PER_CORRECTION = 2.0  # a right first guess lets the later guesses be accepted too


@dataclass(frozen=True)
class _BlockCandidates(CandidateSource):
    """The `CandidateSource` that blends a block's predictions with lookup's."""

    lookup: CandidateSource
    draft_candidates: Candidates  # [batch, guesses, GUESSES]

    def guess(self, sequences: Sequences, path_end: PathEnd) -> Candidates:
        rows = jnp.arange(len(path_end.depth))
        block_length = self.draft_candidates.tokens.shape[1]
        index = jnp.minimum(path_end.depth, block_length - 1)
        is_on_path = (path_end.depth == 0) | (path_end.token == self.draft_candidates.tokens[rows, index - 1, 0])
        at_depth = Candidates(*(field[rows, index] for field in self.draft_candidates))
        at_depth = at_depth.scaled(jnp.where(is_on_path, 1, _OFF_PATH_FACTOR) * (path_end.depth < block_length))
        return blend(at_depth, self.lookup.guess(sequences, path_end))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class BlockDrafter(HiddenStateDrafter):
    """A trained drafter that predicts the next few tokens in one pass, merged with lookup."""

    guesses: int = field(metadata={"static": True})
    mask_token: int | None = field(default=None, metadata={"static": True})  # DFlash's, if `net.lead` is None

    def absorb(self, state: DraftState, seen: Seen) -> DraftState:
        context, cache = cache_context(self.net, seen.states, seen.kept, state.own_cache)
        return with_latest(state._replace(cache=cache), context, seen.kept)

    def outputs(self, state: DraftState, roots: Array, live: Array) -> Array:
        """Runs the network on one block. Returns [batch, guesses, hidden], for the positions after the roots."""
        if self.mask_token is None:
            x = initial_block_states(self.net, state.rows.latest, self.net.embed(self.target, roots), live)
        else:
            block = jnp.full((len(roots), 1 + self.guesses), self.mask_token).at[:, 0].set(roots)
            x = self.net.embed(self.target, block)
        return run_block(self.net, x, live, state.own_cache)[:, -self.guesses :]

    def propose(self, state: DraftState, sequences: Sequences, budget: Budget) -> tuple[Proposal, DraftState]:
        if budget.nodes == 1:
            return Proposal.chain(sequences.tokens[:, :0], 0.0), state
        budget = self.with_own_costs(budget)
        hit_counts = state.rows.hit_counts
        path_end = PathEnd.of_roots(sequences)
        lookup = state.shared.guess(sequences, path_end)

        expected_gain = _TOKENS_PER_CORRECTION * budget.trusted((1 - lookup.chances[:, 0]) * hit_counts.correction_rate)
        live = sequences.running & (expected_gain > 0)
        seconds = budget.costs.of_drafting(live.sum() * self.guesses)
        live &= jnp.sum(expected_gain, where=live) > budget.tokens_per_s * seconds
        shape = len(live), self.guesses

        def run_network() -> Candidates:
            hidden = self.outputs(state, sequences.last_tokens, live)
            positions = sequences.lengths[:, None] + jnp.arange(self.guesses)
            return self.draft_candidates(hidden, jnp.broadcast_to(live[:, None], shape), sequences, positions)

        draft_candidates = jax.lax.cond(live.any(), run_network, lambda: Candidates.none(*shape, GUESSES))
        source = _BlockCandidates(state.shared, draft_candidates.scaled(hit_counts.trust[:, None]))
        builder = TreeBuilder.from_roots(source, sequences, budget.nodes, path_end)
        nodes = source.grow(builder, sequences, budget, budget.nodes - 1).nodes

        proposed = source.draft_candidates.of_nodes(jnp.maximum(nodes.ancestry.sum(axis=-1) - 2, 0))
        network_chances = jnp.sum(proposed.chances, axis=-1, where=proposed.tokens == nodes.tokens[..., None])
        sources = (2 * network_chances > nodes.chances).astype(jnp.int32)
        first_choices = FirstChoices.of(lookup, blend(Candidates(*(field[:, 0] for field in draft_candidates)), lookup))
        proposal = Proposal(nodes.tokens, nodes.parents, nodes.chances, sources, seconds * live.any())
        return proposal, state._replace(step=(first_choices, live))

    def observe(self, state: DraftState, sequences: Sequences, tree: Tree, verdict: Verdict) -> DraftState:
        hit_counts = state.rows.hit_counts
        if state.step is not None:
            first_choices, live = jax.tree.map(lambda field: field[:, None], state.step)
            hit_counts = hit_counts.add(first_choices, verdict.choices[:, :1], live)
        return self.learn(state, sequences, tree, verdict, hit_counts)
