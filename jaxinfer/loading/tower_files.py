"""Finds a vision tower's tensors, which are read only when a picture comes or when the model is saved."""

import functools
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxinfer.errors import ModelError
from jaxinfer.hub import CopiedSource, GgufSource, Source
from jaxinfer.loading.safetensors import OpenFile, StoredTensor, list_tensors, read_header

TOWER_FILE = "tower.safetensors"  # in a checkpoint from `quantize`
# For each model_type that reads pictures, the module that holds its language model.
LANGUAGE_MODULES = {
    "idefics3": "model.text_model",
    **dict.fromkeys(["gemma3", "gemma4", "qwen3_vl", "qwen3_5", "qwen3_5_moe"], "model.language_model"),
}

_SAMPLED_VALUES = 64

TOWER_TENSOR = re.compile(
    r"(model\.)?(vision_model|connector|vision_tower|multi_modal_projector|embed_vision|visual)\..*"
)


@dataclass(frozen=True)
class TowerFiles:
    """The tensors of a vision tower, under transformers' names and as transformers stores them."""

    tensors: Mapping[str, StoredTensor]
    crc32: int | None = None  # of the tensors in the order of their names, if a checkpoint gives it

    def sample(self) -> list[tuple[str, bytes]]:
        """The start of each tensor, which tells two towers apart without reading either whole."""
        return [(name, self.tensors[name].first_values(_SAMPLED_VALUES).tobytes()) for name in sorted(self.tensors)]

    def arrays(self) -> Iterator[tuple[str, np.ndarray]]:
        """Reads the tensors in the order of their names. Raises after the last if they fail their checksum."""
        crc32 = 0
        for name in sorted(self.tensors):
            array = self.tensors[name].read()
            crc32 = zlib.crc32(array.reshape(-1).view(np.uint8).data, crc32)
            yield name, array
        if self.crc32 not in (None, crc32):
            raise ModelError(f"{TOWER_FILE} fails its checksum; copy the checkpoint again, or make it anew")


def read_preprocessor(source: Source) -> dict[str, Any]:
    """The settings for preprocessing pictures. They are empty if the source has none."""
    processor = source.read_json("processor_config.json", optional=True)
    return processor.get("image_processor") or source.read_json("preprocessor_config.json", optional=True)


def reads_pictures(source: Source) -> bool:
    """Judges by the small files alone."""
    if isinstance(source, GgufSource):
        return False
    return source.read_json("config.json").get("model_type") in LANGUAGE_MODULES and bool(read_preprocessor(source))


def find_tower(source: Source, checksums: Mapping[str, int] | None) -> TowerFiles | None:
    """Returns None for a model that reads no pictures here. `checksums` are those of a checkpoint's manifest."""
    if isinstance(source, CopiedSource):
        return source.tower
    if not reads_pictures(source):
        return None
    crc32 = None
    if checksums is not None:
        crc32 = checksums.get(TOWER_FILE)
        stored = {} if crc32 is None else read_header(source.path(TOWER_FILE))
    else:
        stored = {name: tensor for name, tensor in list_tensors(source).items() if TOWER_TENSOR.fullmatch(name)}
    open_once: Any = functools.cache(OpenFile)
    tensors = {name: tensor._replace(file=open_once(tensor.file)) for name, tensor in stored.items()}
    return TowerFiles(tensors, crc32) if tensors else None
