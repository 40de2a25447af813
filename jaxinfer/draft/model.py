"""A small model and lookup, growing one tree.

Lookup offers children for each new node at once. The model then reads the nodes where it is likely to
add most, several in a pass, and its odds replace lookup's there. Passes go on while they promise more
tokens than their time is worth: so none is made in a long copy, or below a doubtful token.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.cache.paged import Held, PagedCache
from jaxinfer.decode.budget import Budget
from jaxinfer.decode.costs import draft_pass_nodes
from jaxinfer.decode.drafter import Drafter, DraftState, Proposal
from jaxinfer.decode.loop import take_in
from jaxinfer.decode.sequences import Sequences
from jaxinfer.decode.tree import Tree
from jaxinfer.decode.verify import Verdict
from jaxinfer.draft.candidates import merge
from jaxinfer.draft.growth import Growth
from jaxinfer.draft.guesses import GUESSES, Tables
from jaxinfer.draft.odds import weigh
from jaxinfer.draft.record import Reading, Record
from jaxinfer.models.decoder import Model, forward, output_logits

_MAX_PASSES = 8
_ROOM_PER_NODE = 3  # the model turns down many of the nodes that lookup grew
_CATCH_UP_CHUNK = 32
_OPTIMISM = 1.6  # a pass also offers second choices, and opens the way for the next pass


class _Shared(NamedTuple):
    tables: Tables
    pool: Array  # the model's cache, under the target's page numbers


class _Row(NamedTuple):
    cached: Array  # it lags behind the target's while the model is skipped
    record: Record


class _Work(NamedTuple):
    """One step's drafting. The first pass starts with the lag: tokens before the root that are not yet cached."""

    growth: Growth
    held: Held
    slots: Array  # [batch, room]: where each node's keys are held, or -1 if the model has not read it
    readings: Reading  # [batch, room]
    seconds: Array


class _Step(NamedTuple):
    """What `observe` needs, for the nodes that were proposed."""

    held: Held
    slots: Array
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

    def new_shared(self, target: Model, pages: int) -> _Shared:
        return _Shared(Tables.empty(target.config.vocab_size), self.model.pool_layout.allocate(pages))

    def new_row(self) -> _Row:
        return _Row(jnp.int32(0), Record.blank())

    def prefill(self, state: DraftState, sequences: Sequences, chunk: int) -> DraftState:
        cache = _cache(state, sequences)
        return _with_cache(state, take_in(self.model, sequences, cache, _lag(sequences, cache), chunk)[1])

    def propose(self, state: DraftState, sequences: Sequences, budget: Budget) -> tuple[Proposal, DraftState]:
        batch, tables, record = len(sequences.lengths), state.shared.tables, state.rows.record
        width, room = draft_pass_nodes(batch), _ROOM_PER_NODE * budget.nodes
        capacity = width * min(_MAX_PASSES, budget.nodes)

        growth = Growth.from_roots(tables, sequences, room).grow(tables, sequences, budget)
        unread = jnp.full((batch, room), -1, jnp.int32)
        wanted = _worth_reading(growth, unread < 0, record, budget, width).any(axis=1)
        cache, seconds = self._catch_up(_cache(state, sequences), sequences, wanted, width, budget)
        lag = _lag(sequences, cache)

        def next_nodes(work: _Work) -> Array:
            candidates = (work.slots < 0) & (lag < width)[:, None]
            return _worth_reading(work.growth, candidates, record, budget, width) & (work.held.size < capacity)

        def read_and_grow(carry: tuple[_Work, Array]) -> tuple[_Work, Array]:
            work = self._read(*carry, cache, sequences, record, budget)
            work = work._replace(growth=work.growth.grow(tables, sequences, budget))
            return work, next_nodes(work)

        work = _Work(growth, self.model.pool_layout.hold(batch, capacity), unread, Reading.blank(batch, room), seconds)
        work, _ = jax.lax.while_loop(lambda carry: carry[1].any(), read_and_grow, (work, next_nodes(work)))

        proposal, places = work.growth.best(budget.nodes)
        slots, readings = jax.tree.map(lambda x: jnp.take_along_axis(x, places, axis=1), (work.slots, work.readings))
        parent_slots, hunches = (
            jnp.take_along_axis(x, proposal.parents, axis=1) for x in (slots, readings.lookup_token)
        )
        from_model = (parent_slots >= 0) & (proposal.tokens != hunches)
        state = _with_cache(state, cache)._replace(step=_Step(work.held, slots, readings))
        return proposal._replace(sources=from_model.astype(jnp.int32), seconds=work.seconds), state

    def observe(self, state: DraftState, sequences: Sequences, tree: Tree, verdict: Verdict) -> DraftState:
        held, slots, readings = state.step
        cache, read = _cache(state, sequences), verdict.path & (slots >= 0)
        index = jnp.arange(held.entries[0].keys.shape[1])
        path = _lag_slots(index, slots, _lag(sequences, cache)) | jnp.any(
            read[..., None] & (slots[..., None] == index), axis=1
        )
        cache = cache.commit(self.model.route, held.entries, path)
        record = state.rows.record.add(readings, verdict.choices, read)
        tables = state.shared.tables.learn(sequences, tree, verdict)
        return DraftState(_Shared(tables, cache.pool), _Row(cache.lengths, record))

    def _catch_up(
        self, cache: PagedCache, sequences: Sequences, wanted: Array, width: int, budget: Budget
    ) -> tuple[PagedCache, Array]:
        """Caches the tokens of the wanted rows whose lag would not fit a pass. Returns the seconds too."""

        def behind(cache: PagedCache) -> Array:
            lag = _lag(sequences, cache)
            return jnp.where(wanted & (lag >= width), jnp.minimum(lag, _CATCH_UP_CHUNK), 0)

        def take_chunk(carry: tuple[PagedCache, Array]) -> tuple[PagedCache, Array]:
            cache, seconds = carry
            counts = behind(cache)
            seconds += budget.costs.of_drafting(counts.sum())
            return take_in(self.model, sequences, cache, counts, _CATCH_UP_CHUNK)[1], seconds

        return jax.lax.while_loop(lambda carry: behind(carry[0]).any(), take_chunk, (cache, jnp.float32(0)))

    def _read(
        self, work: _Work, wanted: Array, cache: PagedCache, sequences: Sequences, record: Record, budget: Budget
    ) -> _Work:
        """One pass of the model, over as many of the wanted nodes as fit."""
        nodes, held = work.growth.nodes, work.held
        width, capacity = draft_pass_nodes(len(wanted)), held.entries[0].keys.shape[1]
        columns, index = jnp.arange(width), jnp.arange(capacity)

        lag = _lag(sequences, cache)
        leading = jnp.where(wanted[:, 0], lag, 0)[:, None]  # the lag goes with the root
        column = leading + jnp.cumsum(wanted, axis=1, dtype=jnp.int32) - 1
        wanted &= column < width
        slots = jnp.where(wanted, held.size + column, work.slots)
        in_column = wanted[:, None, :] & (column[:, None, :] == columns[:, None])  # [batch, width, room]
        is_node, node = in_column.any(axis=-1), in_column.argmax(axis=-1)

        ancestry = jnp.take_along_axis(nodes.ancestry, node[..., None], axis=1)
        sees_nodes = jnp.any(ancestry[..., None] & (slots[:, None, :, None] == index), axis=2)
        sees_lag = _lag_slots(index, slots, lag)[:, None]
        is_lag = (columns < leading)[..., None] & (index <= held.size + columns[:, None])
        mask = (is_node[..., None] & sees_nodes) | ((is_node[..., None] | is_lag) & sees_lag)
        lagging = sequences.tokens_at(cache.lengths[:, None] + columns)
        tokens = jnp.where(is_node, jnp.take_along_axis(nodes.tokens, node, axis=1), lagging)

        hidden, entries = forward(self.model, tokens, mask, cache, held)
        logits = output_logits(self.model, hidden, is_node)
        guesses = nodes.offers.of_nodes(node)
        positions = cache.lengths[:, None] + mask.sum(axis=-1)
        odds = weigh(self.model.route, logits, is_node, guesses, sequences.rule, positions)
        trust = record.trust[:, None]
        offers = merge(odds.scaled(trust), guesses.scaled(1 - trust)).best(GUESSES)

        def update(old: Array, new: Array) -> Array:
            extra = (1,) * (old.ndim - 2)
            new = jnp.take_along_axis(new, column.reshape(*column.shape, *extra), axis=1, mode="clip")
            return jnp.where(wanted.reshape(*wanted.shape, *extra), new, old)

        offers, readings = jax.tree.map(update, (nodes.offers, work.readings), (offers, Reading.of(guesses, odds)))
        seconds = work.seconds + budget.costs.of_drafting(mask.any(axis=-1).sum())
        return _Work(work.growth.revise(offers, budget), Held(entries, held.size + width), slots, readings, seconds)


