"""jaxinfer's own checkpoints: Orbax weights and a manifest, beside the model's config and tokenizer.

checkpoints/README.md defines the format. Whatever an earlier version wrote must keep loading.
"""

import contextlib
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxinfer.atomic import replacing_folder
from jaxinfer.errors import ModelError, first_line
from jaxinfer.formats import LAYOUTS, Format
from jaxinfer.loading.array_store import ArrayReader, save_arrays
from jaxinfer.loading.source import Source, is_inside
from jaxinfer.models.config import Config
from jaxinfer.models.weights import Spec, specs
from jaxinfer.ops.quantized import Quantized

VERSION = 1
_MANIFEST, _WEIGHTS, _PLAIN = "jaxinfer.json", "weights", "plain"
_COMPANIONS = (
    *("config.json", "generation_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
)
MODEL_FILES = (_MANIFEST, _WEIGHTS, *_COMPANIONS)
DRAFTER_FILES = ("jaxinfer-drafter.json", "config.json", "model.safetensors")

HostWeight = np.ndarray | Quantized


def weight_name(spec: Spec) -> str:
    return spec.field if spec.layer is None else f"layer_{spec.layer}_{spec.field}"


@dataclass(frozen=True)
class Manifest:
    made: Mapping[str, Any]  # how, and from what
    layouts: Mapping[str, str]  # by weight
    checksums: Mapping[str, int]
    file_sizes: Mapping[str, int]

    @classmethod
    def find(cls, source: Source) -> "Manifest | None":
        if not source.has(_MANIFEST):
            return None
        stated, path = source.read_json(_MANIFEST), source.folder / _MANIFEST
        if type(version := stated.get("version")) is int and version > VERSION:
            raise ModelError(
                f"{path} has format version {version}, and this jaxinfer reads up to {VERSION}; upgrade it"
            )
        match stated:
            case {
                "version": 1,
                "made": dict(made),
                "layouts": dict(layouts),
                "crc32": dict(sums),
                "files": dict(sizes),
            }:
                if all(layout in (_PLAIN, *LAYOUTS) for layout in layouts.values()) and all(map(is_inside, sizes)):
                    return cls(made, layouts, sums, sizes)
        raise ModelError(f"{path} is damaged; copy the checkpoint again, or make it anew")

    @property
    def format(self) -> Format | None:
        """That of most matrices."""
        layouts = [layout for layout in self.layouts.values() if layout != _PLAIN]
        return LAYOUTS[max(layouts, key=layouts.count)] if layouts else None


def original_name(source: Source) -> str:
    """The model that a checkpoint was made from, or else the source's own name."""
    manifest = Manifest.find(source)
    return str(manifest.made.get("source", source.name)) if manifest else source.name


class CheckpointWeights:
    def __init__(self, source: Source, manifest: Manifest, config: Config) -> None:
        self._name, self._manifest = source.name, manifest
        self.config = replace(config, tied_head=config.tied_head and "head" not in manifest.layouts)
        if strays := set(map(weight_name, specs(self.config))) ^ manifest.layouts.keys():
            raise ModelError(f"config.json and {_MANIFEST} of {source.name} disagree on whether it has {min(strays)}")
        for file, size in manifest.file_sizes.items():
            if (actual := source.path(file).stat().st_size) != size:
                raise self._damaged(f"{file} has {actual} of {size} bytes")
        with self._reading():
            self._stored = ArrayReader(source.folder / _WEIGHTS)

    def pieces(self, spec: Spec) -> Iterator[HostWeight]:
        name, shape = weight_name(spec), spec.shape
        with self._reading():
            arrays, kind = self._stored.read(name), LAYOUTS.get(self._manifest.layouts[name])
        if not arrays or _checksum(arrays) != self._manifest.checksums.get(name):
            raise self._damaged(f"{name} fails its checksum")
        found = {key: (array.shape, array.dtype.name) for key, array in arrays.items()}
        if found != kind.arrays(*shape) if kind else arrays["values"].shape != shape:
            raise ModelError(
                f"{name} is not {list(shape)}, as config.json implies; check that it belongs to {self._name}"
            )
        yield Quantized(**arrays, shape=(shape[0], shape[1]), format=kind) if kind else arrays["values"]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise self._damaged(f"{_WEIGHTS} cannot be read: {first_line(error)}") from error

    def _damaged(self, reason: str) -> ModelError:
        return ModelError(f"{self._name} is cut off or damaged ({reason}); copy it again, or make it anew")


@contextlib.contextmanager
def new_checkpoint(out: Path, *, overwrite: bool, own: tuple[str, ...] = MODEL_FILES) -> Iterator[Path]:
    """A folder for `write_checkpoint`, which becomes `out` if all goes well. What would go wrong shows at once."""

    def check_replaceable() -> None:
        if not out.exists() or (out.is_dir() and not any(out.iterdir())):
            return
        if not (out / own[0]).is_file():
            kind = "checkpoint" if own == MODEL_FILES else "drafter"
            raise ModelError(f"{out} exists and is not a jaxinfer {kind}, so it is never replaced; choose another")
        if not overwrite:
            raise ModelError(f"{out} already holds a checkpoint; pass --overwrite to replace it")
        if others := {path.name for path in out.iterdir()} - {*own, ".DS_Store"}:
            raise ModelError(f"replacing {out} would delete {min(others)}, which is no part of a checkpoint; move it")

    if "[" in str(target := out.resolve()):  # Orbax would take it for a pattern, and write no index
        raise ModelError(f"Orbax cannot write under a path with [ in it, as {target} has; choose another, and move it")
    if os.path.ismount(target):
        raise ModelError(f"{out} is a mount point, which cannot be replaced in one step; choose a folder inside it")
    try:
        check_replaceable()
        with replacing_folder(target) as folder:
            yield folder
            try:
                check_replaceable()  # again, as hours may have passed
            except ModelError as error:
                spare = folder.rename(target.with_name(f"{target.name}-{uuid.uuid4().hex[:8]}"))
                raise ModelError(f"{error}. The new checkpoint is in {spare}") from None
    except OSError as error:
        raise ModelError(f"cannot write {out}: {error.strerror or error}") from error


def write_checkpoint(folder: Path, source: Source, weights: Mapping[str, HostWeight], made: Mapping[str, Any]) -> None:
    """`weights` go by `weight_name`. The config and the tokenizer are those of `source`."""
    for file in filter(source.has, _COMPANIONS):
        shutil.copyfile(source.path(file), folder / file)
    stored = {name: _arrays(weight) for name, weight in weights.items()}
    save_arrays(folder / _WEIGHTS, stored)
    for marker in folder.glob(f"{_WEIGHTS}/commit_success.txt"):
        marker.write_text("")  # Orbax puts this machine's path there
    files = sorted(path for path in (folder / _WEIGHTS).rglob("*") if path.is_file())
    manifest = {
        "version": VERSION,
        "made": made,
        "layouts": {name: one.format.layout if isinstance(one, Quantized) else _PLAIN for name, one in weights.items()},
        "crc32": {name: _checksum(arrays) for name, arrays in stored.items()},
        "files": {path.relative_to(folder).as_posix(): path.stat().st_size for path in files},
    }
    (folder / _MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")


def _arrays(weight: HostWeight) -> dict[str, np.ndarray]:
    if not isinstance(weight, Quantized):
        return {"values": weight}
    assert weight.order is None, "the format has no place for one"
    return {key: getattr(weight, key) for key in weight.format.arrays(*weight.shape)}


def _checksum(arrays: Mapping[str, np.ndarray]) -> int:
    total = 0
    for key in sorted(arrays):
        total = zlib.crc32(np.ascontiguousarray(arrays[key]).view(np.uint8).data, total)
    return total
