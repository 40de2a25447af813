"""The drafter that needs no training.

At each node it guesses from three sources: what followed the longest earlier match in the context,
and what the target has found likely after the last two tokens, and after the last one. The tree
grows by the likeliest path first.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.decode.sequences import Sequences
from jaxinfer.decode.tree import Tree
from jaxinfer.decode.verify import Verdict
from jaxinfer.draft.candidates import Candidates, merge
from jaxinfer.draft.successors import SuccessorTable
from jaxinfer.models.decoder import Model

_MAX_NODES = 16
_MAX_ROWS = 64  # nodes in a whole batch
_LONGEST_MATCH = 16
_PAIR_ROWS = 1 << 17

# How often each source is right.
_EVEN_ODDS_MATCH = 2.5  # a copy after a match of n tokens: n / (n + this)
_PAIR_TRUST = 0.75
_SINGLE_TRUST = 0.5

# The chance of acceptance that a node needs: while memory is the limit, and once arithmetic is.
_FREE_NODE_FLOOR = 0.03
_PAID_NODE_FLOOR = 0.2


class _Growth(NamedTuple):
    """One row's tree as it grows."""

    tree: Tree  # [nodes]
    matches: Array  # [nodes, width]: the tokens up to each position that equal the end of the node's path
    offers: Candidates  # [nodes, count]: children not yet taken, with the chance of their whole path


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Lookup:
    singles: SuccessorTable
    pairs: SuccessorTable
    free_rows: int = field(metadata={"static": True})

    @classmethod
    def empty(cls, model: Model) -> "Lookup":
        return cls(
            SuccessorTable.empty(model.config.vocab_size), SuccessorTable.empty(_PAIR_ROWS), model.route.free_rows
        )

    def propose(self, sequences: Sequences) -> Tree:
        nodes = max(2, min(_MAX_NODES, _MAX_ROWS // len(sequences.lengths)))
        rows_in_step = jnp.arange(1, nodes + 1) * sequences.running.sum()
        floors = jnp.where(rows_in_step <= self.free_rows, _FREE_NODE_FLOOR, _PAID_NODE_FLOOR)
        return jax.vmap(self._grow, in_axes=(0, 0, None))(sequences.tokens, sequences.lengths, floors)

    def observe(self, sequences: Sequences, tree: Tree, verdict: Verdict) -> "Lookup":
        before = jnp.take_along_axis(tree.tokens, tree.parents, axis=1)
        before = before.at[:, :1].set(sequences.tokens_at(sequences.lengths[:, None] - 2))
        seen = Candidates(verdict.successors, verdict.probabilities)
        valid = tree.live & jnp.isfinite(verdict.probabilities).all(axis=-1)
        singles = self.singles.refresh(tree.tokens.astype(jnp.uint32), seen, valid)
        return replace(self, singles=singles, pairs=self.pairs.refresh(_pair_key(before, tree.tokens), seen, valid))

    def _grow(self, context: Array, length: Array, floors: Array) -> Tree:
        nodes = len(floors)
        root, root_matches = context[length - 1], _suffix_matches(context, length)
        root_offers = self._guess(context, length, root_matches, context[jnp.maximum(length - 2, 0)], root)

        def add_node(node: Array, growth: _Growth) -> _Growth:
            tree, matches, offers = growth
            parent, rank = jnp.unravel_index(jnp.argmax(offers.chances), offers.chances.shape)
            token, chance = offers.tokens[parent, rank], offers.chances[parent, rank]
            longer = jnp.minimum(jnp.pad(matches[parent, :-1], (1, 0)) + 1, _LONGEST_MATCH)
            match = jnp.where(context == token, longer, 0)
            children = self._guess(context, length, match, tree.tokens[parent], token).scaled(chance)
            # Chances only fall and floors only rise, so nothing lives after the first dead node.
            added = Tree(token, parent.astype(jnp.int32), chance >= floors[node])
            growth = growth._replace(offers=offers._replace(chances=offers.chances.at[parent, rank].set(0)))
            return jax.tree.map(lambda all_, one: all_.at[node].set(one), growth, _Growth(added, match, children))

        first = _Growth(Tree(root, jnp.int32(0), jnp.bool_(True)), root_matches, root_offers)
        start = jax.tree.map(lambda one: jnp.zeros((nodes, *one.shape), one.dtype).at[0].set(one), first)
        return jax.lax.fori_loop(1, nodes, add_node, start).tree

    def _guess(self, context: Array, length: Array, matches: Array, before: Array, token: Array) -> Candidates:
        """The candidates to follow a path that ends in (before, token)."""
        positions = jnp.arange(len(context), dtype=jnp.int32)
        # The longest match that something follows; among equals, the latest.
        ranked = jnp.where(positions < length - 1, matches.astype(jnp.int32) * len(context) + positions, 0)
        match_length, end = jnp.divmod(ranked.max(), len(context))
        copy_chance = (match_length / (match_length + _EVEN_ODDS_MATCH)).astype(jnp.float32)

        pair = self.pairs.get(_pair_key(before, token)).scaled(_PAIR_TRUST)
        single = self.singles.get(token.astype(jnp.uint32)).scaled(_SINGLE_TRUST * (1 - pair.chances.sum()))
        copy = Candidates(context[end + 1][None], copy_chance[None])
        return merge(copy, pair.scaled(1 - copy_chance), single.scaled(1 - copy_chance))


def _suffix_matches(context: Array, length: Array) -> Array:
    """For each position, how many tokens up to it equal the last ones of the context."""
    padded = jnp.pad(context, (_LONGEST_MATCH, 0), constant_values=-1)
    suffix = jax.lax.dynamic_slice_in_dim(padded, length, _LONGEST_MATCH)
    matches = jnp.zeros(len(context), jnp.int8)
    for start in range(_LONGEST_MATCH):
        matches = jnp.where(padded[start + 1 : start + 1 + len(context)] == suffix[start], matches + 1, 0)
    return matches


def _pair_key(first: Array, second: Array) -> Array:
    return first.astype(jnp.uint32) * jnp.uint32(0x9E3779B1) + second.astype(jnp.uint32)