def _worth_reading(growth: Growth, unread: Array, record: Record, budget: Budget, width: int) -> Array:
    """The nodes for the next pass, with their ancestors; or none, if the pass would not pay."""
    nodes = growth.nodes
    kept = budget.pays(nodes.path_chances)
    # A new node is either paid for, or takes the place of the weakest.
    weakest = jnp.min(nodes.path_chances, axis=1, where=kept, initial=1)
    bar = jnp.minimum(budget.price_at(kept.sum(axis=1)), weakest)[:, None]

    def surplus(chances: Array) -> Array:
        return jnp.maximum(nodes.path_chances * budget.trusted(chances) - bar, 0)

    known = nodes.offers.chances[..., 0]
    gains = jnp.where(kept & unread, surplus(known + (1 - known) * record.rescue_rate[:, None]) - surplus(known), 0)
    wanted = unread & jnp.any(nodes.ancestry & (gains > 0)[..., None], axis=1)
    seconds = budget.costs.of_drafting(jnp.minimum(wanted.sum(axis=1), width).sum())
    return wanted & (_OPTIMISM * gains.sum() > budget.tokens_per_s * seconds)


def _cache(state: DraftState, sequences: Sequences) -> PagedCache:
    return PagedCache(state.shared.pool, sequences.page_table, state.rows.cached)


def _with_cache(state: DraftState, cache: PagedCache) -> DraftState:
    return DraftState(state.shared._replace(pool=cache.pool), state.rows._replace(cached=cache.lengths))


def _lag(sequences: Sequences, cache: PagedCache) -> Array:
    return jnp.where(sequences.running, sequences.lengths - 1 - cache.lengths, 0)


def _lag_slots(index: Array, slots: Array, lag: Array) -> Array:
    """bool [batch, capacity]: the lag is held just before the root."""
    return (index < slots[:, :1]) & (index >= slots[:, :1] - lag[:, None])
