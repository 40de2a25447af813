"""Drafting with a small model that has another tokenizer (Timor et al., arXiv 2502.05202).

The draft model's tokens, called pieces, do not line up with the target's tokens, so it cannot use the target's page
numbers. It caches the end of each row's text in a slot of its own, and records which pieces the slot holds. Each step
compares those pieces with the row's text, so a slot never serves the wrong text, and a conversation's next turn finds
its slot again.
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

    def cached_prefix_lengths(self, slots: Array, pieces: Array, scopes: Array) -> Array:
        """For each of n slots, how many leading `pieces`, [n, capacity], that slot has cached."""
        cached_lengths = self.cache.lengths[slots]
        layout = self.cache.layout
        differs = (self.pieces[slots] != pieces) | (jnp.arange(pieces.shape[1]) >= cached_lengths[:, None])
        match_lengths = jnp.where(jnp.all(self.scopes[slots] == scopes, axis=-1), differs.argmax(axis=1), 0)
        # Windows and recurrent states cannot go back to an earlier piece.
        return jnp.where(match_lengths == cached_lengths, match_lengths, 0) if layout.bytes_per_slot else match_lengths

    def of_rows(self, slots: Array, lengths: Array) -> Cache:
        """Returns the cache with a row for each of `slots`, as a batch sees it."""
        return replace(self.cache, page_table=self.cache.page_table[slots], slots=slots, lengths=lengths)

    def updated_from(self, context: DraftContext) -> "_Slots":
        """Returns the slots, updated with the cache and the pieces of the context's running rows."""
        text, cache, *_ = context
        slots = jnp.where(text.running, cache.slots, len(self.pieces))
        olds = (self.cache.lengths, self.pieces, self.scopes)
        news = (cache.lengths, text.tokens, text.scopes)
        lengths, pieces, scopes = (old.at[slots].set(new, mode="drop") for old, new in zip(olds, news, strict=True))
        return _Slots(replace(self.cache, pools=cache.pools, lengths=lengths), pieces, scopes)


class _Shared(NamedTuple):
    tables: LookupTables | NoLookup
    slots: _Slots


class _Row(NamedTuple):
    slot: Array  # -1 until the row has a slot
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
        row = state.rows._replace(slot=_assign_slot(slots, state.rows.slot, text))
        text = text._replace(status=jnp.where(row.slot < 0, Status.AT_LIMIT.value, text.status))
        row_slot = jnp.maximum(row.slot, 0)
        cached = slots.cached_prefix_lengths(
            row_slot, text.tokens.at[jnp.arange(batch), text.lengths - 1].set(-1), text.scopes
        )
        context = DraftContext(text, slots.of_rows(row_slot, cached * text.running), self.vocabulary)

        drafting = Drafting(sequences, budget, tables, row.hit_counts)
        builder, wants_pass = drafting.lookup_tree()
        context, seconds = self.catch_up(context, wants_pass, budget, catch_up_chunk(batch, _CATCH_UP_PIECES))
        proposal, read_nodes = self.run_passes(drafting, builder, context, seconds)
        return proposal, state._replace(
            shared=_Shared(tables, slots.updated_from(context)), rows=row, step=(read_nodes, text.lengths)
        )

    def observe(self, state: DraftState, sequences: Sequences, tree: Tree, verdict: Verdict) -> DraftState:
        tables, slots = state.shared
        read_nodes, lengths = state.step
        row_slots = jnp.maximum(state.rows.slot, 0)
        cache = read_nodes.commit_accepted(
            self.model, slots.of_rows(row_slots, slots.cache.lengths[row_slots]), verdict
        )
        accepted = read_nodes.accepted(verdict)
        positions = jnp.where(accepted, lengths[:, None] - 2 + jnp.cumsum(accepted, axis=1), self.capacity)
        pieces = slots.pieces[row_slots].at[jnp.arange(len(row_slots))[:, None], positions]
        text = sequences._replace(
            tokens=pieces.set(self.vocabulary.last_pieces(tree.tokens), mode="drop"),
            status=jnp.where(state.rows.slot < 0, Status.AT_LIMIT.value, sequences.status),
        )
        shared = _Shared(tables.learn(sequences, tree, verdict), slots.updated_from(DraftContext(text, cache)))
        return DraftState(
            shared, state.rows._replace(hit_counts=read_nodes.add_to_hit_counts(state.rows.hit_counts, verdict))
        )

    def _text_of(self, sequences: Sequences) -> Sequences:
        pieces, lengths = self.vocabulary.window(sequences.tokens, sequences.lengths, self.stride, self.capacity)
        return sequences._replace(tokens=pieces, lengths=lengths)


def _assign_slot(slots: _Slots, held: Array, text: Sequences) -> Array:
    """Returns each row's slot, after assigning a slot to the first running row that has none.

    That row gets the free slot that has cached most of its text, or else the emptiest slot. All requests that decode
    are in the batch, so a slot is free unless one of these rows holds it.
    """
    all_slots = jnp.arange(len(slots.pieces))
    held = jnp.where(text.running, held, -1)
    is_taken = jnp.any(held[:, None] == all_slots, axis=0)
    needs_slot = text.running & (held < 0)
    row = needs_slot.argmax()
    prefix_lengths = slots.cached_prefix_lengths(all_slots, text.tokens[row][None], text.scopes[row])
    # Pieces that would be overwritten count against a slot, or two conversations that begin alike would share a slot.
    best = jnp.where(is_taken, -jnp.inf, 2 * prefix_lengths - slots.cache.lengths).argmax()
    return held.at[row].set(jnp.where(needs_slot[row] & ~is_taken[best], best, held[row]).astype(jnp.int32))
