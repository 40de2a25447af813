"""Lookup on a route that has kernels for it. The kernels give the same trees and tables as `lookup_tables`."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.sampling import planned_feature
from jaxinfer.backends.route import LookupKernels
from jaxinfer.decode.budget import Budget
from jaxinfer.decode.sequences import Sequences
from jaxinfer.decode.verify import Tree, Verdict
from jaxinfer.spec import lookup_tables
from jaxinfer.spec.candidates import GUESSES, Candidates
from jaxinfer.spec.lookup_tables import LookupTables, SuccessorTable
from jaxinfer.spec.tree_builder import LONGEST_MATCH, RECENT, TreeBuilder, TreeNodes
from pallas_kernels.mosaic import lookup

_SETTINGS = lookup.Settings(
    guesses=GUESSES,
    group_tokens=RECENT,
    longest_match=LONGEST_MATCH,
    hash_multiplier=lookup_tables.HASH_MULTIPLIER,
    newest_share=lookup_tables.NEWEST_SHARE,
    odds_per_matched_token=lookup_tables.ODDS_PER_MATCHED_TOKEN,
    pair_trust=lookup_tables.PAIR_TRUST,
    single_trust=lookup_tables.SINGLE_TRUST,
    group_trust=lookup_tables.GROUP_TRUST,
    group_sharpness=lookup_tables.GROUP_SHARPNESS,
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KernelLookupTables(LookupTables):
    """`LookupTables` that grow a tree in one kernel launch, and update the tables in two launches."""

    kernels: LookupKernels = field(metadata={"static": True})

    def new_tree(self, sequences: Sequences, budget: Budget, max_nodes: int) -> TreeBuilder:
        if max_nodes == 1:  # plain decoding: XLA drops the unused lookup, whereas a kernel would still run it
            return super().new_tree(sequences, budget, max_nodes)
        root_chances = sequences.running.astype(jnp.float32)
        tree = self._run(
            lookup.new_tree, _drafting_contexts(sequences), _limits(budget), root_chances, max_nodes=max_nodes
        )
        return _as_builder(tree, jnp.int32(budget.nodes))

    def grow(self, builder: TreeBuilder, sequences: Sequences, budget: Budget, count: int) -> TreeBuilder:
        if not count:
            return builder
        arguments = _drafting_contexts(sequences), _limits(budget), _as_kernel_tree(builder), builder.size
        return _as_builder(self._run(lookup.grow_tree, *arguments, count=count), builder.size + count)

    def learn(self, sequences: Sequences, tree: Tree, verdict: Verdict) -> "KernelLookupTables":
        live = tree.live.astype(jnp.int32)
        verified = lookup.Verified(tree.tokens, tree.parents, live, verdict.successors, verdict.probabilities)
        tables = self._run(lookup.learn_successors, _contexts(sequences), verified)
        singles, pairs = (SuccessorTable(tags, Candidates(*entries)) for tags, *entries in tables)
        return replace(self, singles=singles, pairs=pairs)

    def _run(self, kernel: Any, *arrays: Any, **options: Any) -> Any:
        tables = [lookup.Table(table.tags, *table.entries) for table in (self.singles, self.pairs)]
        return self.kernels(kernel, *tables, *arrays, settings=_SETTINGS, **options)


def _contexts(sequences: Sequences) -> lookup.Contexts:
    """The rows as the kernels take them. `in_group` helps only sampling, so a run that is all greedy leaves it out."""
    contexts = lookup.Contexts(sequences.tokens, sequences.lengths, sequences.scopes)
    in_group = sequences.settings.in_group
    if in_group is None or planned_feature(sequences.plan, "sampled") is False:
        return contexts
    return contexts._replace(in_group=in_group.astype(jnp.int32))


def _drafting_contexts(sequences: Sequences) -> lookup.Contexts:
    """`_contexts`, plus what drafting needs: each row's seed, temperature and grammar mask."""
    rule = sequences.rule
    return _contexts(sequences)._replace(seeds=rule.seed, temperatures=rule.temperature, allowed=sequences.next_masks)


def _limits(budget: Budget) -> lookup.Limits:
    return lookup.Limits(budget.prices.astype(jnp.float32), budget.trust.astype(jnp.float32))


def _as_kernel_tree(builder: TreeBuilder) -> lookup.DraftTree:
    nodes = builder.nodes
    return lookup.DraftTree(
        tokens=nodes.tokens,
        parents=nodes.parents,
        chances=nodes.chances,
        path_chances=nodes.path_chances,
        depths=nodes.ancestry.sum(axis=-1, dtype=jnp.int32) - 1,
        recent=nodes.recent,
        candidate_tokens=nodes.candidates.tokens,
        candidate_chances=nodes.candidates.chances,
        taken=builder.taken.astype(jnp.int32),
        matches=nodes.matches,
    )


def _as_builder(tree: lookup.DraftTree, size: Array) -> TreeBuilder:
    nodes = TreeNodes(
        tokens=tree.tokens,
        parents=tree.parents,
        chances=tree.chances,
        path_chances=tree.path_chances,
        ancestry=Tree(tree.tokens, tree.parents, jnp.ones(tree.tokens.shape, bool)).ancestry(),
        matches=tree.matches,
        recent=tree.recent,
        candidates=Candidates(tree.candidate_tokens, tree.candidate_chances),
    )
    return TreeBuilder(nodes, tree.taken != 0, size)
