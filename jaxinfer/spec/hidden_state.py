"""What the trained drafters have in common."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxinfer.decode.budget import Budget, Costs
from jaxinfer.decode.drafter import Drafter, DraftState
from jaxinfer.decode.sequences import Sequences
from jaxinfer.decode.verify import Tree, Verdict
from jaxinfer.models.model import Model, bytes_of
from jaxinfer.models.speculator import Speculator
from jaxinfer.spec.candidates import Candidates, head_candidates
from jaxinfer.spec.lookup import new_tables
from jaxinfer.spec.lookup_tables import LookupTables, NoLookup
from jaxinfer.spec.passes import HitCounts


class HiddenStateRow(NamedTuple):
    """A `HiddenStateDrafter`'s state for each request."""

    latest: Array  # [hidden]: the network's output at the last cached token
    hit_counts: HitCounts


@dataclass(frozen=True)
class HiddenStateDrafter(Drafter):
    """The base class of drafters that read the target's hidden states: `BlockDrafter` and `EagleDrafter`."""

    net: Speculator
    with_lookup: bool = field(default=True, metadata={"static": True})
    bound_target: Model | None = None  # the target, inside a program

    @property
    def sources(self) -> tuple[str, ...]:
        return ("lookup", "model")

    @property
    def taps(self) -> tuple[int, ...]:
        return self.net.taps

    @property
    def target(self) -> Model:
        assert self.bound_target is not None
        return self.bound_target

    def small_model(self) -> Model:
        return self.net.body

    def borrowing(self, target: Model) -> Self:
        return replace(self, bound_target=target)

    def new_shared(self, target: Model) -> LookupTables | NoLookup:
        return new_tables(target, self.with_lookup)

    def new_row(self) -> HiddenStateRow:
        return HiddenStateRow(jnp.zeros(self.net.body.config.state_size, jnp.float32), HitCounts.blank())

    def with_own_costs(self, budget: Budget) -> Budget:
        """Returns the budget with draft costs estimated for this network.

        The estimate is the target's costs, scaled by the ratio of the weight bytes that the two models read.
        """
        body = self.net.body
        body = replace(
            body, params=replace(body.params, head=self.target.head if body.params.head is None else body.head)
        )
        share = (body.bytes_read(1) + bytes_of(self.net.lead)) / self.target.bytes_read(1)
        return budget._replace(costs=Costs(budget.costs.verify, budget.costs.verify * share))

    def draft_candidates(self, hidden: Array, live: Array, sequences: Sequences, positions: Array) -> Candidates:
        """Turns the network's outputs, [batch, nodes, hidden], into candidates for the tokens at `positions`."""
        logits = self.net.logits(self.target, hidden, live)
        return head_candidates(self.net.body.route, logits, live, self.net.vocabulary, sequences.rule, positions)

    def learn(
        self, state: DraftState, sequences: Sequences, tree: Tree, verdict: Verdict, hit_counts: HitCounts
    ) -> DraftState:
        tables = state.shared.learn(sequences, tree, verdict)
        return state._replace(shared=tables, rows=state.rows._replace(hit_counts=hit_counts))


def with_latest(state: DraftState, outputs: Array, kept: Array) -> DraftState:
    """Returns the state with `rows.latest` set to each row's output at its last kept node, if it kept any node."""
    last = jnp.where(kept, jnp.arange(kept.shape[1]), 0).max(axis=1)
    latest = jnp.where(kept.any(axis=1, keepdims=True), outputs[jnp.arange(len(kept)), last], state.rows.latest)
    return state._replace(rows=state.rows._replace(latest=latest))
