"""Guesses that need no model.

They come from three sources: what followed the longest earlier match in the context, and what the
target has found likely after the last two tokens, and after the last one.
"""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from jaxinfer.decode.sequences import Sequences
from jaxinfer.decode.tree import Tree
from jaxinfer.decode.verify import Verdict
from jaxinfer.draft.candidates import Candidates, merge
from jaxinfer.draft.successors import SuccessorTable

GUESSES = 8  # at each node

_LONGEST_MATCH = 32
_PAIR_ROWS = 1 << 17

# How often each source is right.
_ODDS_PER_MATCHED_TOKEN = 0.45  # of a copy; the first token of the match counts half
_PAIR_TRUST = 0.4
_SINGLE_TRUST = 0.35


class Tip(NamedTuple):
    """The end of a path in each row's tree."""

    matches: Array  # [batch, width]; see `suffix_matches`
    before: Array
    token: Array
    depth: Array  # 0 at the root

    @classmethod
    def of_roots(cls, sequences: Sequences) -> "Tip":
        before = sequences.tokens_at(sequences.lengths[:, None] - 2)[:, 0]
        return cls(suffix_matches(sequences), before, sequences.last_tokens, jnp.zeros_like(before))


class Guesser(Protocol):
    def guess(self, sequences: Sequences, tip: Tip) -> Candidates:
        """[batch, GUESSES] to follow each row's path."""


class NoTables(NamedTuple):
    """For a drafter that works without lookup."""

    def learn(self, sequences: Sequences, tree: Tree, verdict: Verdict) -> "NoTables":
        return self

    def guess(self, sequences: Sequences, tip: Tip) -> Candidates:
        return Candidates.none(len(tip.token), GUESSES)


class Tables(NamedTuple):
    singles: SuccessorTable
    pairs: SuccessorTable

    @classmethod
    def empty(cls, vocab_size: int) -> "Tables":
        return cls(SuccessorTable.empty(vocab_size), SuccessorTable.empty(_PAIR_ROWS))

    def learn(self, sequences: Sequences, tree: Tree, verdict: Verdict) -> "Tables":
        """Every verified node teaches them, accepted or not."""
        before = jnp.take_along_axis(tree.tokens, tree.parents, axis=1)
        before = before.at[:, 0].set(sequences.tokens_at(sequences.lengths[:, None] - 2)[:, 0])
        seen = Candidates(verdict.successors, verdict.probabilities)
        valid = tree.live & jnp.isfinite(verdict.probabilities).all(axis=-1)
        scopes = sequences.scopes[:, None]
        singles = self.singles.refresh(scopes, tree.tokens, seen, valid)
        return Tables(singles, self.pairs.refresh(scopes, _pair_key(before, tree.tokens), seen, valid))

    def guess(self, sequences: Sequences, tip: Tip) -> Candidates:
        matches, before, token, _ = tip
        width = matches.shape[1]
        positions = jnp.arange(width, dtype=jnp.int32)
        # The longest match that something follows; among equals, the latest.
        ranked = jnp.where(positions < sequences.lengths[:, None] - 1, matches.astype(jnp.int32) * width + positions, 0)
        length, end = jnp.divmod(ranked.max(axis=1), width)
        odds = _ODDS_PER_MATCHED_TOKEN * jnp.maximum(length.astype(jnp.float32) - 0.5, 0)
        copy_chance = odds / (1 + odds)

        pair = self.pairs.get(sequences.scopes, _pair_key(before, token)).scaled(_PAIR_TRUST)
        single = self.singles.get(sequences.scopes, token).scaled(_SINGLE_TRUST * (1 - pair.chances.sum(axis=-1)))
        copy = Candidates(sequences.tokens_at(end[:, None] + 1), copy_chance[:, None])
        return merge(copy, pair.scaled(1 - copy_chance), single.scaled(1 - copy_chance)).best(GUESSES)


def suffix_matches(sequences: Sequences) -> Array:
    """int8 [batch, width]: for each position, how many tokens up to it equal the row's last ones."""
    width = sequences.tokens.shape[1]
    places = sequences.lengths[:, None] + jnp.arange(-_LONGEST_MATCH, 0)
    last = jnp.where(places >= 0, sequences.tokens_at(places), -1)
    padded = jnp.pad(sequences.tokens, [(0, 0), (_LONGEST_MATCH - 1, 0)], constant_values=-2)
    matches = jnp.zeros(sequences.tokens.shape, jnp.int8)
    for at in range(_LONGEST_MATCH):  # unrolled, it is one kernel
        matches = jnp.where(padded[:, at : at + width] == last[:, at, None], matches + 1, 0)
    return matches


def longer_matches(sequences: Sequences, matches: Array, token: Array) -> Array:
    """The matches of paths that gain [batch] tokens."""
    longer = jnp.minimum(jnp.pad(matches[:, :-1], [(0, 0), (1, 0)]) + 1, _LONGEST_MATCH)
    return jnp.where(sequences.tokens == token[:, None], longer, 0)


def _pair_key(first: Array, second: Array) -> Array:
    return first.astype(jnp.uint32) * jnp.uint32(0x9E3779B1) + second.astype(jnp.uint32)
