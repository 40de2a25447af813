"""The built-in drafters. Each follows `jaxinfer.decode.drafter.Drafter`."""

import jax
import numpy as np

from jaxinfer.decode.drafter import Drafter
from jaxinfer.draft.lookup import Lookup
from jaxinfer.draft.model import ModelDrafter
from jaxinfer.draft.none import NoDrafter
from jaxinfer.errors import ModelError
from jaxinfer.models.model import Model

WITHOUT_A_MODEL: dict[str, Drafter] = {"auto": Lookup(), "lookup": Lookup(), "none": NoDrafter()}


def as_drafter(draft: object) -> Drafter:
    """From a drafter, a loaded model, or a name that needs nothing loaded."""
    if isinstance(draft, str) and draft in WITHOUT_A_MODEL:
        return WITHOUT_A_MODEL[draft]
    if isinstance(draft, Model):
        draft = ModelDrafter(draft)
    if not isinstance(draft, Drafter):
        raise ModelError(
            f"unknown drafter {draft!r:.80}; give auto, lookup, none, a Drafter, or a model from jaxinfer.load"
        )
    if (small := draft.small_model()) and small.placement.axis:
        raise ModelError("a draft model runs whole on each device; load it without a mesh")
    for leaf in jax.tree.leaves(draft):
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | float):
            raise ModelError(
                f"{type(draft).__name__} must be a pytree of arrays, and has a leaf of type {type(leaf).__name__}; "
                "use jax.tree_util.register_dataclass, and mark other fields as static"
            )
    return draft
