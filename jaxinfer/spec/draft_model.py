"""Drafting with a smaller model of the same tokenizer. Its cache may lag behind the target's until it is needed."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxinfer.decode.budget import Budget, catch_up_chunk
from jaxinfer.decode.drafter import DraftState, Proposal
from jaxinfer.decode.loop import prefill_chunk
from jaxinfer.decode.sequences import Sequences
from jaxinfer.decode.verify import Tree, Verdict
from jaxinfer.models.model import Model
from jaxinfer.spec.model_passes import DraftContext, Drafting, LanguageModelDrafter


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ModelDrafter(LanguageModelDrafter):
    """A drafter that runs a smaller model with the same tokenizer, merged with lookup."""

    def small_model(self) -> Model:
        return self.model

    def prefill(self, state: DraftState, sequences: Sequences, chunk: int) -> DraftState:
        cache = state.own_cache
        # Rows that have just ended are prefilled too, as other requests may share their pages.
        lag = jnp.where(sequences.failed, 0, sequences.lengths - 1 - cache.lengths)
        counts = sequences.before_pause(cache.lengths, lag)
        return state._replace(cache=prefill_chunk(self.model, sequences, cache, counts, chunk).cache)

    def propose(self, state: DraftState, sequences: Sequences, budget: Budget) -> tuple[Proposal, DraftState]:
        batch = len(sequences.lengths)
        drafting = Drafting(sequences, budget, state.shared, state.rows)
        builder, wants_pass = drafting.lookup_tree()
        context = DraftContext(sequences, state.own_cache)
        lags = jnp.bool(False)
        if budget.loops_wait_for_host:  # this step makes do with lookup, and the loop catches up after it
            lags = jnp.any(wants_pass & (context.lag >= budget.pass_nodes))
            seconds = jnp.where(lags, budget.costs.of_drafting(context.lag.sum()), 0)
        else:
            context, seconds = self.catch_up(context, wants_pass, budget, catch_up_chunk(batch))
        proposal, read_nodes = self.run_passes(drafting, builder, context, seconds)
        return proposal._replace(lags=lags), state._replace(cache=context.cache, step=read_nodes)

    def observe(self, state: DraftState, sequences: Sequences, tree: Tree, verdict: Verdict) -> DraftState:
        tables = state.shared.learn(sequences, tree, verdict)
        cache = state.step.commit_accepted(self.model, state.own_cache, verdict)
        return DraftState(tables, state.step.add_to_hit_counts(state.rows, verdict), cache=cache)
