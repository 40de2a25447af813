"""Finds a draft model for a target, and loads it."""

import re
from dataclasses import dataclass
from os import PathLike

from jaxinfer.backends.route import Route
from jaxinfer.errors import ModelError
from jaxinfer.hub import GgufSource, Source, open_source
from jaxinfer.loading.checkpoint_info import CheckpointInfo
from jaxinfer.loading.model import read_model, start_kernel_checks
from jaxinfer.loading.provenance import original_name
from jaxinfer.loading.speculator import SpeculatorSource
from jaxinfer.models.model import Model
from jaxinfer.models.weights import count_weights
from jaxinfer.progress import Progress
from jaxinfer.sharding import Placement
from jaxinfer.spec.cross_tokenizer import CrossTokenizerDrafter
from jaxinfer.spec.draft_model import ModelDrafter
from jaxinfer.spec.vocabulary import VocabularyMap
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

GENERAL_DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for a target with no sibling
FEWEST_WEIGHTS_FOR_GENERAL_MODEL = 810_000_000  # six times the general draft model's weights


def outweighs_general_model(target: Model) -> bool:
    """Whether the target has enough active weights per token for `GENERAL_DRAFT_MODEL` to be worth fetching."""
    share = target.bytes_read(1) / (target.dense_bytes + target.expert_bytes)
    return share * count_weights(target.config) >= FEWEST_WEIGHTS_FOR_GENERAL_MODEL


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
    """The files of a draft model."""

    source: Source
    tokenizer: Tokenizer
    target_tokenizer: Tokenizer

    @classmethod
    def open(cls, source: Source, target: Source, target_tokenizer: Tokenizer) -> "DraftSource":
        tokenizer = find_tokenizer(source)
        if tokenizer is None:
            raise ModelError(f"{source.name} has no tokenizer to compare with that of {target.name}; copy it there")
        return cls(source, tokenizer, target_tokenizer)

    def start_kernel_checks(self, quant: str | None, route: Route) -> None:
        info = CheckpointInfo.read(self.source)
        if info.stated_dtype:  # otherwise only the weight files could tell the dtype
            kind = None if info.storage.format else info.choose_format(quant)
            start_kernel_checks(info, kind, info.choose_dtype(None), None, route, Placement.on(None))

    def read(
        self, quant: str | None, target: Model, max_batch: int, route_name: str, progress: Progress | None
    ) -> ModelDrafter | CrossTokenizerDrafter:
        """Loads the draft model as a drafter. `quant` is ignored if the model is stored quantized."""
        info = CheckpointInfo.read(self.source)
        model = read_model(
            info, self.tokenizer, None if info.storage.format else quant, None, None, route_name, progress
        )
        if not first_difference(self.tokenizer, self.target_tokenizer):
            return ModelDrafter(model)
        sizes = target.config.vocab_size, model.config.vocab_size
        vocabulary = VocabularyMap.between(self.target_tokenizer, self.tokenizer, *sizes)
        return CrossTokenizerDrafter(model, vocabulary=vocabulary, slots=max_batch)


def open_draft(name: str | PathLike[str], target: Source, tokenizer: Tokenizer) -> DraftSource | SpeculatorSource:
    source = open_source(name)
    return SpeculatorSource.find(source, target) or DraftSource.open(source, target, tokenizer)


def first_difference(first: Tokenizer, other: Tokenizer) -> str | None:
    """Describes the first token id at which two vocabularies differ, or returns None if they match.

    Added tokens do not count: releases of one family rename their reserved tokens.
    """
    ours = first.pieces()
    theirs = other.pieces()
    for token in sorted(ours.keys() | theirs.keys()):
        pair = ours.get(token, ""), theirs.get(token, "")
        if pair[0] != pair[1] and None not in pair:
            return f"id {token} is " + " and ".join(repr(piece) if piece else "absent" for piece in pair)
    return None
