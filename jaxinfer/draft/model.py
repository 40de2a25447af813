"""A small model and lookup, growing one tree; see `passes`. The model's cache may lag, and catches up when wanted."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.cache.layers import Cache, Held
from jaxinfer.decode.budget import Budget
from jaxinfer.decode.costs import catch_up_chunk, draft_pass_nodes
from jaxinfer.decode.drafter import Drafter, DraftState, Proposal
from jaxinfer.decode.loop import take_in
from jaxinfer.decode.sequences import Sequences, Status
from jaxinfer.decode.tree import Tree
from jaxinfer.decode.verify import Verdict
from jaxinfer.draft.candidates import merge
from jaxinfer.draft.growth import Growth
from jaxinfer.draft.guesses import GUESSES, NoTables, Tables
from jaxinfer.draft.odds import weigh
from jaxinfer.draft.passes import Passes, of_nodes, room_for, worth_reading
from jaxinfer.draft.record import Reading, Record
from jaxinfer.draft.seating import Slots
from jaxinfer.models.decoder import forward, output_logits
from jaxinfer.models.model import Model


class _Step(NamedTuple):
    """What `observe` needs, for the nodes that were proposed."""

    held: Held
    slots: Slots
    readings: Reading


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ModelDrafter(Drafter):
    model: Model
    with_lookup: bool = field(default=True, metadata={"static": True})

    @property
    def sources(self) -> tuple[str, ...]:
        return ("lookup", "model")

    def small_model(self) -> Model:
        return self.model

    def new_shared(self, target: Model) -> Tables | NoTables:
        return Tables.empty(target.config.vocab_size) if self.with_lookup else NoTables()

    def new_row(self) -> Record:
        return Record.blank()

    def prefill(self, state: DraftState, sequences: Sequences, chunk: int) -> DraftState:
        cache = state.own_cache
        # Rows that have just ended too: others may share their pages.
        lag = jnp.where(sequences.status == Status.BROKEN.value, 0, sequences.lengths - 1 - cache.lengths)
        counts = sequences.before_pause(cache.lengths, lag)
        return state._replace(cache=take_in(self.model, sequences, cache, counts, chunk).cache)

    def propose(self, state: DraftState, sequences: Sequences, budget: Budget) -> tuple[Proposal, DraftState]:
        batch, tables, record = len(sequences.lengths), state.shared, state.rows
        growth = Growth.from_roots(tables, sequences, room_for(batch, budget)).grow(tables, sequences, budget)
        wanted = worth_reading(growth, jnp.ones_like(growth.nodes.tokens, bool), record, budget).any(axis=1)
        cache, lags = state.own_cache, jnp.bool(False)
        if sequences.plan:  # a loop here would wait for the host in every step, so this step makes do with lookup
            lag = _lag(sequences, cache)
            lags = jnp.any(wanted & (lag >= draft_pass_nodes(batch)))
            seconds = jnp.where(lags, budget.costs.of_drafting(lag.sum()), 0)
        else:
            cache, seconds = self._catch_up(cache, sequences, wanted, budget)

        def next_nodes(work: Passes) -> Array:
            return work.next_nodes((work.slots.of_nodes < 0) & (work.slots.lag < work.width)[:, None], record, budget)

        def read_and_grow(carry: tuple[Passes, Array]) -> tuple[Passes, Array]:
            work = self._read(*carry, cache, sequences, record, budget)
            work = work._replace(growth=work.growth.grow(tables, sequences, budget, work.width))
            return work, next_nodes(work)

        work = Passes.before_any(growth, cache.layout, budget, _lag(sequences, cache), seconds)
        work, _ = jax.lax.while_loop(lambda carry: carry[1].any(), read_and_grow, (work, next_nodes(work)))

        proposal, places = work.best(work.slots.of_nodes >= 0, budget.nodes)
        slots, readings = of_nodes((work.slots.of_nodes, work.readings), places)
        step = _Step(work.held, Slots(slots, work.slots.lag), readings)
        return proposal._replace(lags=lags), state._replace(cache=cache, step=step)

    def observe(self, state: DraftState, sequences: Sequences, tree: Tree, verdict: Verdict) -> DraftState:
        held, slots, readings = state.step
        path = slots.of_paths(verdict.path[:, None], held.room)[:, 0]
        cache = state.own_cache.commit(self.model.route, held.entries, path)
        record = state.rows.add(readings, verdict.choices, verdict.path & (slots.of_nodes >= 0))
        return DraftState(state.shared.learn(sequences, tree, verdict), record, cache=cache)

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
            return take_in(self.model, sequences, cache, counts, chunk).cache, seconds

        return jax.lax.while_loop(lambda carry: behind(carry[0]).any(), take_chunk, (cache, jnp.float32(0)))

    def _read(
        self, work: Passes, wanted: Array, cache: Cache, sequences: Sequences, record: Record, budget: Budget
    ) -> Passes:
        """One pass of the model, over as many of the wanted nodes as fit."""
        nodes, seats = work.growth.nodes, work.seat(wanted)
        lagging = sequences.tokens_at(cache.lengths[:, None] + jnp.arange(work.width))
        tokens = jnp.where(seats.is_node, of_nodes(nodes.tokens, seats.nodes), lagging)
        hidden, entries = forward(self.model, tokens, seats.mask, cache, work.held)
        logits = output_logits(self.model, hidden, seats.is_node)

        guesses, positions = nodes.offers.of_nodes(seats.nodes), cache.lengths[:, None] + seats.mask.sum(axis=-1)
        odds = weigh(self.model.route, logits, seats.is_node, guesses, sequences.rule, positions)
        trust = record.trust[:, None]
        offers = merge(odds.scaled(trust), guesses.scaled(1 - trust)).best(GUESSES)
        return work.after(seats, entries, offers, Reading.of(guesses, odds), budget)


def _lag(sequences: Sequences, cache: Cache) -> Array:
    return jnp.where(sequences.running, sequences.lengths - 1 - cache.lengths, 0)
