"""Grows a draft tree over several passes of a draft network.

Lookup proposes children for each new node at once. The network then expands the nodes where it is likely to add most,
several in a pass, and its candidates replace lookup's there. Passes go on while `expected_gain > rate * pass_time`, so
no pass is made while lookup copies a long span of the context, or below an unlikely token.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.decode.budget import Budget
from jaxinfer.decode.drafter import Proposal
from jaxinfer.decode.stats import trust
from jaxinfer.kv_cache.cache import CacheLayout, Entries, PendingEntries
from jaxinfer.models.layer import Nodes
from jaxinfer.spec.candidates import Candidates
from jaxinfer.spec.tree_builder import TreeBuilder

_DECAY = 0.98  # at each step; so a model that was given up is tried again now and then
_PRIOR_MISSES = 3.0
_PRIOR_CORRECTION_RATE = 0.65

_MAX_PASSES = 8
_CONFIDENT_COPY = 0.85  # above this chance from lookup, the network is not run on a node
_GAIN_FACTOR = 1.6  # a pass also adds second choices, and opens the way for the next pass


class FirstChoices(NamedTuple):
    """Lookup's and the draft network's best guess at a node, kept to score them against the target."""

    lookup_token: Array  # -1 if lookup had no guess
    model_token: Array
    model_chance: Array

    @classmethod
    def blank(cls, *shape: int) -> "FirstChoices":
        return cls(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32))

    @classmethod
    def of(cls, guesses: Candidates, draft_candidates: Candidates) -> "FirstChoices":
        lookup_token = jnp.where(guesses.chances[..., 0] > 0, guesses.tokens[..., 0], -1)
        return cls(lookup_token, draft_candidates.tokens[..., 0], draft_candidates.chances[..., 0])


class HitCounts(NamedTuple):
    """Running counts, [batch], of how often lookup and the draft network each guessed the target's token."""

    first_choices: Array
    lookup_hits: Array
    model_hits: Array
    expected_hits: Array

    @classmethod
    def blank(cls) -> "HitCounts":
        return cls(*[jnp.float32(0)] * 4)

    @property
    def correction_rate(self) -> Array:
        """The fraction of lookup's misses that the network turns into hits."""
        corrections = self.model_hits - self.lookup_hits + _PRIOR_MISSES * _PRIOR_CORRECTION_RATE
        return jnp.maximum(corrections, 0) / (self.first_choices - self.lookup_hits + _PRIOR_MISSES)

    @property
    def trust(self) -> Array:
        return trust(self.model_hits, self.expected_hits)

    def add(self, first_choices: FirstChoices, choices: Array, counted: Array) -> "HitCounts":
        lookup_token, model_token, model_chance = first_choices
        new = counted, lookup_token == choices, model_token == choices, model_chance
        sums = [jnp.where(counted, values, 0).sum(axis=1) for values in new]
        return HitCounts(*(old * _DECAY + added for old, added in zip(self, sums, strict=True)))


class NodeOffsets(NamedTuple):
    """Where each tree node's keys are among the pending cache entries of this step's passes."""

    of_nodes: Array  # [batch, max_nodes]; -1 for a node that the model has not read
    lag: Array  # [batch]

    def of_lag(self, capacity: int) -> Array:
        """bool [batch, capacity]: which pending entries hold the lag, the uncached tokens before the root."""
        root = self.of_nodes[:, :1]
        index = jnp.arange(capacity)
        return (index < root) & (index >= root - self.lag[:, None])

    def of_paths(self, paths: Array, capacity: int) -> Array:
        """Marks the pending entries on each path: the lag, and the path's nodes that the model has read.

        bool [batch, n, max_nodes] -> [batch, n, capacity].
        """
        on_path = paths[..., None] & (self.of_nodes[:, None, :, None] == jnp.arange(capacity))
        return on_path.any(axis=2) | self.of_lag(capacity)[:, None]


class PassLayout(NamedTuple):
    """Which token is in each column of one draft pass, and its attention mask.

    The lag, the tokens before the root that the draft model has not cached, comes first:

      pass 1: [lag, lag, root, node, node, -]    pass 2: [node, node, -, -, -, -]
    """

    offsets: NodeOffsets  # with this pass's nodes
    columns: Array  # [batch, max_nodes]; -1 for a node that is not in this pass
    nodes: Array  # [batch, width], where `is_node`
    is_node: Array
    mask: Array  # [batch, width, capacity]

    @classmethod
    def of(
        cls, wanted: Array, ancestry: Array, offsets: NodeOffsets, first_offset: Array, width: int, capacity: int
    ) -> "PassLayout":
        """Places the wanted nodes in order, as far as they fit. So a node never gets in without its parent."""
        lag = jnp.where(wanted[:, 0], offsets.lag, 0)[:, None]
        columns = lag + jnp.cumsum(wanted, axis=1, dtype=jnp.int32) - 1
        columns = jnp.where(wanted & (columns < width), columns, -1)
        offsets = offsets._replace(of_nodes=jnp.where(columns >= 0, first_offset + columns, offsets.of_nodes))
        occupants = columns[:, None, :] == jnp.arange(width)[:, None]
        nodes = occupants.argmax(axis=-1)
        is_node = occupants.any(axis=-1)

        node_mask = offsets.of_paths(jnp.take_along_axis(ancestry, nodes[..., None], axis=1), capacity)
        causal = jnp.arange(capacity) <= first_offset + jnp.arange(width)[:, None]
        lag_mask = (jnp.arange(width) < lag)[..., None] & causal & offsets.of_lag(capacity)[:, None]
        return cls(offsets, columns, nodes, is_node, jnp.where(is_node[..., None], node_mask, lag_mask))

    def after(self, lengths: Array) -> Nodes:
        """The pass's positions and mask, after `lengths` cached tokens. A node follows the lag and its ancestors."""
        return Nodes.tree(lengths, self.mask.sum(axis=-1, dtype=jnp.int32) - 1, self.mask)

    def update(self, by_node: Array, by_column: Array) -> Array:
        """Puts the pass's results, [batch, width, ...], in their nodes' places in [batch, max_nodes, ...]."""
        columns = self.columns.reshape(*self.columns.shape, *[1] * (by_node.ndim - 2))
        return jnp.where(columns >= 0, jnp.take_along_axis(by_column, columns, axis=1), by_node)


