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
    catch_up_draft_model,
    catches_up_between_steps,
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
    next_masks: Array  # uint32 [batch, words]: the tokens that may follow the forced tokens
    wants_guesses: Array  # bool [batch]: False if there is no room in the tree, or nothing left to guess

    def appended_to(self, sequences: Sequences) -> Sequences:
        rows = jnp.arange(len(self.counts))[:, None]
        offsets = jnp.arange(self.tokens.shape[1])
        positions = jnp.where(
            offsets < self.counts[:, None], sequences.lengths[:, None] + offsets, sequences.tokens.shape[1]
        )
        tokens = sequences.tokens.at[rows, positions].set(self.tokens, mode="drop")
        return sequences._replace(tokens=tokens, lengths=sequences.lengths + self.counts, next_masks=self.next_masks)


class Proposed(NamedTuple):
    """The result of `propose`, the step's first half."""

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
    """The step's first half: drafts a tree below each row's forced tokens."""
    budget = budget_for(model, costs, state)
    budget = budget.after(forced.counts.min(where=state.sequences.running, initial=len(costs.verify)))
    budget = budget._replace(trust=budget.trust * forced.wants_guesses)
    sequences = forced.appended_to(state.sequences)
    draft, draft_state, lags = draft_tree(model, drafter.borrowing(model), budget, sequences, state)
    return state._replace(draft=draft_state._replace(step=None)), Proposed(draft, budget.trust, draft_state.step, lags)


def verify(
    model: Model,
    drafter: Drafter,
    state: LoopState,
    costs: Costs,
    forced: Forced,
    proposed: Proposed,
    fitted_tree: FittedTree,
) -> tuple[LoopState, None]:
    """The step's second half: verifies the host's tree, and shows the drafter the verdict on its own tree."""
    drafter = drafter.borrowing(model)
    tree = fitted_tree.draft.tree
    # The forced tokens come first. They are verified at any cost, as a draft model has cached them already.
    is_forced = jnp.arange(tree.live.shape[1]) <= forced.counts[:, None]
    tree = tree._replace(
        live=tree.live & (is_forced | budget_for(model, costs, state).select(fitted_tree.path_chances))
    )

    def to_drafter_order(by_node: Array) -> Array:
        """Reindexes an array from the fitted tree's nodes to the drafter's nodes. A dropped node gets zeros."""
        taken = by_node[jnp.arange(len(by_node))[:, None], fitted_tree.places]
        is_kept = (fitted_tree.places >= 0).reshape(*fitted_tree.places.shape, *[1] * (by_node.ndim - 2))
        return jnp.where(is_kept, taken, jnp.zeros_like(taken))

    def observe(verdict: Verdict) -> DraftState:
        drafter_tree = proposed.draft.tree._replace(live=to_drafter_order(tree.live))
        drafter_verdict = jax.tree.map(to_drafter_order, verdict)
        draft_state = state.draft._replace(step=proposed.step)
        return drafter.observe(draft_state, forced.appended_to(state.sequences), drafter_tree, drafter_verdict)

    new_state = verify_and_commit(
        model, drafter, costs, state, fitted_tree.draft._replace(tree=tree), observe, fitted_tree.masks
    )
    if catches_up_between_steps(model, drafter):
        new_state = new_state._replace(draft=catch_up_draft_model(drafter, new_state, proposed.lags))
    return new_state, None
