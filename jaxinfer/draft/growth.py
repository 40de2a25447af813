"""A tree that grows by the likeliest path first, for as long as a new node would pay."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.decode.budget import Budget, rank
from jaxinfer.decode.drafter import Proposal
from jaxinfer.decode.sequences import Sequences
from jaxinfer.draft.candidates import Candidates
from jaxinfer.draft.guesses import Guesser, Tip, longer_matches


class Nodes(NamedTuple):
    """Fields are [batch, room, ...]. A node with no chance is padding."""

    tokens: Array
    parents: Array
    chances: Array  # given the parent
    path_chances: Array  # trusted
    ancestry: Array  # [batch, room, room]
    matches: Array  # [batch, room, width]: the tokens up to each position that equal the end of the node's path
    offers: Candidates  # [batch, room, GUESSES]: what may follow the node


class Growth(NamedTuple):
    nodes: Nodes
    taken: Array  # bool [batch, room, GUESSES]: the offers that have become nodes
    size: Array  # the places used; all rows fill theirs together

    @classmethod
    def from_roots(cls, guesser: Guesser, sequences: Sequences, room: int, tip: Tip | None = None) -> "Growth":
        tip, chances = tip or Tip.of_roots(sequences), sequences.running * jnp.float32(1)
        tokens, matches, offers = tip.token, tip.matches, guesser.guess(sequences, tip)
        ancestry = jnp.broadcast_to(jnp.arange(room) == 0, (len(tokens), room))
        root = Nodes(tokens, jnp.zeros_like(tokens), chances, chances, ancestry, matches, offers)
        nodes = jax.tree.map(lambda one: jnp.zeros((len(one), room, *one.shape[1:]), one.dtype).at[:, 0].set(one), root)
        return cls(nodes, jnp.zeros(nodes.offers.tokens.shape, bool), jnp.int32(1))

    def grow(self, guesser: Guesser, sequences: Sequences, budget: Budget, most: int | None = None) -> "Growth":
        """Turns up to `most` offers into nodes; by default, as many as a tree has room for below its root."""
        batch, room, guesses = self.taken.shape
        count = budget.nodes - 1 if most is None else most
        rows, end = jnp.arange(batch), self.size + count

        def best_offer(growth: Growth) -> tuple[Array, Array]:
            """Its flat index, and its path's chance, or 0 if it would not pay."""
            nodes = growth.nodes
            chances = jnp.where(growth.taken, 0, nodes.path_chances[..., None] * budget.trusted(nodes.offers.chances))
            chance = chances.max(axis=(1, 2))
            pays = chance > budget.price_at(jnp.sum(nodes.path_chances >= chance[:, None], axis=1))
            return chances.reshape(batch, -1).argmax(axis=1).astype(jnp.int32), jnp.where(pays, chance, 0)

        def add_node(carry: tuple[Growth, Array, Array]) -> tuple[Growth, Array, Array]:
            (nodes, taken, size), offer, path_chance = carry
            parent, place = jnp.divmod(offer, guesses)
            token, chance = (field[rows, parent, place] for field in nodes.offers)
            matches = longer_matches(sequences, nodes.matches[rows, parent], token)
            depth = nodes.ancestry[rows, parent].sum(axis=-1, dtype=jnp.int32)
            offers = guesser.guess(sequences, Tip(matches, nodes.tokens[rows, parent], token, depth))
            ancestry, real = nodes.ancestry[rows, parent] | (jnp.arange(room) == size), path_chance > 0
            node = Nodes(token, parent, chance * real, path_chance, ancestry, matches, offers)
            nodes = jax.tree.map(lambda all_, one: jax.lax.dynamic_update_index_in_dim(all_, one, size, 1), nodes, node)
            taken |= (real[:, None] & (jnp.arange(room * guesses) == offer[:, None])).reshape(taken.shape)
            growth = Growth(nodes, taken, size + 1)
            return growth, *best_offer(growth)

        def unfinished(carry: tuple[Growth, Array, Array]) -> Array:
            growth, _, path_chance = carry
            return (growth.size < end) & jnp.any(path_chance > 0)

        start = self, *best_offer(self)
        if sequences.plan:  # asking the host whether to go on takes longer than adding a node of padding
            # If XLA knows the size to be a counter, it copies each slice from the host, outside any CUDA graph.
            return jax.lax.fori_loop(0, count, lambda _, carry: add_node(carry), jax.lax.optimization_barrier(start))[0]
        return jax.lax.while_loop(unfinished, add_node, start)[0]

    def revise(self, offers: Candidates, budget: Budget) -> "Growth":
        """Takes better offers. Each node's chance becomes that of its token among its parent's."""
        nodes, index = self.nodes, jnp.arange(self.taken.shape[1])
        siblings = offers.of_nodes(nodes.parents)
        grown = (index > 0) & (nodes.chances > 0)
        is_offer = grown[..., None] & (siblings.tokens == nodes.tokens[..., None])
        chances = jnp.where(grown, jnp.sum(siblings.chances, axis=-1, where=is_offer), nodes.chances)
        taken = jnp.any((nodes.parents[:, None, :] == index[:, None])[..., None] & is_offer[:, None], axis=2)
        path_chances = budget.path_chances(chances, nodes.ancestry)
        return Growth(nodes._replace(chances=chances, path_chances=path_chances, offers=offers), taken, self.size)

    def best(self, count: int) -> tuple[Proposal, Array]:
        """The likeliest nodes as a tree of their own, and where each of them is in this one."""
        nodes = self.nodes
        kept = rank(nodes.path_chances) < count
        places = jnp.argsort(~kept, axis=1, stable=True)[:, :count].astype(jnp.int32)
        parents = jnp.where(kept, jnp.cumsum(kept, axis=1) - 1, -1)
        fields = nodes.tokens, jnp.take_along_axis(parents, nodes.parents, axis=1), nodes.chances
        return Proposal(*(jnp.take_along_axis(field, places, axis=1) for field in fields)), places
