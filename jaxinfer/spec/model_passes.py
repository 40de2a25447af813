"""What the drafters that run a whole language model have in common; see `passes`."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.decode.budget import Budget
from jaxinfer.decode.drafter import Drafter, Proposal
from jaxinfer.decode.loop import prefill_chunk
from jaxinfer.decode.sequences import Sequences, is_in_mask
from jaxinfer.decode.verify import Verdict
from jaxinfer.kv_cache.cache import Cache, PendingEntries
from jaxinfer.models.decoder import forward, output_logits
from jaxinfer.models.model import Model
from jaxinfer.spec.candidates import GUESSES, SIBLING, Calibration, draft_model_candidates, merge
from jaxinfer.spec.lookup import new_tables
from jaxinfer.spec.lookup_tables import LookupTables, NoLookup
from jaxinfer.spec.passes import (
    DraftPasses,
    FirstChoices,
    HitCounts,
    NodeOffsets,
    nodes_to_expand,
    of_nodes,
    tree_capacity,
)
from jaxinfer.spec.tree_builder import TreeBuilder
from jaxinfer.spec.vocabulary import SameVocabulary, Vocabulary


class DraftContext(NamedTuple):
    """The rows' text in the draft model's own tokens (pieces), and the draft model's cache of a prefix of each row."""

    text: Sequences  # a row that is not running here gets no pass
    cache: Cache
    vocabulary: Vocabulary = SameVocabulary()
    is_target_cache: bool = False

    @property
    def next_positions(self) -> Array:
        """The position of the first piece after the cache."""
        return self.text.rope_positions(self.cache.lengths) if self.is_target_cache else self.cache.lengths

    @property
    def lag(self) -> Array:
        """How many pieces before the root each row has yet to cache."""
        return jnp.where(self.text.running, self.text.lengths - 1 - self.cache.lengths, 0)


class Drafting(NamedTuple):
    """One step's inputs, in the target's tokens."""

    sequences: Sequences
    budget: Budget
    tables: LookupTables | NoLookup
    hit_counts: HitCounts

    def lookup_tree(self) -> tuple[TreeBuilder, Array]:
        """Returns the tree that lookup alone builds, and whether each row would gain by a pass of the draft model."""
        sequences, budget, tables, hit_counts = self
        builder = tables.new_tree(sequences, budget, tree_capacity(budget))
        unread = jnp.ones_like(builder.nodes.tokens, bool)
        return builder, nodes_to_expand(builder, unread, hit_counts, budget).any(axis=1)


class ReadNodes(NamedTuple):
    """What the draft passes computed for the proposed nodes. A node is "read" once the draft model has run on it."""

    pending: PendingEntries
    offsets: NodeOffsets
    first_choices: FirstChoices

    def accepted(self, verdict: Verdict) -> Array:
        """Which nodes were both read and accepted."""
        return verdict.path & (self.offsets.of_nodes >= 0)

    def add_to_hit_counts(self, hit_counts: HitCounts, verdict: Verdict) -> HitCounts:
        return hit_counts.add(self.first_choices, verdict.choices, self.accepted(verdict))

    def commit_accepted(self, model: Model, cache: Cache, verdict: Verdict) -> Cache:
        """Returns the draft model's cache with the pending entries of the lag and the accepted path committed."""
        path = self.offsets.of_paths(verdict.path[:, None], self.pending.max_nodes)[:, 0]
        return cache.commit(model.route, self.pending.entries, path)


