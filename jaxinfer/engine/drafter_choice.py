"""From the `draft` argument of `LLM` to a drafter and its name."""

import logging
from dataclasses import replace
from os import PathLike
from typing import Any

import jax

from jaxinfer.decode.drafter import Drafter, models_of
from jaxinfer.errors import ModelError
from jaxinfer.host import format_bytes
from jaxinfer.hub import Source
from jaxinfer.loading.checkpoint_info import check_quant
from jaxinfer.loading.draft import DraftSource, find_sibling, open_draft
from jaxinfer.loading.speculator import SpeculatorSource
from jaxinfer.memory import free_memory
from jaxinfer.models.model import Model, cache_bytes_of
from jaxinfer.progress import Progress
from jaxinfer.sharding import Placement
from jaxinfer.spec import WITHOUT_A_MODEL, as_drafter
from jaxinfer.spec.draft_model import ModelDrafter
from jaxinfer.spec.hidden_state import HiddenStateDrafter
from jaxinfer.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


Draft = str | PathLike[str] | Model | Drafter


class DrafterChoice:
    """Resolves `LLM`'s `draft` argument. It is checked before the target loads, and loaded after it."""

    def __init__(
        self, draft: Draft, quant: str | None, with_lookup: bool, target: Source, tokenizer: Tokenizer
    ) -> None:
        check_quant(quant, "draft_quant")
        self._draft, self._quant, self._target, self._tokenizer = draft, quant, target, tokenizer
        self._with_lookup = with_lookup
        self._chosen: DraftSource | SpeculatorSource | Drafter
        if isinstance(draft, str | PathLike) and draft not in WITHOUT_A_MODEL:
            try:
                self._chosen = open_draft(draft, target, tokenizer)
            except ModelError as error:
                bare_word = isinstance(draft, str) and draft.isalnum()
                raise ModelError(f"{error} (or did you mean auto, lookup or none?)" if bare_word else error) from error
        elif with_lookup:
            self._chosen = as_drafter(draft)
        else:
            raise ModelError("to draft without lookup, give --draft the name or the folder of a model or a drafter")

    def load(self, target: Model, route_name: str, cache_tokens: int, progress: Progress | None) -> tuple[str, Drafter]:
        """The cache's size is settled without the drafter, which must not move the limit on a request's length."""

        def fitting(name: str, drafter: Drafter) -> tuple[str, Drafter]:
            needed = cache_bytes_of(models_of(target, drafter), cache_tokens)
            free = free_memory(target.placement.local_devices)
            if drafter.small_model() and needed > free:
                raise ModelError(
                    f"with the draft model, a cache of {cache_tokens} tokens needs {format_bytes(needed)}, "
                    f"and {format_bytes(free)} are free; lower --cache-tokens"
                )
            return name, _on_each_device(drafter, target.placement.replicated)

        def read(source: DraftSource | SpeculatorSource) -> tuple[str, Drafter]:
            drafter: ModelDrafter | HiddenStateDrafter
            if isinstance(source, DraftSource):
                drafter = ModelDrafter(source.read(self._quant, route_name, progress))
            else:
                drafter = source.read(self._quant, target)
            name = "lookup + " * self._with_lookup + f"{source.source.name} ({drafter.small_model().precision})"
            return fitting(name, replace(drafter, with_lookup=self._with_lookup))

        if not isinstance(self._chosen, Drafter):
            return read(self._chosen)
        if not isinstance(self._draft, str):
            return fitting(" + ".join(self._chosen.sources), self._chosen)
        if self._draft == "auto" and (sibling := find_sibling(self._target)):
            try:
                return read(open_draft(sibling, self._target, self._tokenizer))
            except ModelError as error:
                logger.warning("Drafting with lookup alone, without %s: %s", sibling, error)
        return "lookup" if self._draft == "auto" else self._draft, self._chosen


def _on_each_device(drafter: Drafter, placement: Placement) -> Drafter:
    if placement.mesh is None:
        return drafter

    def moved(node: Any) -> Any:
        copies = placement.assemble(jax.device_put(node, device) for device in placement.local_devices)
        return replace(copies, placement=placement) if isinstance(node, Model) else copies

    return jax.tree.map(moved, drafter, is_leaf=lambda node: isinstance(node, Model))
