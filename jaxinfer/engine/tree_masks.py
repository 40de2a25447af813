"""The host's part of a constrained step: finds forced tokens, and fits each row's draft tree to its grammar."""

import heapq
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxinfer.decode.constrained import FittedTree, Forced, Proposed
from jaxinfer.decode.loop import Draft
from jaxinfer.decode.verify import Tree
from jaxinfer.engine.batch import run_limit
from jaxinfer.engine.request import Request
from jaxinfer.text.constraint import MASK_PATIENCE_S, Constraint

_ALL_ALLOWED = np.uint32(0xFFFFFFFF)


class _Node(NamedTuple):
    token: int
    parent: int
    chance: float  # given the parent
    path_chance: float
    source: int
    proposed_index: int | None  # its index in the drafter's tree, if it is there


def first_masks(requests: Sequence[Request], rows: int, words: int) -> np.ndarray:
    """Returns the grammar masks, uint32 [rows, 1, words], for the token that follows each prompt."""
    masks = np.full((rows, 1, words), _ALL_ALLOWED)
    for row, request in enumerate(requests):
        if request.constraint:
            masks[row, 0] = request.constraint.mask
    return masks


def forced_tokens(requests: Sequence[Request], rows: int, nodes: int, words: int, most: int) -> Forced:
    """Finds the tokens that each row's grammar forces next, up to `most` tokens for each row."""
    zeros = np.zeros((rows, nodes), np.int32), np.zeros(rows, np.int32)
    forced: Any = Forced._make([*zeros, np.full((rows, words), _ALL_ALLOWED), np.ones(rows, bool)])
    for row, request in enumerate(requests):
        if (constraint := request.constraint) is None or not request.params.speculative:
            continue
        chain = list[int]()
        free_nodes = min(nodes, run_limit(request) - len(request.tokens)) - 1
        deadline = time.monotonic() + MASK_PATIENCE_S
        while (
            (token := constraint.forced_token) is not None
            and constraint.can_continue_after(token, deadline)
            and len(chain) < min(free_nodes, most)
        ):
            chain.append(token)
            constraint = constraint.after(token)
        forced.tokens[row, : len(chain)] = chain
        forced.counts[row] = len(chain)
        forced.next_masks[row] = constraint.mask
        forced.wants_guesses[row] = len(chain) < free_nodes and (
            token is None or constraint.can_continue_after(token, deadline)
        )
    return forced


def fit_trees(
    requests: Sequence[Request], forced: Forced, proposed: Proposed, words: int, grammar_source: int
) -> FittedTree:
    """Rebuilds each row's tree from its forced tokens and the draft tokens that its grammar allows, with masks.

    `grammar_source` is the source index that credits a token to the grammar.
    """
    drafts, trust = jax.device_get((proposed.draft, proposed.trust))
    rows, nodes = forced.tokens.shape

    def zeros(dtype: type) -> Any:
        return np.zeros((rows, nodes), dtype)

    tree = Tree(zeros(np.int32), zeros(np.int32), zeros(bool))
    chances = zeros(np.float32)
    path_chances = zeros(np.float32)
    sources = zeros(np.int32)
    masks: Any = np.full((rows, nodes, words), _ALL_ALLOWED)
    fitted_indices: Any = np.full(drafts.chances.shape, -1, np.int32)
    for row, request in enumerate(requests):
        guesses = _Guesses(drafts, row, float(trust[row]), int(forced.counts[row]), grammar_source)
        best_nodes = itertools.islice(guesses.best_first(request), nodes if request.params.speculative else 1)
        for index, (node, constraint) in enumerate(best_nodes):
            for column, value in zip(
                (*tree, chances, path_chances, sources), (*node[:2], True, *node[2:5]), strict=True
            ):
                column[row, index] = value  # type: ignore[index]
            if constraint:
                masks[row, index] = constraint.mask
            if node.proposed_index is not None:
                fitted_indices[row, node.proposed_index] = index
    return FittedTree(Draft(tree, chances, sources, drafts.seconds), path_chances, masks, fitted_indices)


class _Guesses:
    """One row's proposed tree, which hangs below its first `depth` forced tokens."""

    def __init__(self, drafts: Draft, row: int, trust: float, depth: int, grammar_source: int) -> None:
        self._trust = trust
        self._depth = depth
        self._grammar_source = grammar_source
        self._tokens = drafts.tree.tokens[row].tolist()
        self._chances = drafts.chances[row].tolist()
        self._sources = drafts.sources[row].tolist()
        parents = drafts.tree.parents[row].tolist()
        self._children: dict[int | None, list[int]] = {}
        for index in np.flatnonzero(drafts.tree.live[row])[1:].tolist():
            self._children.setdefault(parents[index], []).append(index)

    def best_first(self, request: Request) -> Iterator[tuple[_Node, Constraint | None]]:
        """Yields the nodes that are worth verifying, likeliest first, each with the constraint that follows it."""
        root = _Node(request.tokens[-1], 0, 1.0, 1.0, 0, None)
        order = itertools.count()
        heap = [(-1.0, next(order), root, request.constraint)]
        deadline = time.monotonic() + MASK_PATIENCE_S
        for index in itertools.count():
            if not heap:
                return
            *_, node, constraint = heapq.heappop(heap)
            node = node._replace(proposed_index=0) if index == self._depth else node
            yield node, constraint
            for child in self._children_of(node, index, constraint):
                if constraint is None or constraint.can_continue_after(child.token, deadline):
                    child_constraint = constraint.after(child.token) if constraint else None
                    heapq.heappush(heap, (-child.path_chance, next(order), child, child_constraint))

    def _children_of(self, node: _Node, index: int, constraint: Constraint | None) -> Iterator[_Node]:
        children = self._children.get(node.proposed_index, [])
        if constraint and constraint.forced_token is not None:
            matching_guess = next((guess for guess in children if self._tokens[guess] == constraint.forced_token), None)
            yield _Node(constraint.forced_token, index, 1.0, node.path_chance, self._grammar_source, matching_guess)
            return
        allowed = [guess for guess in children if constraint is None or constraint.allows(self._tokens[guess])]
        # Renormalizes: the probability that the drafter gave to forbidden tokens is shared among all other tokens.
        remaining = 1 - sum(self._chances[guess] for guess in children if guess not in allowed)
        for guess in allowed:
            chance = self._chances[guess] / max(remaining, self._chances[guess])
            path_chance = node.path_chance * self._trust * chance
            yield _Node(self._tokens[guess], index, chance, path_chance, self._sources[guess], guess)
