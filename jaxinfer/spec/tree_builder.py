"""Builds a draft tree best first."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.decode.budget import Budget, rank
from jaxinfer.decode.drafter import Proposal
from jaxinfer.decode.sequences import Sequences
from jaxinfer.spec.candidates import Candidates

RECENT = 4  # the tokens of lookup's longest n-gram
LONGEST_MATCH = 32


class PathEnd(NamedTuple):
    """The tip of a path in each row's draft tree: its matches in the context, last tokens and depth."""

    matches: Array  # [batch, width]; see `suffix_matches`
    recent: Array  # [batch, RECENT], oldest first
    depth: Array  # 0 at the root

    @classmethod
    def of_roots(cls, sequences: Sequences) -> "PathEnd":
        return cls(suffix_matches(sequences), recent_tokens(sequences), jnp.zeros_like(sequences.lengths))

    @property
    def token(self) -> Array:
        return self.recent[:, -1]


class CandidateSource(ABC):
    """Anything that proposes next tokens for a path, such as `LookupTables`."""

    @abstractmethod
    def guess(self, sequences: Sequences, path_end: PathEnd) -> Candidates:
        """Returns [batch, GUESSES] candidates for the token that follows each row's path."""

    def new_tree(self, sequences: Sequences, budget: Budget, max_nodes: int) -> "TreeBuilder":
        """Grows a tree of as many nodes as the budget allows, in arrays that can hold `max_nodes` nodes."""
        return self.grow(TreeBuilder.from_roots(self, sequences, max_nodes), sequences, budget, budget.nodes - 1)

    def grow(self, builder: "TreeBuilder", sequences: Sequences, budget: Budget, count: int) -> "TreeBuilder":
        return builder.grow(self, sequences, budget, count)


class TreeNodes(NamedTuple):
    """The nodes of a growing tree, each with its candidate children. Fields are [batch, max_nodes, ...]."""

    tokens: Array
    parents: Array
    chances: Array  # given the parent
    path_chances: Array  # of the whole path from the root, scaled by `Budget.trusted`
    ancestry: Array  # [batch, max_nodes, max_nodes]
    matches: Array  # [batch, max_nodes, width]: as `suffix_matches`, for the path that ends at the node
    recent: Array  # [batch, max_nodes, RECENT]
    candidates: Candidates  # [batch, max_nodes, GUESSES]: what may follow the node


