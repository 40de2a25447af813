"""Prompt lookup and n-gram tables: the candidates of drafting with no model.

Candidates come from three sources: what followed the longest earlier match in the context, and what the target has
found likely after the last two tokens, and after the last token. A group, the samples of one prompt, has a fourth
source: what the target found likely after the same four tokens in another sample.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.sampling import gumbel_noise, if_needed, planned_feature
from jaxinfer.decode.sequences import Sequences, is_in_mask
from jaxinfer.decode.verify import SUCCESSORS, Tree, Verdict
from jaxinfer.spec.candidates import GUESSES, Candidates, merge
from jaxinfer.spec.tree_builder import RECENT, CandidateSource, PathEnd, recent_tokens

NEWEST_SHARE = 0.3  # of an entry's running average
HASH_MULTIPLIER = 0x9E3779B1
_PAIR_ROWS = 1 << 17

# How often each source is right.
ODDS_PER_MATCHED_TOKEN = 0.45  # of a copy; the first token of the match counts half
PAIR_TRUST = 0.4
SINGLE_TRUST = 0.35
GROUP_TRUST = 0.9
GROUP_SHARPNESS = 2.5  # of the softmax over a group's guesses, given the noise


class SuccessorTable(NamedTuple):
    """A hash table from a scope and an n-gram to its likeliest next tokens. A collision evicts the older entry."""

    tags: Array  # uint32 [rows, 3]: the scope's two words, and the key
    entries: Candidates  # [rows, SUCCESSORS]

    @classmethod
    def empty(cls, rows: int) -> "SuccessorTable":
        return cls(jnp.zeros((rows, 3), jnp.uint32), Candidates.none(rows, SUCCESSORS))

    def get(self, scopes: Array, keys: Array) -> Candidates:
        """Returns each key's candidates, or zeros on a miss. `scopes` is [..., 2], and broadcasts against `keys`."""
        rows, tags = self._locate(scopes, keys)
        found = Candidates(self.entries.tokens[rows], self.entries.chances[rows])
        is_hit = jnp.all(self.tags[rows] == tags, axis=-1, keepdims=True)
        return Candidates(*(jnp.where(is_hit, field, 0) for field in found))

    def refresh(self, scopes: Array, keys: Array, seen: Candidates, valid: Array) -> "SuccessorTable":
        """Blends `seen` into the entries of `keys`, where `valid`."""
        known = self.get(scopes, keys)
        share = jnp.where(known.chances[..., 0] > 0, NEWEST_SHARE, 1)
        blended = merge(seen.scaled(share), known.scaled(1 - share)).best(SUCCESSORS)
        rows, tags = self._locate(scopes, keys)
        rows = jnp.where(valid, rows, len(self.tags))
        # One writer for each row. A GPU could otherwise pair one scope's tag with another scope's entry.
        is_overwritten = jnp.triu(rows.ravel()[:, None] == rows.ravel(), k=1).any(axis=1).reshape(rows.shape)
        rows = jnp.where(is_overwritten, len(self.tags), rows)
        return jax.tree.map(lambda old, new: old.at[rows].set(new, mode="drop"), self, SuccessorTable(tags, blended))

    def _locate(self, scopes: Array, keys: Array) -> tuple[Array, Array]:
        """Returns the table row and the tag of each key.

        Each scope has its own hash function, so an eviction does not reveal which key another scope used.
        """
        tags = jnp.stack(jnp.broadcast_arrays(scopes[..., 0], scopes[..., 1], keys.astype(jnp.uint32)), axis=-1)
        return (tags[..., 2] * (tags[..., 0] | 1) + tags[..., 1]) % len(self.tags), tags


