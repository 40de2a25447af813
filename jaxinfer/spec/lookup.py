"""Drafting with no model, by prompt lookup and n-gram tables.

Candidates come from three sources: what followed the longest earlier match in the context, and what the target has
found likely after the last two tokens, and after the last one.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.decode.budget import Budget
from jaxinfer.decode.drafter import Drafter, DraftState, Proposal
from jaxinfer.decode.sequences import Sequences, is_in_mask
from jaxinfer.decode.verify import SUCCESSORS, Tree, Verdict
from jaxinfer.models.model import Model
from jaxinfer.spec.candidates import GUESSES, Candidates, merge
from jaxinfer.spec.tree_builder import PathEnd, TreeBuilder

_NEWEST_SHARE = 0.3  # of an entry's running average
_PAIR_ROWS = 1 << 17

# How often each source is right.
_ODDS_PER_MATCHED_TOKEN = 0.45  # of a copy; the first token of the match counts half
_PAIR_TRUST = 0.4
_SINGLE_TRUST = 0.35


class SuccessorTable(NamedTuple):
    """A hash table from a scope and an n-gram to its likeliest next tokens. A collision evicts the older entry."""

    tags: Array  # uint32 [rows, 3]: the scope's two words, and the key
    entries: Candidates  # [rows, SUCCESSORS]

    @classmethod
    def empty(cls, rows: int) -> "SuccessorTable":
        return cls(jnp.zeros((rows, 3), jnp.uint32), Candidates.none(rows, SUCCESSORS))

    def get(self, scopes: Array, keys: Array) -> Candidates:
        """`scopes` is [..., 2], and broadcasts against `keys`."""
        rows, tags = self._locate(scopes, keys)
        found = Candidates(self.entries.tokens[rows], self.entries.chances[rows])
        is_own = jnp.all(self.tags[rows] == tags, axis=-1, keepdims=True)
        return Candidates(*(jnp.where(is_own, field, 0) for field in found))

    def refresh(self, scopes: Array, keys: Array, seen: Candidates, valid: Array) -> "SuccessorTable":
        """Blends `seen` into the entries of `keys`, where `valid`."""
        known = self.get(scopes, keys)
        share = jnp.where(known.chances[..., 0] > 0, _NEWEST_SHARE, 1)
        blended = merge(seen.scaled(share), known.scaled(1 - share)).best(SUCCESSORS)
        rows, tags = self._locate(scopes, keys)
        rows = jnp.where(valid, rows, len(self.tags))
        # One writer for each row. A GPU could otherwise pair one scope's tag with another's entry.
        is_overwritten = jnp.triu(rows.ravel()[:, None] == rows.ravel(), k=1).any(axis=1).reshape(rows.shape)
        rows = jnp.where(is_overwritten, len(self.tags), rows)
        return jax.tree.map(lambda old, new: old.at[rows].set(new, mode="drop"), self, SuccessorTable(tags, blended))

    def _locate(self, scopes: Array, keys: Array) -> tuple[Array, Array]:
        """Each scope scatters its keys in its own way, so an eviction does not tell which key another one used."""
        tags = jnp.stack(jnp.broadcast_arrays(scopes[..., 0], scopes[..., 1], keys.astype(jnp.uint32)), axis=-1)
        return (tags[..., 2] * (tags[..., 0] | 1) + tags[..., 1]) % len(self.tags), tags


class NoLookup(NamedTuple):
    """Stands in for `LookupTables` in a drafter that works without lookup."""

    def learn(self, sequences: Sequences, tree: Tree, verdict: Verdict) -> "NoLookup":
        return self

    def guess(self, sequences: Sequences, path_end: PathEnd) -> Candidates:
        return Candidates.none(len(path_end.token), GUESSES)


class LookupTables(NamedTuple):
    """The unigram and bigram tables that lookup learns from the target, and the candidates that it proposes."""

    singles: SuccessorTable
    pairs: SuccessorTable

    @classmethod
    def empty(cls, vocab_size: int) -> "LookupTables":
        return cls(SuccessorTable.empty(vocab_size), SuccessorTable.empty(_PAIR_ROWS))

    def learn(self, sequences: Sequences, tree: Tree, verdict: Verdict) -> "LookupTables":
        """Updates both tables from every verified node, accepted or not."""
        before = jnp.take_along_axis(tree.tokens, tree.parents, axis=1)
        before = before.at[:, 0].set(sequences.tokens_at(sequences.lengths[:, None] - 2)[:, 0])
        seen = Candidates(verdict.successors, verdict.probabilities)
        valid = tree.live & jnp.isfinite(verdict.probabilities).all(axis=-1)
        scopes = sequences.scopes[:, None]
        singles = self.singles.refresh(scopes, tree.tokens, seen, valid)
        return LookupTables(singles, self.pairs.refresh(scopes, _pair_key(before, tree.tokens), seen, valid))

    def guess(self, sequences: Sequences, path_end: PathEnd) -> Candidates:
        matches, before, token, depth = path_end
        width = matches.shape[1]
        positions = jnp.arange(width, dtype=jnp.int32)
        # The longest match that something follows; among equals, the latest.
        ranked = jnp.where(positions < sequences.lengths[:, None] - 1, matches.astype(jnp.int32) * width + positions, 0)
        length, end = jnp.divmod(ranked.max(axis=1), width)
        odds = _ODDS_PER_MATCHED_TOKEN * jnp.maximum(length.astype(jnp.float32) - 0.5, 0)
        copy = Candidates(sequences.tokens_at(end[:, None] + 1), (odds / (1 + odds))[:, None])

        def allowed(found: Candidates) -> Candidates:
            """A grammar is known only at the root."""
            if sequences.next_masks is None:
                return found
            is_allowed = (depth > 0)[:, None] | is_in_mask(sequences.next_masks, found.tokens)
            return found._replace(chances=found.chances * is_allowed)

        copy, pair = allowed(copy), allowed(self.pairs.get(sequences.scopes, _pair_key(before, token)))
        pair, rest = pair.scaled(_PAIR_TRUST), 1 - copy.chances[:, 0]
        single = allowed(self.singles.get(sequences.scopes, token)).scaled(
            _SINGLE_TRUST * (1 - pair.chances.sum(axis=-1))
        )
        return merge(copy, pair.scaled(rest), single.scaled(rest)).best(GUESSES)


def new_tables(target: Model, with_lookup: bool) -> LookupTables | NoLookup:
    return LookupTables.empty(target.config.vocab_size) if with_lookup else NoLookup()


def _pair_key(first: Array, second: Array) -> Array:
    return first.astype(jnp.uint32) * jnp.uint32(0x9E3779B1) + second.astype(jnp.uint32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LookupDrafter(Drafter):
    """A drafter that needs no model: it copies from the context, and uses what the target predicted before."""

    name: str = field(default="lookup", metadata={"static": True})  # see `Drafter`

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.name,)

    def new_shared(self, target: Model) -> LookupTables:
        return LookupTables.empty(target.config.vocab_size)

    def propose(self, state: DraftState, sequences: Sequences, budget: Budget) -> tuple[Proposal, DraftState]:
        builder = TreeBuilder.from_roots(state.shared, sequences, budget.nodes)
        nodes = builder.grow(state.shared, sequences, budget).nodes
        return Proposal(nodes.tokens, nodes.parents, nodes.chances), state

    def observe(self, state: DraftState, sequences: Sequences, tree: Tree, verdict: Verdict) -> DraftState:
        return state._replace(shared=state.shared.learn(sequences, tree, verdict))