@dataclass(frozen=True)
class LanguageModelDrafter(Drafter):
    """The base class of `ModelDrafter`, `SelfDrafter` and `CrossTokenizerDrafter`, which differ in their caches."""

    model: Model
    with_lookup: bool = field(default=True, metadata={"static": True})

    calibration: ClassVar[Calibration] = SIBLING

    @property
    def sources(self) -> tuple[str, ...]:
        return ("lookup", "model")

    def timed_model(self) -> Model:
        return self.model

    def new_shared(self, target: Model) -> Any:
        return new_tables(target, self.with_lookup)

    def new_row(self) -> Any:
        return HitCounts.blank()

    def catch_up(self, context: DraftContext, wanted: Array, budget: Budget, chunk: int) -> tuple[DraftContext, Array]:
        """Prefills the draft model on the `wanted` rows whose lag would not fit in one pass.

        Returns the new context, and the seconds that this took by the budget's costs.
        """

        def next_chunk_sizes(cache: Cache) -> Array:
            lag = context._replace(cache=cache).lag
            return jnp.where(wanted & (lag >= budget.pass_nodes), jnp.minimum(lag, chunk), 0)

        def take_chunk(carry: tuple[Cache, Array]) -> tuple[Cache, Array]:
            cache, seconds = carry
            counts = next_chunk_sizes(cache)
            seconds += budget.costs.of_drafting(counts.sum())
            return prefill_chunk(self.model, context.text, cache, counts, chunk).cache, seconds

        start = context.cache, jnp.float32(0)
        cache, seconds = jax.lax.while_loop(lambda carry: next_chunk_sizes(carry[0]).any(), take_chunk, start)
        return context._replace(cache=cache), seconds

    def run_passes(
        self, drafting: Drafting, builder: TreeBuilder, context: DraftContext, seconds: Array
    ) -> tuple[Proposal, ReadNodes]:
        """Grows lookup's tree by draft passes, while a pass gains more than it costs.

        `seconds` is the time that this step has already spent on drafting.
        """
        sequences, budget, tables, hit_counts = drafting

        def next_nodes(passes: DraftPasses) -> Array:
            nodes = passes.builder.nodes
            can_run = context.text.running & (passes.offsets.lag < budget.pass_nodes)
            # A node takes one column. Only the root may have more pieces, as its earlier pieces join the lag.
            too_long = (~context.vocabulary.is_one_piece(nodes.tokens)).at[:, 0].set(False)
            unread = (passes.offsets.of_nodes < 0) & can_run[:, None] & ~jnp.any(nodes.ancestry & too_long[:, None], -1)
            return passes.next_nodes(unread, hit_counts, budget)

        def read_and_grow(carry: tuple[DraftPasses, Array]) -> tuple[DraftPasses, Array]:
            passes = self._run_one_pass(*carry, drafting, context)
            passes = passes._replace(builder=tables.grow(passes.builder, sequences, budget, budget.pass_nodes))
            return passes, next_nodes(passes)

        passes = DraftPasses.before_first_pass(builder, context.cache.layout, budget, context.lag, seconds)
        passes, _ = jax.lax.while_loop(lambda carry: carry[1].any(), read_and_grow, (passes, next_nodes(passes)))
        proposal, indices = passes.best(passes.offsets.of_nodes >= 0, budget.nodes)
        offsets, first_choices = of_nodes((passes.offsets.of_nodes, passes.first_choices), indices)
        return proposal, ReadNodes(passes.pending, NodeOffsets(offsets, passes.offsets.lag), first_choices)

    def _run_one_pass(
        self, passes: DraftPasses, wanted: Array, drafting: Drafting, context: DraftContext
    ) -> DraftPasses:
        """Runs one pass of the draft model over as many of the wanted nodes as fit, and updates their candidates."""
        text, cache, vocabulary, _ = context
        sequences = drafting.sequences
        nodes = passes.builder.nodes
        layout = passes.lay_out(wanted, drafting.budget)
        lag_pieces = text.tokens_at(cache.lengths[:, None] + jnp.arange(drafting.budget.pass_nodes))
        pieces = jnp.where(layout.is_node, vocabulary.last_pieces(of_nodes(nodes.tokens, layout.nodes)), lag_pieces)
        hidden, entries = forward(self.model, pieces, layout.after(context.next_positions), cache, passes.pending)
        logits = output_logits(self.model, hidden, layout.is_node)
        if sequences.next_masks is not None:  # a grammar is known only at the root
            allowed = is_in_mask(sequences.next_masks, vocabulary.to_tokens(jnp.arange(logits.shape[-1]))[None])
            logits = jnp.where(allowed[:, None] | (layout.nodes > 0)[..., None], logits, -jnp.inf)

        lookup_candidates = nodes.candidates.of_nodes(layout.nodes)
        positions = sequences.lengths[:, None] + of_nodes(nodes.ancestry.sum(axis=-1), layout.nodes) - 1
        draft_candidates = draft_model_candidates(
            self.model.route,
            logits,
            layout.is_node,
            lookup_candidates,
            sequences.rule,
            positions,
            vocabulary,
            self.calibration,
        )
        trust = drafting.hit_counts.trust[:, None]
        candidates = merge(draft_candidates.scaled(trust), lookup_candidates.scaled(1 - trust)).best(GUESSES)
        return passes.after(
            layout, entries, candidates, FirstChoices.of(lookup_candidates, draft_candidates), drafting.budget
        )
