"""The drafter that needs no model and no training."""

from dataclasses import dataclass, field

import jax

from jaxinfer.decode.budget import Budget
from jaxinfer.decode.drafter import Drafter, DraftState, Proposal
from jaxinfer.decode.sequences import Sequences
from jaxinfer.decode.tree import Tree
from jaxinfer.decode.verify import Verdict
from jaxinfer.draft.growth import Growth
from jaxinfer.draft.guesses import Tables
from jaxinfer.models.model import Model


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Lookup(Drafter):
    name: str = field(default="lookup", metadata={"static": True})  # see `Drafter`

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.name,)

    def new_shared(self, target: Model) -> Tables:
        return Tables.empty(target.config.vocab_size)

    def propose(self, state: DraftState, sequences: Sequences, budget: Budget) -> tuple[Proposal, DraftState]:
        growth = Growth.from_roots(state.shared, sequences, budget.nodes)
        nodes = growth.grow(state.shared, sequences, budget).nodes
        return Proposal(nodes.tokens, nodes.parents, nodes.chances), state

    def observe(self, state: DraftState, sequences: Sequences, tree: Tree, verdict: Verdict) -> DraftState:
        return state._replace(shared=state.shared.learn(sequences, tree, verdict))
