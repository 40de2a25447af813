"""EAGLE-3 and lookup, growing one tree; see `passes`. A node can be read only in a pass after its parent's.

The cache pairs the target's states at each token with the token after it. So the root has been read already.
"""

from dataclasses import dataclass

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
from jaxinfer.draft.odds import blend
from jaxinfer.draft.passes import Passes, of_nodes, room_for
from jaxinfer.draft.record import Reading
from jaxinfer.draft.rider import Rider, with_latest
from jaxinfer.models.speculator import in_order, run_eagle


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class EagleDrafter(Rider):
    def absorb(self, state: DraftState, seen: Seen) -> DraftState:
        net, cache, mask = self.net, state.own_cache, in_order(seen.kept)
        embedded = net.embed(self.target, jnp.where(seen.kept, seen.following, 0))
        outputs, entries = run_eagle(net, net.fused(seen.states, seen.kept), embedded, mask, cache)
        return with_latest(state._replace(cache=cache.commit(net.body.route, entries, seen.kept)), outputs, seen.kept)

    def propose(self, state: DraftState, sequences: Sequences, budget: Budget) -> tuple[Proposal, DraftState]:
        if budget.nodes == 1:
            return Proposal.chain(sequences.tokens[:, :0], 0.0), state
        budget, tables, (latest, record), cache = self.with_own_costs(budget), state.shared, state.rows, state.own_cache
        rows, room = jnp.arange(len(latest))[:, None], room_for(len(latest), budget)

        def weigh(hidden: Array, live: Array, depths: Array, guesses: Candidates) -> tuple[Candidates, Reading]:
            odds = self.odds(hidden, live, sequences, sequences.lengths[:, None] + depths)
            return blend(odds.scaled(record.trust[:, None]), guesses), Reading.of(guesses, blend(odds, guesses))

        def is_read(work: Passes) -> Array:
            return (work.slots.of_nodes >= 0).at[:, 0].set(True)

        def next_nodes(work: Passes) -> Array:
            read = is_read(work)
            return work.next_nodes(~read & of_nodes(read, work.growth.nodes.parents), record, budget)

        def read_and_grow(carry: tuple[Passes, Array, Array]) -> tuple[Passes, Array, Array]:
            work, outputs, wanted = carry
            seats, nodes = work.seat(wanted), work.growth.nodes
            tokens, parents = of_nodes((nodes.tokens, nodes.parents), seats.nodes)
            embedded = self.net.embed(self.target, tokens)
            hidden, entries = run_eagle(self.net, outputs[rows, parents], embedded, seats.mask, cache, work.held)
            weighed = weigh(hidden, seats.is_node, seats.mask.sum(axis=-1), nodes.offers.of_nodes(seats.nodes))
            work = work.after(seats, entries, *weighed, budget)
            work = work._replace(growth=work.growth.grow(tables, sequences, budget, work.width))
            return work, seats.update(outputs, hidden), next_nodes(work)

        growth, roots = Growth.from_roots(tables, sequences, room), jnp.zeros_like(rows)
        work = Passes.before_any(growth, cache.layout, budget, roots[:, 0], jnp.float32(0))
        weighed = weigh(latest[:, None], sequences.running[:, None], roots, growth.nodes.offers.of_nodes(roots))
        offers, readings = jax.tree.map(
            lambda all_, root: all_.at[:, :1].set(root), (growth.nodes.offers, work.readings), weighed
        )
        work = work._replace(growth=growth.revise(offers, budget).grow(tables, sequences, budget), readings=readings)

        outputs = jnp.broadcast_to(latest[:, None], (len(latest), room, latest.shape[-1]))
        work, _, _ = jax.lax.while_loop(lambda carry: carry[2].any(), read_and_grow, (work, outputs, next_nodes(work)))
        proposal, places = work.best(is_read(work), budget.nodes)
        return proposal, state._replace(step=of_nodes((work.readings, is_read(work)), places))

    def observe(self, state: DraftState, sequences: Sequences, tree: Tree, verdict: Verdict) -> DraftState:
        record = state.rows.record
        if state.step is not None:
            readings, read = state.step
            record = record.add(readings, verdict.choices, verdict.path & read)
        return self.learn(state, sequences, tree, verdict, record)
