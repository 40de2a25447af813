"""A small model and lookup, growing one tree.

Lookup offers children for each new node at once. The model then reads the nodes where it is likely to
add most, several in a pass, and its odds replace lookup's there. Passes go on while they promise more
tokens than their time is worth: so none is made in a long copy, or below a doubtful token.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.cache.layers import Cache, Held
from jaxinfer.decode.budget import Budget
from jaxinfer.decode.costs import draft_pass_nodes
from jaxinfer.decode.drafter import Drafter, DraftState, Proposal
from jaxinfer.decode.loop import take_in
from jaxinfer.decode.sequences import Sequences, Status
from jaxinfer.decode.tree import Tree
from jaxinfer.decode.verify import Verdict
from jaxinfer.draft.candidates import merge
from jaxinfer.draft.growth import Growth
from jaxinfer.draft.guesses import GUESSES, Tables
from jaxinfer.draft.odds import weigh
from jaxinfer.draft.record import Reading, Record
from jaxinfer.draft.seating import Seating, Slots
from jaxinfer.models.decoder import forward, output_logits
from jaxinfer.models.model import Model

_MAX_PASSES = 8
_CATCH_UP_TOKENS = 32  # in a pass, over the whole batch
_SURE_COPY = 0.85  # a chance from lookup that needs no second opinion
_OPTIMISM = 1.6  # a pass also offers second choices, and opens the way for the next pass


class _Work(NamedTuple):
    """One step's drafting."""

    growth: Growth
    held: Held
    slots: Slots
    readings: Reading  # [batch, room]
    seconds: Array


