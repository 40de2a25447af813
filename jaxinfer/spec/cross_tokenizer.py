"""Drafting with a small model that has another tokenizer (Timor et al., arXiv 2502.05202).

Its pieces do not line up with the target's tokens, so it cannot use the target's page numbers. It keeps the end of each
row's text in a slot of its own, with the pieces that are cached there. Those are compared with the row in each step, so
a slot never serves the wrong text, and a conversation's next turn finds its slot again.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.decode.budget import MAX_NODES, Budget, catch_up_chunk
from jaxinfer.decode.drafter import DraftState, Proposal
from jaxinfer.decode.sequences import Sequences, Status
from jaxinfer.decode.verify import Tree, Verdict
from jaxinfer.kv_cache.cache import Cache
from jaxinfer.models.model import Model, cache_bytes_of
from jaxinfer.spec.candidates import OTHER_FAMILY
from jaxinfer.spec.lookup import new_tables
from jaxinfer.spec.lookup_tables import LookupTables, NoLookup
from jaxinfer.spec.model_passes import DraftContext, Drafting, LanguageModelDrafter
from jaxinfer.spec.passes import HitCounts
from jaxinfer.spec.vocabulary import VocabularyMap

_STRIDE = 1024  # the model sees from one to two times this many pieces of a long text
_CATCH_UP_PIECES = 128  # in a pass, over the whole batch


class _Slots(NamedTuple):
    """The draft model's cache, which has a row for each slot, and what is in it."""

    cache: Cache
    pieces: Array  # [slots, capacity]
    scopes: Array  # [slots, 2]

    def matched(self, slots: Array, pieces: Array, scopes: Array) -> Array:
        """How many of `pieces`, [n, capacity], each of n slots can supply."""
        held = self.cache.lengths[slots]
        layout = self.cache.layout
        differs = (self.pieces[slots] != pieces) | (jnp.arange(pieces.shape[1]) >= held[:, None])
        same = jnp.where(jnp.all(self.scopes[slots] == scopes, axis=-1), differs.argmax(axis=1), 0)
        # Windows and recurrent states cannot go back to an earlier piece.
        return jnp.where(same == held, same, 0) if layout.bytes_per_slot else same

    def of_rows(self, slots: Array, lengths: Array) -> Cache:
        """The cache as a batch sees it."""
        return replace(self.cache, page_table=self.cache.page_table[slots], slots=slots, lengths=lengths)

    def holding(self, context: DraftContext) -> "_Slots":
        """Takes back the batch's view, for its running rows."""
        text, cache, _ = context
        slots = jnp.where(text.running, cache.slots, len(self.pieces))
        olds = (self.cache.lengths, self.pieces, self.scopes)
        news = (cache.lengths, text.tokens, text.scopes)
        lengths, pieces, scopes = (old.at[slots].set(new, mode="drop") for old, new in zip(olds, news, strict=True))
        return _Slots(replace(self.cache, pools=cache.pools, lengths=lengths), pieces, scopes)


class _Shared(NamedTuple):
    tables: LookupTables | NoLookup
    slots: _Slots


class _Row(NamedTuple):
    slot: Array  # -1 until it has one
    hit_counts: HitCounts


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class CrossTokenizerDrafter(LanguageModelDrafter):
    """A drafter that runs a small model of any family, merged with lookup."""

    vocabulary: VocabularyMap
    slots: int = field(metadata={"static": True})  # in a larger batch, the other rows have only lookup

    calibration = OTHER_FAMILY

    @property
    def stride(self) -> int:
        return max(1, min(_STRIDE, (self.model.config.context_length - MAX_NODES) // 2))

    @property
    def capacity(self) -> int:
        return 2 * self.stride + MAX_NODES

    @property
    def cache_bytes(self) -> int:
        return cache_bytes_of([self.model], self.slots * self.capacity, self.slots)

    def new_shared(self, target: Model) -> _Shared:
        pieces = jnp.zeros((self.slots, self.capacity), jnp.int32)
        scopes = jnp.zeros((self.slots, 2), jnp.uint32)
        return _Shared(
            new_tables(target, self.with_lookup), _Slots(self.model.empty_cache(*pieces.shape), pieces, scopes)
        )

    def new_row(self) -> _Row:
        return _Row(jnp.int32(-1), HitCounts.blank())

    def propose(self, state: DraftState, sequences: Sequences, budget: Budget) -> tuple[Proposal, DraftState]:
        tables, slots = state.shared
        batch = len(sequences.lengths)
        text = self._text_of(sequences)
        row = state.rows._replace(slot=_assigned(slots, state.rows.slot, text))
        text = text._replace(status=jnp.where(row.slot < 0, Status.AT_LIMIT.value, text.status))
        row_slot = jnp.maximum(row.slot, 0)
        cached = slots.matched(row_slot, text.tokens.at[jnp.arange(batch), text.lengths - 1].set(-1), text.scopes)
        context = DraftContext(text, slots.of_rows(row_slot, cached * text.running), self.vocabulary)

        drafting = Drafting(sequences, budget, tables, row.hit_counts)
        builder, wanted = drafting.by_lookup()
        context, seconds = self.caught_up(context, wanted, budget, catch_up_chunk(batch, _CATCH_UP_PIECES))
        proposal, read = self.run_passes(drafting, builder, context, seconds)
        return proposal, state._replace(
            shared=_Shared(tables, slots.holding(context)), rows=row, step=(read, text.lengths)
        )

    def observe(self, state: DraftState, sequences: Sequences, tree: Tree, verdict: Verdict) -> DraftState:
        tables, slots = state.shared
        read, lengths = state.step
        row_slots = jnp.maximum(state.rows.slot, 0)
        cache = read.committed(self.model, slots.of_rows(row_slots, slots.cache.lengths[row_slots]), verdict)
        accepted = read.accepted(verdict)
        places = jnp.where(accepted, lengths[:, None] - 2 + jnp.cumsum(accepted, axis=1), self.capacity)
        pieces = slots.pieces[row_slots].at[jnp.arange(len(row_slots))[:, None], places]
        text = sequences._replace(
            tokens=pieces.set(self.vocabulary.last_pieces(tree.tokens), mode="drop"),
            status=jnp.where(state.rows.slot < 0, Status.AT_LIMIT.value, sequences.status),
        )
        shared = _Shared(tables.learn(sequences, tree, verdict), slots.holding(DraftContext(text, cache)))
        return DraftState(shared, state.rows._replace(hit_counts=read.scored(state.rows.hit_counts, verdict)))

    def _text_of(self, sequences: Sequences) -> Sequences:
        pieces, lengths = self.vocabulary.window(sequences.tokens, sequences.lengths, self.stride, self.capacity)
        return sequences._replace(tokens=pieces, lengths=lengths)


def _assigned(slots: _Slots, held: Array, text: Sequences) -> Array:
    """Gives the first row that has no slot the free one that knows most of its text, or else the emptiest.

    All requests that decode are in the batch, so a slot is free unless one of these rows holds it.
    """
    every = jnp.arange(len(slots.pieces))
    held = jnp.where(text.running, held, -1)
    is_taken = jnp.any(held[:, None] == every, axis=0)
    waits = text.running & (held < 0)
    row = waits.argmax()
    matched = slots.matched(every, text.tokens[row][None], text.scopes[row])
    # What it would overwrite counts against a slot, or two conversations that begin alike would share one.
    best = jnp.where(is_taken, -jnp.inf, 2 * matched - slots.cache.lengths).argmax()
    return held.at[row].set(jnp.where(waits[row] & ~is_taken[best], best, held[row]).astype(jnp.int32))
