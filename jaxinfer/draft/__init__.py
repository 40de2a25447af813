"""Drafters: pytrees that meet `jaxinfer.decode.loop.Drafter`."""

from jaxinfer.decode.loop import Drafter
from jaxinfer.draft.lookup import Lookup
from jaxinfer.draft.none import NoDrafter
from jaxinfer.errors import ModelError
from jaxinfer.models.decoder import Model


def resolve_drafter(name: str) -> str:
    """The drafter that `name` stands for."""
    if name not in ("auto", "lookup", "none"):
        raise ModelError(f"unknown drafter {name!r}; choose auto, lookup or none")
    return "lookup" if name == "auto" else name


def make_drafter(name: str, model: Model) -> Drafter:
    return Lookup.empty(model) if resolve_drafter(name) == "lookup" else NoDrafter()
