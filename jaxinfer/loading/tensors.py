"""Reads safetensors files in slices, so that loading needs little memory beyond its result."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import jax.numpy  # noqa: F401  It teaches NumPy the name "bfloat16".
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxinfer.errors import ModelError
from jaxinfer.loading.source import Source

FLOAT_TYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_INDEX = "model.safetensors.index.json"
_SLICE_ELEMENTS = 1 << 22


class Tensor(NamedTuple):
    name: str
    file: Path
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it

    def slices(self) -> Iterator[np.ndarray]:
        """Runs of whole rows, in order."""
        rows = self.shape[0]
        step = max(1, _SLICE_ELEMENTS // self.shape[-1])
        for start in range(0, rows, step):
            # Opened anew each time: the pages of a mapped file count as the process's until it is closed.
            with safe_open(self.file, "numpy") as file:
                part = file.get_slice(self.name)[start : min(start + step, rows)]
            yield part


def list_tensors(source: Source) -> dict[str, Tensor]:
    """Fetches the weight files if need be, and reads their headers."""
    tensors = {}
    for path in map(source.path, _weight_files(source)):
        try:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118  It is no dict.
                    header = file.get_slice(name)
                    tensors[name] = Tensor(name, path, tuple(header.get_shape()), header.get_dtype())
        except SafetensorError as error:
            raise ModelError(f"{path} is cut off or damaged ({error}); delete it and download it again") from error
    return tensors


def _weight_files(source: Source) -> list[str]:
    if source.has("model.safetensors"):
        return ["model.safetensors"]
    if source.has(_INDEX):
        homes = source.read_json(_INDEX).get("weight_map")
        if not isinstance(homes, dict) or not all(_is_inside(file) for file in homes.values()):
            raise ModelError(f"{source.folder / _INDEX} needs a weight_map from tensor names to files in its folder")
        return sorted(set(homes.values()))
    if any(name.endswith((".bin", ".pt", ".pth", ".ckpt")) for name in source.file_names()):
        raise ModelError(
            f"{source.name} has only pickle weights, which can run code when read; "
            "save it as safetensors with transformers' save_pretrained"
        )
    raise ModelError(f"{source.name} has neither model.safetensors nor {_INDEX}; download or copy the whole model")


def _is_inside(file: object) -> bool:
    return isinstance(file, str) and not file.startswith("/") and ".." not in PurePosixPath(file).parts
