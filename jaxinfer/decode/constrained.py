"""A decoding step in two halves, for a batch with a grammar. Between them, the host fits the tree to the grammar.

Tokens that a grammar forces are certain, so the drafter is shown them as if they had been generated, and its tree grows
from the last of them. Any drafter works that way, and none needs to know of grammars.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.decode.budget import Costs
from jaxinfer.decode.drafter import Drafter, DraftState
from jaxinfer.decode.loop import (
    Draft,
    LoopState,
    budget_for,
    catches_up_between_steps,
    caught_up,
    draft_tree,
    verify_and_commit,
)
from jaxinfer.decode.sequences import Sequences
from jaxinfer.decode.verify import Verdict
from jaxinfer.models.model import Model


class Forced(NamedTuple):
    """The tokens that each row's grammar forces next."""

    tokens: Array  # [batch, nodes]
    counts: Array
    next_masks: Array  # uint32 [batch, words]: the tokens that may follow them
    wants_guesses: Array  # bool [batch]: False if there is no room in the tree, or nothing left to guess

    def appended_to(self, sequences: Sequences) -> Sequences:
        rows = jnp.arange(len(self.counts))[:, None]
        offsets = jnp.arange(self.tokens.shape[1])
        places = jnp.where(
            offsets < self.counts[:, None], sequences.lengths[:, None] + offsets, sequences.tokens.shape[1]
        )
        tokens = sequences.tokens.at[rows, places].set(self.tokens, mode="drop")
        return sequences._replace(tokens=tokens, lengths=sequences.lengths + self.counts, next_masks=self.next_masks)


class Proposed(NamedTuple):
    """The first half's result."""

    draft: Draft  # its root is the last forced token
    trust: Array
    step: Any  # `DraftState.step`
    lags: Array  # `Proposal.lags`


class FittedTree(NamedTuple):
    """The host's tree, which has only nodes that the grammar allows. Arrays are [batch, nodes] unless marked."""

    draft: Draft
    path_chances: Array
    masks: Array  # uint32 [batch, nodes, words]: the tokens that may follow each node
    places: Array  # [batch, proposed nodes]: where each of the drafter's nodes is in this tree, or -1


def propose(
    model: Model, drafter: Drafter, state: LoopState, costs: Costs, forced: Forced
) -> tuple[LoopState, Proposed]:
    budget = budget_for(model, costs, state)
    budget = budget.after(forced.counts.min(where=state.sequences.running, initial=len(costs.verify)))
    budget = budget._replace(trust=budget.trust * forced.wants_guesses)
    sequences = forced.appended_to(state.sequences)
    draft, drafted, lags = draft_tree(model, drafter.borrowing(model), budget, sequences, state)
    return state._replace(draft=drafted._replace(step=None)), Proposed(draft, budget.trust, drafted.step, lags)


def verify(
    model: Model,
    drafter: Drafter,
    state: LoopState,
    costs: Costs,
    forced: Forced,
    proposed: Proposed,
    fitted: FittedTree,
) -> tuple[LoopState, None]:
    drafter = drafter.borrowing(model)
    tree = fitted.draft.tree
    # The forced tokens come first. They are verified at any cost, as a draft model has cached them already.
    is_forced = jnp.arange(tree.live.shape[1]) <= forced.counts[:, None]
    tree = tree._replace(live=tree.live & (is_forced | budget_for(model, costs, state).select(fitted.path_chances)))

    def of_proposed(by_node: Array) -> Array:
        taken = by_node[jnp.arange(len(by_node))[:, None], fitted.places]
        is_kept = (fitted.places >= 0).reshape(*fitted.places.shape, *[1] * (by_node.ndim - 2))
        return jnp.where(is_kept, taken, jnp.zeros_like(taken))

    def observe(verdict: Verdict) -> DraftState:
        own_tree = proposed.draft.tree._replace(live=of_proposed(tree.live))
        own_verdict = jax.tree.map(of_proposed, verdict)
        drafted = state.draft._replace(step=proposed.step)
        return drafter.observe(drafted, forced.appended_to(state.sequences), own_tree, own_verdict)

    verified = verify_and_commit(model, drafter, costs, state, fitted.draft._replace(tree=tree), observe, fitted.masks)
    if catches_up_between_steps(model, drafter):
        verified = verified._replace(draft=caught_up(drafter, verified, proposed.lags))
    return verified, None