@jax.tree_util.register_static
@dataclass(frozen=True)
class NoLookup(CandidateSource):
    """Stands in for `LookupTables` in a drafter that works without lookup."""

    def learn(self, sequences: Sequences, tree: Tree, verdict: Verdict) -> "NoLookup":
        return self

    def guess(self, sequences: Sequences, path_end: PathEnd) -> Candidates:
        return Candidates.none(len(path_end.token), GUESSES)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LookupTables(CandidateSource):
    """The unigram and bigram tables that lookup learns from the target, and the candidates that it proposes."""

    singles: SuccessorTable
    pairs: SuccessorTable  # it holds the groups' longer n-grams too

    @classmethod
    def empty(cls, vocab_size: int) -> "LookupTables":
        return cls(SuccessorTable.empty(vocab_size), SuccessorTable.empty(_PAIR_ROWS))

    def learn(self, sequences: Sequences, tree: Tree, verdict: Verdict) -> "LookupTables":
        """Updates both tables from every verified node, accepted or not."""
        columns = [tree.tokens]
        root_recent = recent_tokens(sequences)
        for back in range(2, RECENT + 1):
            columns.insert(0, jnp.take_along_axis(columns[0], tree.parents, axis=1).at[:, 0].set(root_recent[:, -back]))
        recent = jnp.stack(columns, axis=-1)
        seen = Candidates(verdict.successors, verdict.probabilities)
        valid = tree.live & jnp.isfinite(verdict.probabilities).all(axis=-1)
        scopes = sequences.scopes[:, None]
        singles = self.singles.refresh(scopes, tree.tokens, seen, valid)
        pairs = self.pairs.refresh(scopes, _key(recent[..., -2:]), seen, valid)
        if (in_group := sequences.settings.in_group) is None:
            return LookupTables(singles, pairs)
        return LookupTables(singles, pairs.refresh(scopes, _key(recent), seen, valid & in_group[:, None]))

    def guess(self, sequences: Sequences, path_end: PathEnd) -> Candidates:
        matches, recent, depth = path_end
        width = matches.shape[1]
        positions = jnp.arange(width, dtype=jnp.int32)
        # The longest match that something follows; among equals, the latest.
        ranked = jnp.where(positions < sequences.lengths[:, None] - 1, matches.astype(jnp.int32) * width + positions, 0)
        length, end = jnp.divmod(ranked.max(axis=1), width)
        odds = ODDS_PER_MATCHED_TOKEN * jnp.maximum(length.astype(jnp.float32) - 0.5, 0)
        copy = Candidates(sequences.tokens_at(end[:, None] + 1), (odds / (1 + odds))[:, None])

        def mask_by_grammar(found: Candidates) -> Candidates:
            """Zeroes the chances of tokens that the grammar forbids. The grammar's mask is known only at the root."""
            if sequences.next_masks is None:
                return found
            is_allowed = (depth > 0)[:, None] | is_in_mask(sequences.next_masks, found.tokens)
            return found._replace(chances=found.chances * is_allowed)

        copy = mask_by_grammar(copy)
        pair = mask_by_grammar(self.pairs.get(sequences.scopes, _key(recent[:, -2:])))
        pair = pair.scaled(PAIR_TRUST)
        copy_miss_chance = 1 - copy.chances[:, 0]
        single = mask_by_grammar(self.singles.get(sequences.scopes, path_end.token)).scaled(
            SINGLE_TRUST * (1 - pair.chances.sum(axis=-1))
        )
        without_group = merge(copy, pair.scaled(copy_miss_chance), single.scaled(copy_miss_chance)).best(GUESSES)
        if (in_group := sequences.settings.in_group) is None:
            return without_group

        def with_group() -> Candidates:
            found = mask_by_grammar(self.pairs.get(sequences.scopes, _key(recent)))
            from_group = _reweight_by_noise(found, sequences, sequences.lengths + depth).scaled(GROUP_TRUST * in_group)
            return merge(from_group, without_group.scaled(1 - from_group.chances.sum(axis=-1))).best(GUESSES)

        return if_needed(planned_feature(sequences.plan, "sampled"), in_group.any(), with_group, lambda: without_group)


def _reweight_by_noise(found: Candidates, sequences: Sequences, positions: Array) -> Candidates:
    """Redistributes the candidates' chances by this row's Gumbel noise.

    The samples of one prompt differ only by their noise, which is known in advance.
    """
    noise = gumbel_noise(sequences.rule.seed, positions[:, None], found.tokens[:, None])[:, 0]
    temperature = sequences.rule.temperature[:, None]
    scores = GROUP_SHARPNESS * (jnp.log(found.chances) + temperature * noise)
    shares = jnp.nan_to_num(jax.nn.softmax(scores, where=found.chances > 0))
    # `total` is the target's probability of sampling one of the candidates at temperature 1. `total ** temperature` is
    # a rough estimate of that probability at this row's temperature: it rises to 1 as sampling becomes greedy.
    total = found.chances.sum(axis=-1, keepdims=True)
    return found._replace(chances=shares * total**temperature)


def _key(tokens: Array) -> Array:
    """A hash of [..., n] tokens."""
    columns = jnp.moveaxis(tokens.astype(jnp.uint32), -1, 0)
    return functools.reduce(lambda key, token: key * jnp.uint32(HASH_MULTIPLIER) + token, columns)