def tree_capacity(budget: Budget) -> int:
    """How many nodes to allocate for a tree: more than are proposed, as the network rejects many of lookup's nodes."""
    return budget.nodes + budget.pass_nodes * min(_MAX_PASSES, budget.nodes)


class DraftPasses(NamedTuple):
    """The state of one step's draft passes: the tree so far, and the pending cache entries."""

    builder: TreeBuilder
    pending: PendingEntries
    offsets: NodeOffsets
    first_choices: FirstChoices  # [batch, max_nodes]
    seconds: Array

    @classmethod
    def before_first_pass(
        cls, builder: TreeBuilder, layout: CacheLayout, budget: Budget, lag: Array, seconds: Array
    ) -> "DraftPasses":
        batch, max_nodes = builder.nodes.tokens.shape
        offsets = NodeOffsets(jnp.full((batch, max_nodes), -1, jnp.int32), lag)
        pending = layout.new_pending(batch, max_nodes - budget.nodes)
        return cls(builder, pending, offsets, FirstChoices.blank(batch, max_nodes), seconds)

    def next_nodes(self, unread: Array, hit_counts: HitCounts, budget: Budget) -> Array:
        return nodes_to_expand(self.builder, unread, hit_counts, budget) & (self.pending.size < self.pending.max_nodes)

    def lay_out(self, wanted: Array, budget: Budget) -> PassLayout:
        ancestry = self.builder.nodes.ancestry
        return PassLayout.of(
            wanted, ancestry, self.offsets, self.pending.size, budget.pass_nodes, self.pending.max_nodes
        )

    def after(
        self, layout: PassLayout, entries: Entries, candidates: Candidates, read: FirstChoices, budget: Budget
    ) -> "DraftPasses":
        """Adds a pass's results to the tree."""
        before = self.builder.nodes.candidates, self.first_choices
        candidates, first_choices = jax.tree.map(layout.update, before, (candidates, read))
        seconds = self.seconds + budget.costs.of_drafting(layout.mask.any(axis=-1).sum())
        pending = PendingEntries(entries, self.pending.size + budget.pass_nodes)
        return DraftPasses(self.builder.revise(candidates, budget), pending, layout.offsets, first_choices, seconds)

    def best(self, read: Array, count: int) -> tuple[Proposal, Array]:
        """As `TreeBuilder.best`. A node is credited to the network if the network overruled lookup at its parent."""
        proposal, indices = self.builder.best(count)
        kept = of_nodes((read, self.first_choices.lookup_token), indices)
        parent_read, lookup_tokens = of_nodes(kept, proposal.parents)
        sources = (parent_read & (proposal.tokens != lookup_tokens)).astype(jnp.int32)
        return proposal._replace(sources=sources, seconds=self.seconds), indices


def nodes_to_expand(builder: TreeBuilder, unread: Array, hit_counts: HitCounts, budget: Budget) -> Array:
    """The nodes for the next pass, with their ancestors; or none, if the pass would cost more than it gains."""
    nodes = builder.nodes
    kept = budget.select(nodes.path_chances)
    # A new node must beat either the threshold or the least likely node.
    weakest = jnp.min(nodes.path_chances, axis=1, where=kept, initial=1)
    threshold = jnp.minimum(budget.threshold_at(kept.sum(axis=1)), weakest)[:, None]

    def surplus(chances: Array) -> Array:
        return jnp.maximum(nodes.path_chances * budget.trusted(chances) - threshold, 0)

    best_chance = nodes.candidates.chances[..., 0]
    chance_after_pass = best_chance + (1 - best_chance) * hit_counts.correction_rate[:, None]
    gains = jnp.where(
        kept & unread & (best_chance < _CONFIDENT_COPY), surplus(chance_after_pass) - surplus(best_chance), 0
    )
    wanted = unread & jnp.any(nodes.ancestry & (gains > 0)[..., None], axis=1)
    seconds = budget.costs.of_drafting(jnp.minimum(wanted.sum(axis=1), budget.pass_nodes).sum())
    return wanted & (_GAIN_FACTOR * gains.sum() > budget.tokens_per_s * seconds)


def of_nodes(arrays: Any, nodes: Array) -> Any:
    """A pytree of [batch, max_nodes] -> the same of [batch, n]."""
    return jax.tree.map(lambda array: jnp.take_along_axis(array, nodes, axis=1), arrays)
