"""Drafting with no model, by the candidates of `lookup_tables`."""

from dataclasses import dataclass, field

import jax

from jaxinfer.backends.route import Route
from jaxinfer.decode.budget import Budget
from jaxinfer.decode.drafter import Drafter, DraftState, Proposal
from jaxinfer.decode.sequences import Sequences
from jaxinfer.decode.verify import Tree, Verdict
from jaxinfer.models.model import Model
from jaxinfer.spec.lookup_tables import LookupTables, NoLookup


def new_tables(target: Model, with_lookup: bool) -> LookupTables | NoLookup:
    return empty_tables(target.route, target.config.vocab_size) if with_lookup else NoLookup()


def empty_tables(route: Route, vocab_size: int) -> LookupTables:
    tables = LookupTables.empty(vocab_size)
    kernels = route.lookup_kernels()
    if kernels is None:
        return tables
    from jaxinfer.spec.lookup_kernels import KernelLookupTables  # Mosaic is slow to import

    return KernelLookupTables(tables.singles, tables.pairs, kernels)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LookupDrafter(Drafter):
    """A drafter that needs no model: it copies from the context, and uses what the target predicted before."""

    name: str = field(default="lookup", metadata={"static": True})  # see `Drafter`

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.name,)

    def new_shared(self, target: Model) -> LookupTables | NoLookup:
        return new_tables(target, with_lookup=True)

    def propose(self, state: DraftState, sequences: Sequences, budget: Budget) -> tuple[Proposal, DraftState]:
        nodes = state.shared.new_tree(sequences, budget, max_nodes=budget.nodes).nodes
        return Proposal(nodes.tokens, nodes.parents, nodes.chances), state

    def observe(self, state: DraftState, sequences: Sequences, tree: Tree, verdict: Verdict) -> DraftState:
        return state._replace(shared=state.shared.learn(sequences, tree, verdict))
