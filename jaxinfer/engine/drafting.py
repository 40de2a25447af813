"""From the `draft` argument of `LLM` to a drafter and its name."""

import logging
from os import PathLike

from jaxinfer.decode.drafter import Drafter
from jaxinfer.draft import WITHOUT_A_MODEL, as_drafter
from jaxinfer.errors import ModelError
from jaxinfer.loading.draft import DraftSource, known_sibling
from jaxinfer.loading.model import Progress, check_quant
from jaxinfer.loading.source import Source
from jaxinfer.loading.tokenizer import Tokenizer
from jaxinfer.models.decoder import Model

logger = logging.getLogger(__name__)

Draft = str | PathLike[str] | Model | Drafter


class DraftChoice:
    """Checked before the target loads, and loaded after it: mistakes show at once, and the target has memory first."""

    def __init__(self, draft: Draft, quant: str | None, target: Source, tokenizer: Tokenizer) -> None:
        check_quant(quant, "draft_quant")
        self._draft, self._quant, self._target, self._tokenizer = draft, quant, target, tokenizer
        self._chosen: DraftSource | Drafter
        if isinstance(draft, str | PathLike) and draft not in WITHOUT_A_MODEL:
            self._chosen = DraftSource.open(draft, target, tokenizer)
        else:
            self._chosen = as_drafter(draft)

    def load(self, route_name: str, progress: Progress | None) -> tuple[str, Drafter]:
        def read(source: DraftSource) -> tuple[str, Drafter]:
            model = source.read(self._quant, route_name, progress)
            return f"lookup + {source.source.name} ({model.quant or model.dtype})", as_drafter(model)

        if isinstance(self._chosen, DraftSource):
            return read(self._chosen)
        if not isinstance(self._draft, str):
            return " + ".join(self._chosen.sources), self._chosen
        if self._draft == "auto" and (sibling := known_sibling(self._target.name)):
            try:
                return read(DraftSource.open(sibling, self._target, self._tokenizer))
            except ModelError as error:
                logger.warning("Drafting with lookup alone, without %s: %s", sibling, error.__cause__ or error)
        return "none" if self._draft == "none" else "lookup", self._chosen
