"""Grows each row's draft tree best first, in one launch with a program for each row."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic.indexing import gather, scatter
from pallas_kernels.mosaic.lookup.candidates import LISTS, Candidates
from pallas_kernels.mosaic.lookup.guesses import Guesser, PathEnd
from pallas_kernels.mosaic.lookup.tables import Contexts, Settings, Table
from pallas_kernels.mosaic.registers import LANES, Ref, by_rows, full, iota
from pallas_kernels.mosaic.shared_memory import block_barrier
from pallas_kernels.mosaic.target import Target

_CHUNK = 64, LANES  # positions of the context that are matched at once
_POSITIONS = by_rows(*_CHUNK, vector=1, lanes=LANES)


class DraftTree(NamedTuple):
    """Each row's draft tree, with capacity for `max_nodes` nodes.

    Fields are [batch, max_nodes]. Chances are float32, and other fields int32. A slot with no node has zeros.
    """

    tokens: Any
    parents: Any
    chances: Any  # the node's chance, given its parent
    path_chances: Any  # the product of the chances along the path, each times the row's trust
    depths: Any
    recent: Any  # [batch, max_nodes, group_tokens]: the last tokens of the node's path, oldest first
    candidate_tokens: Any  # [batch, max_nodes, guesses]: what may follow the node
    candidate_chances: Any
    taken: Any  # [batch, max_nodes, guesses]: whether the candidate has become a node
    matches: Any  # int8 [batch, max_nodes, width]: the length of the path's suffix that ends at each context position


class Limits(NamedTuple):
    """Which candidates are worth a node."""

    prices: Any  # float32 [nodes]: the chance that a row's k-th likeliest node must exceed
    trust: Any  # float32 [batch]: multiplies each candidate's chance


@functools.partial(jax.jit, static_argnames=["max_nodes", "settings", "target"])
def new_tree(
    singles: Table,
    pairs: Table,
    contexts: Contexts,
    limits: Limits,
    root_chances: Array,
    *,
    max_nodes: int,
    settings: Settings,
    target: Target,
) -> DraftTree:
    """Grows a new tree for each row, of at most `len(limits.prices)` nodes.

    `root_chances`, [batch], is 1, or 0 for a row that has ended. `matches` is written only for nodes, and only within
    the context.
    """
    batch, width = contexts.tokens.shape

    def kernel(inputs: Any, limits: Limits, root_chances: Ref, tree: DraftTree, scratch: Candidates) -> None:
        row = lax.axis_index("row")
        grower = _Grower(Guesser(target, settings, row, scratch, *inputs), limits, tree)
        grower.add_root(root_chances[row])
        grower.grow(jnp.int32(1), limits.prices.shape[0] - 1)

    def field(dtype: Any, *more: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((batch, max_nodes, *more), dtype)

    result = DraftTree(
        tokens=field(jnp.int32),
        parents=field(jnp.int32),
        chances=field(jnp.float32),
        path_chances=field(jnp.float32),
        depths=field(jnp.int32),
        recent=field(jnp.int32, settings.group_tokens),
        candidate_tokens=field(jnp.int32, settings.guesses),
        candidate_chances=field(jnp.float32, settings.guesses),
        taken=field(jnp.int32, settings.guesses),
        matches=field(jnp.int8, width),
    )
    run = target.kernel(kernel, "new_tree", {"row": batch}, out_type=[result], scratch_types=[Candidates.scratch()])
    return run((singles, pairs, contexts), limits, root_chances)[0]


@functools.partial(jax.jit, static_argnames=["count", "settings", "target"])
def grow_tree(
    singles: Table,
    pairs: Table,
    contexts: Contexts,
    limits: Limits,
    tree: DraftTree,
    size: Array,
    *,
    count: int,
    settings: Settings,
    target: Target,
) -> DraftTree:
    """Turns up to `count` more candidates into nodes, in place, from node index `size` on."""

    def kernel(inputs: Any, limits: Limits, tree: DraftTree, size: Ref, scratch: Candidates) -> None:
        grower = _Grower(Guesser(target, settings, lax.axis_index("row"), scratch, *inputs), limits, tree)
        grower.grow(size[0], count)

    refs = jax.tree.map(jax.new_ref, tree)
    run = target.kernel(kernel, "grow_tree", {"row": len(tree.tokens)}, scratch_types=[Candidates.scratch()])
    run((singles, pairs, contexts), limits, refs, size.reshape(1))
    return jax.tree.map(jax.freeze, refs)


class _Grower:
    """Grows one row's tree, inside the kernel. The tree is in global memory, and all threads make the same choices."""

    def __init__(self, guesser: Guesser, limits: Limits, trees: DraftTree) -> None:
        self.guesser = guesser
        self.target = guesser.target
        self.settings = guesser.settings
        self.prices = limits.prices
        self.trust = limits.trust[guesser.row]
        self.context = guesser.contexts.tokens.at[guesser.row]
        self.length = guesser.contexts.lengths[guesser.row]
        self.tree = DraftTree(*(ref.at[guesser.row] for ref in trees))
        self.max_nodes = trees.tokens.shape[1]

    def add_root(self, chance: Array) -> None:
        for ref in self.tree[:-1]:  # all but the matches
            indices, is_inside = _every_element(ref)
            scatter(self.target, ref, indices, full(is_inside.shape, 0, LISTS, ref.dtype), LISTS, is_inside)
        block_barrier(self.target)

        def matches_at(positions: Array) -> Array:
            def look_back(back: Array, matches: Array) -> Array:
                earlier = self._tokens_at(positions - back)
                goes_on = (matches == back) & (positions >= back) & (earlier == self._last_token(back))
                return matches + goes_on.astype(jnp.int32)

            most = jnp.minimum(self.length, self.settings.longest_match)
            return lax.fori_loop(0, most, look_back, full(_CHUNK, 0, _POSITIONS, jnp.int32))

        recent = [self._last_token(back) for back in reversed(range(self.settings.group_tokens))]
        root = jnp.int32(0)
        self._add_node(root, root, root, recent, chance, chance, matches_at)

    def grow(self, size: Array, count: int) -> None:
        """Adds up to `count` nodes, best first, from node index `size` on.

        Stops at the first candidate that is not worth a node, as no later candidate would be.
        """
        end = jnp.minimum(size + count, self.max_nodes)

        def goes_on(state: tuple[Array, Array, Array]) -> Array:
            place, _, path_chance = state
            return (place < end) & (path_chance > 0)

        def add(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            self._add_child(*state)
            return state[0] + 1, *self._best_candidate()

        lax.while_loop(goes_on, add, (size, *self._best_candidate()))

    def _best_candidate(self) -> tuple[Array, Array]:
        """Returns the best free candidate's flat index, and its path's chance, or 0 if it is not worth a node."""
        target = self.target
        tree = self.tree
        (nodes, ranks), is_inside = _every_element(tree.taken)
        own_chances = gather(target, tree.candidate_chances, [nodes, ranks], LISTS) * self.trust
        path_chances = gather(target, tree.path_chances, [nodes], LISTS)
        is_free = is_inside & (gather(target, tree.taken, [nodes, ranks], LISTS) == 0)
        chances = jnp.where(is_free, path_chances * own_chances, 0)
        chance = chances.max(axis=0).max()
        indices = nodes * self.settings.guesses + ranks
        first_best = jnp.where(chances == chance, indices, jnp.iinfo(jnp.int32).max).min(axis=0).min()

        likelier_nodes = (is_inside & (ranks == 0) & (path_chances >= chance)).astype(jnp.int32).sum(axis=0).sum()
        limit = self.prices.shape[0]
        is_worthwhile = (likelier_nodes < limit) & (chance > self.prices[jnp.minimum(likelier_nodes, limit - 1)])
        return first_best, jnp.where(is_worthwhile, chance, 0)

    def _add_child(self, place: Array, candidate: Array, path_chance: Array) -> None:
        tree = self.tree
        settings = self.settings
        parent = lax.div(candidate, settings.guesses)
        rank = lax.rem(candidate, settings.guesses)
        token = tree.candidate_tokens[parent, rank]
        recent = [*(tree.recent[parent, index] for index in range(1, settings.group_tokens)), token]

        def matches_at(positions: Array) -> Array:
            before = gather(self.target, tree.matches.at[parent], [self._within_context(positions - 1)], _POSITIONS)
            longer = jnp.minimum(jnp.where(positions > 0, before.astype(jnp.int32), 0) + 1, settings.longest_match)
            return jnp.where(self._tokens_at(positions) == token, longer, 0)

        chance = tree.candidate_chances[parent, rank]
        block_barrier(self.target)  # every warp has chosen
        tree.taken[parent, rank] = jnp.int32(1)
        self._add_node(place, parent, tree.depths[parent] + 1, recent, chance, path_chance, matches_at)

    def _add_node(
        self,
        place: Array,
        parent: Array,
        depth: Array,
        recent: list[Array],
        chance: Array,
        path_chance: Array,
        matches_at: Callable[[Array], Array],
    ) -> None:
        tree = self.tree
        candidates = self.guesser.guess(PathEnd(recent, depth, *self._write_matches(place, matches_at)))
        candidates.store(
            self.target, tree.candidate_tokens.at[place], tree.candidate_chances.at[place], self.settings.guesses
        )
        tree.tokens[place] = recent[-1]
        tree.parents[place] = parent
        tree.chances[place] = chance
        tree.path_chances[place] = path_chance
        tree.depths[place] = depth
        for index, token in enumerate(recent):
            tree.recent[place, index] = token
        block_barrier(self.target)

    def _write_matches(self, place: Array, matches_at: Callable[[Array], Array]) -> tuple[Array, Array]:
        """Writes the node's row of `matches`. Returns the length and the end of the longest match.

        Only a match with a token after it counts. Among matches of equal length, the latest wins.
        """
        width = self.context.shape[0]
        chunk = _CHUNK[0] * _CHUNK[1]

        def match_chunk(index: Array, best: Array) -> Array:
            positions = iota(_CHUNK, 0, _POSITIONS) * LANES + iota(_CHUNK, 1, _POSITIONS) + index * chunk
            matches = matches_at(positions)
            row = self.tree.matches.at[place]
            scatter(self.target, row, [positions], matches.astype(jnp.int8), _POSITIONS, positions < self.length)
            return jnp.maximum(best, jnp.where(positions < self.length - 1, matches * width + positions, 0))

        chunks = lax.div(self.length + chunk - 1, chunk)
        best = lax.fori_loop(0, chunks, match_chunk, full(_CHUNK, 0, _POSITIONS, jnp.int32)).max(axis=1).max()
        return lax.div(best, width), lax.rem(best, width)

    def _within_context(self, positions: Array) -> Array:
        return jnp.maximum(jnp.minimum(positions, self.length - 1), 0)

    def _tokens_at(self, positions: Array) -> Array:
        return gather(self.target, self.context, [self._within_context(positions)], _POSITIONS)

    def _last_token(self, back: Array | int) -> Array:
        return self.context[self._within_context(self.length - 1 - back)]


def _every_element(ref: Ref) -> tuple[list[Array], Array]:
    """Returns the indices of all of a small array's elements, as [any, 32], and a mask of the real entries.

    The entries past the array's end repeat the last element's indices.
    """
    shape = max(pl.cdiv(ref.size, LANES), 2), LANES  # Mosaic cannot reduce a matrix of one row to a scalar
    flat = iota(shape, 0, LISTS) * LANES + iota(shape, 1, LISTS)
    inside = jnp.minimum(flat, ref.size - 1)
    indices = [inside] if len(ref.shape) == 1 else [lax.div(inside, ref.shape[1]), lax.rem(inside, ref.shape[1])]
    return indices, flat < ref.size
