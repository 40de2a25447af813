"""Drafting with a smaller model; see `passes`. Its cache may lag behind the target's until it is needed."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.decode.budget import Budget, catch_up_chunk, draft_pass_nodes
from jaxinfer.decode.drafter import Drafter, DraftState, Proposal
from jaxinfer.decode.loop import prefill_chunk
from jaxinfer.decode.sequences import Sequences, Status, unpack_masks
from jaxinfer.decode.verify import Tree, Verdict
from jaxinfer.kv_cache.cache import Cache, PendingEntries
from jaxinfer.models.decoder import forward, output_logits
from jaxinfer.models.model import Model
from jaxinfer.spec.candidates import GUESSES, draft_model_candidates, merge
from jaxinfer.spec.lookup import LookupTables, NoLookup
from jaxinfer.spec.passes import DraftPasses, FirstChoices, HitCounts, NodeSlots, nodes_to_expand, of_nodes, room_for
from jaxinfer.spec.tree_builder import TreeBuilder


class _Step(NamedTuple):
    """What `observe` needs, for the nodes that were proposed."""

    pending: PendingEntries
    slots: NodeSlots
    first_choices: FirstChoices


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ModelDrafter(Drafter):
    """A drafter that runs a smaller model with the same tokenizer, merged with lookup."""

    model: Model
    with_lookup: bool = field(default=True, metadata={"static": True})

    @property
    def sources(self) -> tuple[str, ...]:
        return ("lookup", "model")

    def small_model(self) -> Model:
        return self.model

    def new_shared(self, target: Model) -> LookupTables | NoLookup:
        return LookupTables.empty(target.config.vocab_size) if self.with_lookup else NoLookup()

    def new_row(self) -> HitCounts:
        return HitCounts.blank()

    def prefill(self, state: DraftState, sequences: Sequences, chunk: int) -> DraftState:
        cache = state.own_cache
        # Rows that have just ended too: others may share their pages.
        lag = jnp.where(sequences.status == Status.BROKEN.value, 0, sequences.lengths - 1 - cache.lengths)
        counts = sequences.before_pause(cache.lengths, lag)
        return state._replace(cache=prefill_chunk(self.model, sequences, cache, counts, chunk).cache)

    def propose(self, state: DraftState, sequences: Sequences, budget: Budget) -> tuple[Proposal, DraftState]:
        batch, tables, hit_counts = len(sequences.lengths), state.shared, state.rows
        builder = TreeBuilder.from_roots(tables, sequences, room_for(batch, budget)).grow(tables, sequences, budget)
        wanted = nodes_to_expand(builder, jnp.ones_like(builder.nodes.tokens, bool), hit_counts, budget).any(axis=1)
        cache, lags = state.own_cache, jnp.bool(False)
        if sequences.plan:  # a loop here would wait for the host in every step, so this step makes do with lookup
            lag = _lag(sequences, cache)
            lags = jnp.any(wanted & (lag >= draft_pass_nodes(batch)))
            seconds = jnp.where(lags, budget.costs.of_drafting(lag.sum()), 0)
        else:
            cache, seconds = self._catch_up(cache, sequences, wanted, budget)

        def next_nodes(passes: DraftPasses) -> Array:
            unread = (passes.slots.of_nodes < 0) & (passes.slots.lag < passes.width)[:, None]
            return passes.next_nodes(unread, hit_counts, budget)

        def read_and_grow(carry: tuple[DraftPasses, Array]) -> tuple[DraftPasses, Array]:
            passes = self._read(*carry, cache, sequences, hit_counts, budget)
            passes = passes._replace(builder=passes.builder.grow(tables, sequences, budget, passes.width))
            return passes, next_nodes(passes)

        passes = DraftPasses.before_any(builder, cache.layout, budget, _lag(sequences, cache), seconds)
        passes, _ = jax.lax.while_loop(lambda carry: carry[1].any(), read_and_grow, (passes, next_nodes(passes)))

        proposal, places = passes.best(passes.slots.of_nodes >= 0, budget.nodes)
        slots, first_choices = of_nodes((passes.slots.of_nodes, passes.first_choices), places)
        step = _Step(passes.pending, NodeSlots(slots, passes.slots.lag), first_choices)
        return proposal._replace(lags=lags), state._replace(cache=cache, step=step)

    def observe(self, state: DraftState, sequences: Sequences, tree: Tree, verdict: Verdict) -> DraftState:
        pending, slots, first_choices = state.step
        path = slots.of_paths(verdict.path[:, None], pending.room)[:, 0]
        cache = state.own_cache.commit(self.model.route, pending.entries, path)
        hit_counts = state.rows.add(first_choices, verdict.choices, verdict.path & (slots.of_nodes >= 0))
        return DraftState(state.shared.learn(sequences, tree, verdict), hit_counts, cache=cache)

    def _catch_up(self, cache: Cache, sequences: Sequences, wanted: Array, budget: Budget) -> tuple[Cache, Array]:
        """Caches the tokens of the wanted rows whose lag would not fit a pass. Returns the seconds too."""
        width, chunk = draft_pass_nodes(len(wanted)), catch_up_chunk(len(wanted))

        def behind(cache: Cache) -> Array:
            lag = _lag(sequences, cache)
            return jnp.where(wanted & (lag >= width), jnp.minimum(lag, chunk), 0)

        def take_chunk(carry: tuple[Cache, Array]) -> tuple[Cache, Array]:
            cache, seconds = carry
            counts = behind(cache)
            seconds += budget.costs.of_drafting(counts.sum())
            return prefill_chunk(self.model, sequences, cache, counts, chunk).cache, seconds

        return jax.lax.while_loop(lambda carry: behind(carry[0]).any(), take_chunk, (cache, jnp.float32(0)))

    def _read(
        self,
        passes: DraftPasses,
        wanted: Array,
        cache: Cache,
        sequences: Sequences,
        hit_counts: HitCounts,
        budget: Budget,
    ) -> DraftPasses:
        """One pass of the model, over as many of the wanted nodes as fit."""
        nodes, layout = passes.builder.nodes, passes.lay_out(wanted)
        lagging = sequences.tokens_at(cache.lengths[:, None] + jnp.arange(passes.width))
        tokens = jnp.where(layout.is_node, of_nodes(nodes.tokens, layout.nodes), lagging)
        hidden, entries = forward(self.model, tokens, layout.mask, cache, passes.pending)
        logits = output_logits(self.model, hidden, layout.is_node)
        if sequences.next_masks is not None:  # a grammar is known only at the root
            allowed = unpack_masks(sequences.next_masks, logits.shape[-1])[:, None] | (layout.nodes > 0)[..., None]
            logits = jnp.where(allowed, logits, -jnp.inf)

        guesses, positions = nodes.candidates.of_nodes(layout.nodes), cache.lengths[:, None] + layout.mask.sum(axis=-1)
        route, rule = self.model.route, sequences.rule
        draft_candidates = draft_model_candidates(route, logits, layout.is_node, guesses, rule, positions)
        trust = hit_counts.trust[:, None]
        candidates = merge(draft_candidates.scaled(trust), guesses.scaled(1 - trust)).best(GUESSES)
        return passes.after(layout, entries, candidates, FirstChoices.of(guesses, draft_candidates), budget)


def _lag(sequences: Sequences, cache: Cache) -> Array:
    return jnp.where(sequences.running, sequences.lengths - 1 - cache.lengths, 0)
