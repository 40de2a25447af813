"""Finds a draft model, and checks that its tokenizer is the target's."""

import re
from dataclasses import dataclass
from os import PathLike

from jaxinfer.errors import ModelError
from jaxinfer.hub import GgufSource, Source, open_source
from jaxinfer.loading.checkpoint_info import CheckpointInfo
from jaxinfer.loading.model import read_model
from jaxinfer.loading.provenance import original_name
from jaxinfer.loading.speculator import SpeculatorSource
from jaxinfer.models.model import Model
from jaxinfer.progress import Progress
from jaxinfer.text.tokenizer import Tokenizer, find_tokenizer

# A pattern for the target's name, and its sibling's. Each target is at least six times its sibling's size.
_SIBLINGS = {
    r"SmolLM2-1\.7B-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    r"SmolLM2-1\.7B": "HuggingFaceTB/SmolLM2-135M",
    r"Llama-3(\.[13])?-(8|70|405)B-Instruct": "meta-llama/Llama-3.2-1B-Instruct",
    r"Llama-3(\.1)?-(8|70|405)B": "meta-llama/Llama-3.2-1B",
    r"Qwen2\.5-Coder-(3|7|14|32)B-Instruct": "Qwen/Qwen2.5-Coder-0.5B-Instruct",
    r"Qwen2\.5-(3|7|14|32|72)B-Instruct": "Qwen/Qwen2.5-0.5B-Instruct",
    r"Qwen2\.5-(3|7|14|32|72)B": "Qwen/Qwen2.5-0.5B",
    r"Qwen3-(4|8|14|32)B": "Qwen/Qwen3-0.6B",
    r"Qwen3\.5-(9|27)B(?!-Base)": "Qwen/Qwen3.5-0.8B",
    r"gemma-3-(12|27)b-it": "google/gemma-3-1b-it",
}


def find_sibling(target: Source) -> str | None:
    """A small model of the same family, going by the target's name, or by what a GGUF file says of itself."""
    names = [original_name(target)]
    if isinstance(target, GgufSource):
        from jaxinfer.gguf_files.companions import likely_names

        names = [target.location.name, *likely_names(target.header)]
    # The table's order decides, as only some of the names may say that the model was tuned to chat.
    return known_sibling("\n".join(names))


def known_sibling(name: str) -> str | None:
    return next((sibling for pattern, sibling in _SIBLINGS.items() if re.search(pattern, name, re.IGNORECASE)), None)


@dataclass(frozen=True)
class DraftSource:
    """The files of a draft model whose tokenizer matches the target's."""

    source: Source
    tokenizer: Tokenizer

    @classmethod
    def open(cls, source: Source, target: Source, target_tokenizer: Tokenizer) -> "DraftSource":
        tokenizer = find_tokenizer(source)
        if tokenizer is None:
            raise ModelError(f"{source.name} has no tokenizer to compare with that of {target.name}; copy it there")
        if difference := first_difference(tokenizer, target_tokenizer):
            raise ModelError(
                f"{source.name} cannot draft for {target.name}, as their tokenizers differ ({difference}); "
                "choose a model of the same family, or --draft lookup"
            )
        return cls(source, tokenizer)

    def read(self, quant: str | None, route_name: str, progress: Progress | None) -> Model:
        """A model that is stored quantized stays as it is."""
        info = CheckpointInfo.read(self.source)
        quant = None if info.stored_format else quant
        return read_model(info, self.tokenizer, quant, None, None, route_name, progress)


def open_draft(name: str | PathLike[str], target: Source, tokenizer: Tokenizer) -> DraftSource | SpeculatorSource:
    source = open_source(name)
    return SpeculatorSource.find(source, target) or DraftSource.open(source, target, tokenizer)


def first_difference(one: Tokenizer, other: Tokenizer) -> str | None:
    """Added tokens do not count: releases of one family rename their reserved ones."""
    ours, theirs = one.pieces(), other.pieces()
    for token in sorted(ours.keys() | theirs.keys()):
        pair = ours.get(token, ""), theirs.get(token, "")
        if pair[0] != pair[1] and None not in pair:
            return f"id {token} is " + " and ".join(repr(piece) if piece else "absent" for piece in pair)
    return None
