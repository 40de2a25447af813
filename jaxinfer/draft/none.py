"""Plain decoding: a tree of one node."""

from dataclasses import dataclass, field

import jax

from jaxinfer.decode.budget import Budget
from jaxinfer.decode.drafter import Drafter, DraftState, Proposal
from jaxinfer.decode.sequences import Sequences


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NoDrafter(Drafter):
    name: str = field(default="none", metadata={"static": True})  # see `Drafter`

    def propose(self, state: DraftState, sequences: Sequences, budget: Budget) -> tuple[Proposal, DraftState]:
        return Proposal.chain(sequences.tokens[:, :0], 0.0), state