class _Step(NamedTuple):
    """What `observe` needs, for the nodes that were proposed."""

    held: Held
    slots: Slots
    readings: Reading


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ModelDrafter(Drafter):
    model: Model

    @property
    def sources(self) -> tuple[str, ...]:
        return ("lookup", "model")

    def small_model(self) -> Model:
        return self.model

    def new_shared(self, target: Model) -> Tables:
        return Tables.empty(target.config.vocab_size)

    def new_row(self) -> Record:
        return Record.blank()

    def prefill(self, state: DraftState, sequences: Sequences, chunk: int) -> DraftState:
        cache = _cache(state)
        # Rows that have just ended too: others may share their pages.
        lag = jnp.where(sequences.status == Status.BROKEN.value, 0, sequences.lengths - 1 - cache.lengths)
        return state._replace(
            cache=take_in(self.model, sequences, cache, sequences.before_pause(cache.lengths, lag), chunk)[1]
        )

    def propose(self, state: DraftState, sequences: Sequences, budget: Budget) -> tuple[Proposal, DraftState]:
        batch, tables, record = len(sequences.lengths), state.shared, state.rows
        width, passes = draft_pass_nodes(batch), min(_MAX_PASSES, budget.nodes)
        room = budget.nodes + width * passes  # more than is proposed, as the model turns down many of lookup's nodes

        growth = Growth.from_roots(tables, sequences, room).grow(tables, sequences, budget, budget.nodes - 1)
        unread = jnp.full((batch, room), -1, jnp.int32)
        wanted = _worth_reading(growth, unread < 0, record, budget).any(axis=1)
        cache, seconds = self._catch_up(_cache(state), sequences, wanted, budget)

        def next_nodes(work: _Work) -> Array:
            candidates = (work.slots.of_nodes < 0) & (work.slots.lag < width)[:, None]
            return _worth_reading(work.growth, candidates, record, budget) & (work.held.size < work.held.room)

        def read_and_grow(carry: tuple[_Work, Array]) -> tuple[_Work, Array]:
            work = self._read(*carry, cache, sequences, record, budget)
            work = work._replace(growth=work.growth.grow(tables, sequences, budget, width))
            return work, next_nodes(work)

        held = self.model.cache_layout.hold(batch, width * passes)
        work = _Work(growth, held, Slots(unread, _lag(sequences, cache)), Reading.blank(batch, room), seconds)
        work, _ = jax.lax.while_loop(lambda carry: carry[1].any(), read_and_grow, (work, next_nodes(work)))

        proposal, places = work.growth.best(budget.nodes)
        slots, readings = _of_nodes((work.slots.of_nodes, work.readings), places)
        parent_slots, lookup_tokens = _of_nodes((slots, readings.lookup_token), proposal.parents)
        from_model = (parent_slots >= 0) & (proposal.tokens != lookup_tokens)
        state = state._replace(cache=cache, step=_Step(work.held, Slots(slots, work.slots.lag), readings))
        return proposal._replace(sources=from_model.astype(jnp.int32), seconds=work.seconds), state

    def observe(self, state: DraftState, sequences: Sequences, tree: Tree, verdict: Verdict) -> DraftState:
        held, slots, readings = state.step
        path = slots.of_paths(verdict.path[:, None], held.room)[:, 0]
        cache = _cache(state).commit(self.model.route, held.entries, path)
        record = state.rows.add(readings, verdict.choices, verdict.path & (slots.of_nodes >= 0))
        return DraftState(state.shared.learn(sequences, tree, verdict), record, cache=cache)

    def _catch_up(self, cache: Cache, sequences: Sequences, wanted: Array, budget: Budget) -> tuple[Cache, Array]:
        """Caches the tokens of the wanted rows whose lag would not fit a pass. Returns the seconds too."""
        width = draft_pass_nodes(len(wanted))
        chunk = max(width, _CATCH_UP_TOKENS // len(wanted))

        def behind(cache: Cache) -> Array:
            lag = _lag(sequences, cache)
            return jnp.where(wanted & (lag >= width), jnp.minimum(lag, chunk), 0)

        def take_chunk(carry: tuple[Cache, Array]) -> tuple[Cache, Array]:
            cache, seconds = carry
            counts = behind(cache)
            seconds += budget.costs.of_drafting(counts.sum())
            return take_in(self.model, sequences, cache, counts, chunk)[1], seconds

        return jax.lax.while_loop(lambda carry: behind(carry[0]).any(), take_chunk, (cache, jnp.float32(0)))

    def _read(
        self, work: _Work, wanted: Array, cache: Cache, sequences: Sequences, record: Record, budget: Budget
    ) -> _Work:
        """One pass of the model, over as many of the wanted nodes as fit."""
        nodes, held = work.growth.nodes, work.held
        width = draft_pass_nodes(len(wanted))
        seats = Seating.of(wanted, nodes.ancestry, work.slots, held.size, width, held.room)
        lagging = sequences.tokens_at(cache.lengths[:, None] + jnp.arange(width))
        tokens = jnp.where(seats.is_node, _of_nodes(nodes.tokens, seats.nodes), lagging)
        hidden, entries = forward(self.model, tokens, seats.mask, cache, held)
        logits = output_logits(self.model, hidden, seats.is_node)

        guesses, positions = nodes.offers.of_nodes(seats.nodes), cache.lengths[:, None] + seats.mask.sum(axis=-1)
        odds = weigh(self.model.route, logits, seats.is_node, guesses, sequences.rule, positions)
        trust = record.trust[:, None]
        offers = merge(odds.scaled(trust), guesses.scaled(1 - trust)).best(GUESSES)
        new = offers, Reading.of(guesses, odds)
        offers, readings = jax.tree.map(seats.update, (nodes.offers, work.readings), new)
        seconds = work.seconds + budget.costs.of_drafting(seats.mask.any(axis=-1).sum())
        return _Work(
            work.growth.revise(offers, budget), Held(entries, held.size + width), seats.slots, readings, seconds
        )


def _worth_reading(growth: Growth, unread: Array, record: Record, budget: Budget) -> Array:
    """The nodes for the next pass, with their ancestors; or none, if the pass would not pay."""
    nodes = growth.nodes
    kept = budget.pays(nodes.path_chances)
    # A new node is either paid for, or takes the place of the weakest.
    weakest = jnp.min(nodes.path_chances, axis=1, where=kept, initial=1)
    bar = jnp.minimum(budget.price_at(kept.sum(axis=1)), weakest)[:, None]

    def surplus(chances: Array) -> Array:
        return jnp.maximum(nodes.path_chances * budget.trusted(chances) - bar, 0)

    known = nodes.offers.chances[..., 0]
    hoped = known + (1 - known) * record.rescue_rate[:, None]
    gains = jnp.where(kept & unread & (known < _SURE_COPY), surplus(hoped) - surplus(known), 0)
    wanted = unread & jnp.any(nodes.ancestry & (gains > 0)[..., None], axis=1)
    seconds = budget.costs.of_drafting(jnp.minimum(wanted.sum(axis=1), draft_pass_nodes(len(wanted))).sum())
    return wanted & (_OPTIMISM * gains.sum() > budget.tokens_per_s * seconds)


def _cache(state: DraftState) -> Cache:
    assert state.cache is not None
    return state.cache


def _lag(sequences: Sequences, cache: Cache) -> Array:
    return jnp.where(sequences.running, sequences.lengths - 1 - cache.lengths, 0)


def _of_nodes(arrays: Any, nodes: Array) -> Any:
    """A pytree of [batch, room] -> the same of [batch, n]."""
    return jax.tree.map(lambda array: jnp.take_along_axis(array, nodes, axis=1), arrays)
