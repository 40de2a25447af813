"""The folder of `--learn`: a bounded set of samples, and the adapter that was learned from them.

checkpoints/README.md defines the format. Whatever an earlier version wrote must keep loading.
"""

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.numpy import load, save

from jaxinfer.backends.reference.lora import Factors
from jaxinfer.digests import digest
from jaxinfer.errors import ModelError
from jaxinfer.filesystem import make_private, replacing_file
from jaxinfer.learning.adapter import Adapter, fits
from jaxinfer.learning.samples import Sample
from jaxinfer.loading.checkpoint import as_json
from jaxinfer.models.model import Model
from jaxinfer.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

VERSION = 1
MAX_SAMPLES = 2048

_MANIFEST = "jaxinfer-learning.json"
_ADAPTER = "adapter.safetensors"
_SAMPLES = "samples"
_LOCK = "lock"


def check_folder(path: str | PathLike[str]) -> None:
    """Raises if the folder holds anything but a format that this release reads, or is in use."""
    folder = Path(path)
    with _naming_the_folder(folder):
        if _read_manifest(folder):
            lock = FileLock(folder / _LOCK)
            lock.acquire(blocking=False)
            lock.release()


class LearningFolder:
    """An open folder, which no other `LLM` can open until `close`."""

    def __init__(self, path: str | PathLike[str], target: Model, tokenizer: Tokenizer, network: Model) -> None:
        """`network` is the drafter's, before it has learned."""
        self.path = Path(path).absolute()
        self.samples: dict[int, Sample] = {}  # by number, oldest first
        self._vocab_size = target.config.vocab_size
        self._models = {"target": _describe_target(target, tokenizer), "drafter": _describe_network(network)}
        self._lock = FileLock(self.path / _LOCK, thread_local=False)
        with _naming_the_folder(self.path), contextlib.ExitStack() as on_error:
            make_private(self.path)
            on_error.enter_context(self._lock.acquire(blocking=False))
            self.first_new_sample = self._open_manifest()  # the samples from this number on came after the last round
            self.adapter = self._read_adapter(network)
            self._read_samples()
            on_error.pop_all()

    def close(self) -> None:
        self._lock.release()

    def add(self, sample: Sample) -> None:
        """Saves a sample, in place of any other reply to its prompt. Deletes the oldest sample of a full folder."""
        if not sample.is_usable(self._vocab_size):
            return
        number = self._next_number
        for old_number, old in list(self.samples.items()):
            if old.prompt_hash == sample.prompt_hash:
                if np.array_equal(old.tokens, sample.tokens):
                    return
                self._delete(old_number)
        while len(self.samples) >= MAX_SAMPLES:
            self._delete(next(iter(self.samples)))
        tensors = {
            "prompt_hash": np.array(sample.prompt_hash, np.uint64),
            "is_greedy": np.array(sample.is_greedy, bool),
            "tokens": sample.tokens,
            "top_tokens": sample.top_tokens,
            "top_logprobs": sample.top_logprobs,
        }
        self._sample_path(number).write_bytes(save(tensors))  # not flushed, as a torn sample is only dropped
        self.samples[number] = sample

    def save_adapter(self, adapter: Adapter) -> None:
        tensors = {
            f"{key}.{name}": np.ascontiguousarray(factor)
            for key, factors in adapter.items()
            for name, factor in factors._asdict().items()
        }
        with replacing_file(self.path / _ADAPTER) as path:
            path.write_bytes(save(tensors))
        self.adapter = adapter

    def mark_used(self, last_number: int) -> None:
        """Records that a round has drawn from the samples up to that number."""
        self.first_new_sample = last_number + 1
        self._write_manifest(self.first_new_sample)

    @property
    def _next_number(self) -> int:
        return max(next(reversed(self.samples), -1) + 1, self.first_new_sample)

    def _delete(self, number: int) -> None:
        self._sample_path(number).unlink(missing_ok=True)
        del self.samples[number]

    def _sample_path(self, number: int) -> Path:
        return self.path / _SAMPLES / f"{number}.safetensors"

    def _open_manifest(self) -> int:
        """Checks the manifest against the models, or writes the first manifest. Returns its `first_new_sample`."""
        manifest = _read_manifest(self.path)
        if manifest is None:
            self._write_manifest(0)
            return 0
        for role, description in self._models.items():
            if manifest.get(role) != description:
                raise ModelError(f"it was learned with another {role}; give each pair of models a folder of its own")
        return manifest["first_new_sample"]

    def _write_manifest(self, first_new_sample: int) -> None:
        with replacing_file(self.path / _MANIFEST) as path:
            path.write_bytes(as_json({"version": VERSION, **self._models, "first_new_sample": first_new_sample}))

    def _read_adapter(self, network: Model) -> Adapter | None:
        if not (self.path / _ADAPTER).exists():
            return None
        with contextlib.suppress(SafetensorError, KeyError):
            tensors = load((self.path / _ADAPTER).read_bytes())
            keys = {name.rpartition(".")[0] for name in tensors}
            adapter = {key: Factors(tensors[f"{key}.a"], tensors[f"{key}.b"]) for key in keys}
            if fits(adapter, network) and all(np.isfinite(tensor).all() for tensor in tensors.values()):
                return adapter
        raise ModelError(f"{_ADAPTER} is damaged; delete that file, and the drafter learns again from the samples")

    def _read_samples(self) -> None:
        (self.path / _SAMPLES).mkdir(exist_ok=True)
        stems = (path.stem for path in (self.path / _SAMPLES).glob("*.safetensors"))
        for number in sorted(int(stem) for stem in stems if stem.isdecimal()):
            path = self._sample_path(number)
            sample = _parse_sample(path.read_bytes())
            if sample and sample.is_usable(self._vocab_size):
                self.samples[number] = sample
            else:
                logger.warning("Deleting the damaged sample %s", path)
                path.unlink()


