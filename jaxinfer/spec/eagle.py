"""Drafting with EAGLE-3 or an MTP head; see `passes`. A node is expanded in a later pass than its parent.

The cache pairs the target's states at each token with the token after it, so the root has been expanded already.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.decode.budget import Budget
from jaxinfer.decode.drafter import DraftState, Proposal, Seen
from jaxinfer.decode.sequences import Sequences
from jaxinfer.decode.verify import Tree, Verdict
from jaxinfer.models.layer import Nodes
from jaxinfer.models.speculator import run_eagle
from jaxinfer.spec.candidates import Candidates, blend
from jaxinfer.spec.hidden_state import HiddenStateDrafter, with_latest
from jaxinfer.spec.passes import DraftPasses, FirstChoices, of_nodes, tree_capacity
from jaxinfer.spec.tree_builder import TreeBuilder


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class EagleDrafter(HiddenStateDrafter):
    """An EAGLE-3 drafter or an MTP head, which predicts one token per pass, merged with lookup."""

    def absorb(self, state: DraftState, seen: Seen) -> DraftState:
        net = self.net
        cache = state.own_cache
        nodes = Nodes.chain(cache.lengths, seen.kept)
        embedded = net.embed(self.target, jnp.where(seen.kept, seen.following, 0))
        outputs, entries = run_eagle(net, net.fuse_taps(seen.states, seen.kept), embedded, nodes, cache)
        return with_latest(state._replace(cache=cache.commit(net.body.route, entries, seen.kept)), outputs, seen.kept)

    def propose(self, state: DraftState, sequences: Sequences, budget: Budget) -> tuple[Proposal, DraftState]:
        if budget.nodes == 1:
            return Proposal.chain(sequences.tokens[:, :0], 0.0), state
        budget = self.with_own_costs(budget)
        tables = state.shared
        cache = state.own_cache
        latest, hit_counts = state.rows
        rows = jnp.arange(len(latest))[:, None]
        capacity = tree_capacity(budget)

        def score(hidden: Array, live: Array, depths: Array, guesses: Candidates) -> tuple[Candidates, FirstChoices]:
            draft_candidates = self.draft_candidates(hidden, live, sequences, sequences.lengths[:, None] + depths)
            candidates_with_trust = blend(draft_candidates.scaled(hit_counts.trust[:, None]), guesses)
            return candidates_with_trust, FirstChoices.of(guesses, blend(draft_candidates, guesses))

        def is_read(passes: DraftPasses) -> Array:
            return (passes.offsets.of_nodes >= 0).at[:, 0].set(True)

        def next_nodes(passes: DraftPasses) -> Array:
            was_read = is_read(passes)
            return passes.next_nodes(~was_read & of_nodes(was_read, passes.builder.nodes.parents), hit_counts, budget)

        def read_and_grow(carry: tuple[DraftPasses, Array, Array]) -> tuple[DraftPasses, Array, Array]:
            passes, outputs, wanted = carry
            layout = passes.lay_out(wanted, budget)
            nodes = passes.builder.nodes
            tokens, parents = of_nodes((nodes.tokens, nodes.parents), layout.nodes)
            parent_states = self.net.feedback_states(outputs[rows, parents], layout.is_node)
            embedded = self.net.embed(self.target, tokens)
            hidden, entries = run_eagle(
                self.net, parent_states, embedded, layout.after(cache.lengths), cache, passes.pending
            )
            scores = score(hidden, layout.is_node, layout.mask.sum(axis=-1), nodes.candidates.of_nodes(layout.nodes))
            passes = passes.after(layout, entries, *scores, budget)
            passes = passes._replace(builder=tables.grow(passes.builder, sequences, budget, budget.pass_nodes))
            return passes, layout.update(outputs, hidden), next_nodes(passes)

        builder = TreeBuilder.from_roots(tables, sequences, capacity)
        roots = jnp.zeros_like(rows)
        passes = DraftPasses.before_first_pass(builder, cache.layout, budget, roots[:, 0], jnp.float32(0))
        scores = score(latest[:, None], sequences.running[:, None], roots, builder.nodes.candidates.of_nodes(roots))
        candidates, first_choices = jax.tree.map(
            lambda all_, root: all_.at[:, :1].set(root), (builder.nodes.candidates, passes.first_choices), scores
        )
        builder = tables.grow(builder.revise(candidates, budget), sequences, budget, budget.nodes - 1)
        passes = passes._replace(builder=builder, first_choices=first_choices)

        outputs = jnp.broadcast_to(latest[:, None], (len(latest), capacity, latest.shape[-1]))
        start = passes, outputs, next_nodes(passes)
        passes, _, _ = jax.lax.while_loop(lambda carry: carry[2].any(), read_and_grow, start)
        proposal, indices = passes.best(is_read(passes), budget.nodes)
        return proposal, state._replace(step=of_nodes((passes.first_choices, is_read(passes)), indices))

    def observe(self, state: DraftState, sequences: Sequences, tree: Tree, verdict: Verdict) -> DraftState:
        hit_counts = state.rows.hit_counts
        if state.step is not None:
            first_choices, was_read = state.step
            hit_counts = hit_counts.add(first_choices, verdict.choices, verdict.path & was_read)
        return self.learn(state, sequences, tree, verdict, hit_counts)