class TreeBuilder(NamedTuple):
    """Grows a tree by adding the likeliest candidate, for as long as that beats the budget's threshold."""

    nodes: TreeNodes
    taken: Array  # bool [batch, max_nodes, GUESSES]: the candidates that have become nodes
    size: Array  # the nodes used so far, padding included, which is the same in all rows

    @classmethod
    def from_roots(
        cls, source: CandidateSource, sequences: Sequences, max_nodes: int, path_end: PathEnd | None = None
    ) -> "TreeBuilder":
        path_end = path_end or PathEnd.of_roots(sequences)
        chances = sequences.running * jnp.float32(1)
        tokens = path_end.token
        matches = path_end.matches
        candidates = source.guess(sequences, path_end)
        ancestry = jnp.broadcast_to(jnp.arange(max_nodes) == 0, (len(tokens), max_nodes))
        root = TreeNodes(
            tokens, jnp.zeros_like(tokens), chances, chances, ancestry, matches, path_end.recent, candidates
        )
        nodes = jax.tree.map(
            lambda of_root: (
                jnp.zeros((len(of_root), max_nodes, *of_root.shape[1:]), of_root.dtype).at[:, 0].set(of_root)
            ),
            root,
        )
        return cls(nodes, jnp.zeros(nodes.candidates.tokens.shape, bool), jnp.int32(1))

    def grow(self, source: CandidateSource, sequences: Sequences, budget: Budget, count: int) -> "TreeBuilder":
        """Turns up to `count` candidates into nodes."""
        batch, max_nodes, fan_out = self.taken.shape
        rows = jnp.arange(batch)
        end = self.size + count

        def best_candidate(builder: TreeBuilder) -> tuple[Array, Array]:
            """Returns the best candidate's flat index, and its path's probability or 0 if below the threshold."""
            nodes = builder.nodes
            chances = nodes.path_chances[..., None] * budget.trusted(nodes.candidates.chances)
            chances = jnp.where(builder.taken, 0, chances)
            chance = chances.max(axis=(1, 2))
            is_likely = chance > budget.threshold_at(jnp.sum(nodes.path_chances >= chance[:, None], axis=1))
            return chances.reshape(batch, -1).argmax(axis=1).astype(jnp.int32), jnp.where(is_likely, chance, 0)

        def add_node(carry: tuple[TreeBuilder, Array, Array]) -> tuple[TreeBuilder, Array, Array]:
            (nodes, taken, size), candidate, path_chance = carry
            parent, candidate_index = jnp.divmod(candidate, fan_out)
            token, chance = (field[rows, parent, candidate_index] for field in nodes.candidates)
            matches = extend_matches(sequences, nodes.matches[rows, parent], token)
            depth = nodes.ancestry[rows, parent].sum(axis=-1, dtype=jnp.int32)
            recent = jnp.concatenate([nodes.recent[rows, parent, 1:], token[:, None]], axis=1)
            candidates = source.guess(sequences, PathEnd(matches, recent, depth))
            ancestry = nodes.ancestry[rows, parent] | (jnp.arange(max_nodes) == size)
            is_real = path_chance > 0
            node = TreeNodes(token, parent, chance * is_real, path_chance, ancestry, matches, recent, candidates)
            nodes = jax.tree.map(
                lambda all_, of_node: jax.lax.dynamic_update_index_in_dim(all_, of_node, size, 1), nodes, node
            )
            taken |= (is_real[:, None] & (jnp.arange(max_nodes * fan_out) == candidate[:, None])).reshape(taken.shape)
            builder = TreeBuilder(nodes, taken, size + 1)
            return builder, *best_candidate(builder)

        def unfinished(carry: tuple[TreeBuilder, Array, Array]) -> Array:
            builder, _, path_chance = carry
            return (builder.size < end) & jnp.any(path_chance > 0)

        start = self, *best_candidate(self)
        if budget.loops_wait_for_host:  # asking the host whether to go on takes longer than adding padding
            # If XLA knows the size to be a counter, it copies each slice from the host, outside any CUDA graph.
            return jax.lax.fori_loop(0, count, lambda _, carry: add_node(carry), jax.lax.optimization_barrier(start))[0]
        return jax.lax.while_loop(unfinished, add_node, start)[0]

    def revise(self, candidates: Candidates, budget: Budget) -> "TreeBuilder":
        """Replaces the candidates. Each node's probability becomes that of its token in its parent's new candidates."""
        nodes = self.nodes
        index = jnp.arange(self.taken.shape[1])
        siblings = candidates.of_nodes(nodes.parents)
        is_draft_node = (index > 0) & (nodes.chances > 0)
        is_candidate = is_draft_node[..., None] & (siblings.tokens == nodes.tokens[..., None])
        chances = jnp.where(is_draft_node, jnp.sum(siblings.chances, axis=-1, where=is_candidate), nodes.chances)
        taken = jnp.any((nodes.parents[:, None, :] == index[:, None])[..., None] & is_candidate[:, None], axis=2)
        path_chances = budget.path_chances(chances, nodes.ancestry)
        nodes = nodes._replace(chances=chances, path_chances=path_chances, candidates=candidates)
        return TreeBuilder(nodes, taken, self.size)

    def best(self, count: int) -> tuple[Proposal, Array]:
        """Returns the `count` likeliest nodes as a proposal, and each such node's index in this tree."""
        nodes = self.nodes
        kept = rank(nodes.path_chances) < count
        indices = jnp.argsort(~kept, axis=1, stable=True)[:, :count].astype(jnp.int32)
        parents = jnp.where(kept, jnp.cumsum(kept, axis=1) - 1, -1)
        fields = nodes.tokens, jnp.take_along_axis(parents, nodes.parents, axis=1), nodes.chances
        return Proposal(*(jnp.take_along_axis(field, indices, axis=1) for field in fields)), indices


def recent_tokens(sequences: Sequences) -> Array:
    return sequences.tokens_at(sequences.lengths[:, None] + jnp.arange(-RECENT, 0))


def suffix_matches(sequences: Sequences) -> Array:
    """int8 [batch, width]: the length of the match between the tokens that end at each position and the row's end."""
    width = sequences.tokens.shape[1]
    positions = sequences.lengths[:, None] + jnp.arange(-LONGEST_MATCH, 0)
    suffix = jnp.where(positions >= 0, sequences.tokens_at(positions), -1)
    padded = jnp.pad(sequences.tokens, [(0, 0), (LONGEST_MATCH - 1, 0)], constant_values=-2)
    matches = jnp.zeros(sequences.tokens.shape, jnp.int8)
    for index in range(LONGEST_MATCH):  # unrolled, it is one kernel
        matches = jnp.where(padded[:, index : index + width] == suffix[:, index, None], matches + 1, 0)
    return matches


def extend_matches(sequences: Sequences, matches: Array, token: Array) -> Array:
    """Updates `suffix_matches` for paths that each gain one more token. `token` is [batch]."""
    longer = jnp.minimum(jnp.pad(matches[:, :-1], [(0, 0), (1, 0)]) + 1, LONGEST_MATCH)
    return jnp.where(sequences.tokens == token[:, None], longer, 0)