def _parse_sample(data: bytes) -> Sample | None:
    try:
        tensors = load(data)
        arrays = tensors["tokens"], tensors["top_tokens"], tensors["top_logprobs"]
        return Sample(tensors["prompt_hash"].item(), tensors["is_greedy"].item(), *arrays)
    except (SafetensorError, KeyError, ValueError):
        return None


def _read_manifest(folder: Path) -> Mapping[str, Any] | None:
    """Returns None if the folder is missing or empty."""
    if folder.is_file():
        raise ModelError("it is a file; name a folder")
    if not (folder / _MANIFEST).exists():
        # A process that is killed as it writes the first manifest leaves the lock and a temporary folder.
        if any(entry.name != _LOCK and not entry.match("tmp????????") for entry in folder.glob("*")):
            raise ModelError("it holds other files; name an empty folder, or a new one")
        return None
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if manifest["version"] <= VERSION and manifest["first_new_sample"] >= 0:
            return manifest
        is_newer = manifest["version"] > VERSION
    except (ValueError, KeyError, TypeError):
        is_newer = False
    if is_newer:
        raise ModelError(
            f"it has format version {manifest['version']}, and this jaxinfer reads up to {VERSION}; upgrade it"
        )
    raise ModelError(f"{_MANIFEST} is damaged; restore that file, or name a new folder")


@contextlib.contextmanager
def _naming_the_folder(folder: Path) -> Iterator[None]:
    try:
        yield
    except Timeout:
        raise ModelError(f"cannot learn in {folder}: another LLM or server is learning there") from None
    except OSError as error:
        raise ModelError(f"cannot learn in {folder}: {error.strerror}") from error
    except ModelError as error:
        raise ModelError(f"cannot learn in {folder}: {error}") from None


def _describe_target(target: Model, tokenizer: Tokenizer) -> dict[str, Any]:
    """Leaves out the weights, so that a folder goes on serving a target that is quantized or fine-tuned."""
    pieces = sorted((token, piece.encode()) for token, piece in tokenizer.pieces().items() if piece)
    return _shape_of(target) | {"tokenizer": digest(pieces)}


def _describe_network(network: Model) -> dict[str, Any]:
    """Names the weights by the final norm, which no format quantizes."""
    return _shape_of(network) | {"final_norm": digest(np.asarray(network.params.final_norm, "<f4").tobytes())}


def _shape_of(model: Model) -> dict[str, Any]:
    config = model.config
    return {"layers": len(config.blocks), "hidden_size": config.hidden_size, "vocab_size": config.vocab_size}
