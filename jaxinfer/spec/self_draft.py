"""Drafting with a four-bit copy of the target. The copy reads the target's KV cache, so it needs no prefill.

It keeps no cache of its own.
"""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp

from jaxinfer.decode.budget import Budget
from jaxinfer.decode.drafter import DraftState, Proposal
from jaxinfer.decode.sequences import Sequences
from jaxinfer.decode.verify import Tree, Verdict
from jaxinfer.models.model import Model
from jaxinfer.spec.candidates import OWN_COPY
from jaxinfer.spec.model_passes import DraftContext, Drafting, LanguageModelDrafter


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SelfDrafter(LanguageModelDrafter):
    """A drafter that runs a quantized copy of the target, merged with lookup."""

    name: str = field(default="self", metadata={"static": True})  # see `Drafter`

    calibration = OWN_COPY

    def borrowing(self, target: Model) -> "SelfDrafter":
        """The copy applies the target's adapters, where its kernels can."""
        if self.model.route.gates_outputs:
            return self
        return replace(self, model=replace(self.model, adapters=target.adapters))

    def propose(self, state: DraftState, sequences: Sequences, budget: Budget) -> tuple[Proposal, DraftState]:
        assert state.target_cache
        drafting = Drafting(sequences, budget, state.shared, state.rows)
        context = DraftContext(sequences, state.target_cache, is_target_cache=True)
        proposal, read_nodes = self.run_passes(drafting, drafting.lookup_tree()[0], context, jnp.float32(0))
        return proposal, state._replace(step=read_nodes)

    def observe(self, state: DraftState, sequences: Sequences, tree: Tree, verdict: Verdict) -> DraftState:
        return DraftState(
            state.shared.learn(sequences, tree, verdict), state.step.add_to_hit_counts(state.rows, verdict)
        )
