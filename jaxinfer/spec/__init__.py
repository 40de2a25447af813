"""The built-in drafters for speculative decoding. Each implements `jaxinfer.Drafter`."""

from dataclasses import dataclass, field

import jax
import numpy as np

from jaxinfer.decode.budget import Budget
from jaxinfer.decode.drafter import Drafter, DraftState, Proposal
from jaxinfer.decode.sequences import Sequences
from jaxinfer.errors import ModelError
from jaxinfer.models.model import Model
from jaxinfer.spec.draft_model import ModelDrafter
from jaxinfer.spec.lookup import LookupDrafter


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NoDrafter(Drafter):
    """A drafter that proposes nothing, for plain decoding."""

    name: str = field(default="none", metadata={"static": True})  # see `Drafter`

    def propose(self, state: DraftState, sequences: Sequences, budget: Budget) -> tuple[Proposal, DraftState]:
        return Proposal.chain(sequences.tokens[:, :0], 0.0), state


WITHOUT_A_MODEL: dict[str, Drafter] = {"auto": LookupDrafter(), "lookup": LookupDrafter(), "none": NoDrafter()}


def as_drafter(draft: object) -> Drafter:
    """Makes a `Drafter` of a drafter, a loaded model, or a name that needs nothing loaded."""
    if isinstance(draft, str) and draft in WITHOUT_A_MODEL:
        return WITHOUT_A_MODEL[draft]
    if isinstance(draft, Model):
        draft = ModelDrafter(draft)
    if not isinstance(draft, Drafter):
        raise ModelError(f"unknown drafter {draft!r:.80}; give auto, lookup, none, a Drafter, or a loaded Model")
    if (small := draft.small_model()) and small.placement.axis:
        raise ModelError("a draft model runs whole on each device; load it without a mesh")
    for leaf in jax.tree.leaves(draft):
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | float):
            raise ModelError(
                f"{type(draft).__name__} must be a pytree of arrays, and has a leaf of type {type(leaf).__name__}; "
                "use jax.tree_util.register_dataclass, and mark other fields as static"
            )
    return draft
