"""Reads a checkpoint's metadata."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxinfer.backends.select import device_name
from jaxinfer.defaults import KV_DTYPES
from jaxinfer.errors import ModelError
from jaxinfer.host import format_bytes
from jaxinfer.hub import GgufSource, Source, open_source
from jaxinfer.loading.checkpoint import CheckpointStorage, Manifest
from jaxinfer.loading.foreign import find_scheme
from jaxinfer.loading.gguf_weights import GgufWeights
from jaxinfer.loading.memory_weights import MemoryWeights, files_of
from jaxinfer.loading.safetensors import FLOAT_TYPES
from jaxinfer.loading.speculator_config import kind_of
from jaxinfer.loading.storage import Storage
from jaxinfer.loading.transformers_weights import TransformersStorage
from jaxinfer.memory import free_memory
from jaxinfer.models.config import Config
from jaxinfer.models.families import family_of, read_family, text_settings
from jaxinfer.models.families.common import Family
from jaxinfer.models.model import Model, cache_layout
from jaxinfer.models.weights import specs
from jaxinfer.quant.formats import FORMATS, QUANTS, Format
from jaxinfer.sharding import Placement
from jaxinfer.tasks import BERT_TYPES, bert_task, wrong_task_error

_SMALLEST_USEFUL_CACHE = 1024  # tokens


@dataclass(frozen=True)
class CheckpointInfo:
    """What is known of a model before its weights are read: its config, its format, and the memory it needs."""

    source: Source
    raw: Mapping[str, Any]  # config.json
    family: Family
    config: Config
    storage: Storage

    @classmethod
    def open(cls, model: str | PathLike[str] | Source | Model, max_model_len: int | None = None) -> "CheckpointInfo":
        if not isinstance(model, Model):
            return cls.read(model if isinstance(model, Source) else open_source(model), max_model_len)
        raw = files_of(model).read_json("config.json")
        if max_model_len is not None:
            config = replace(read_family(raw, max_model_len)[1], tied_head=model.config.tied_head)
            model = replace(model, config=config)
        return cls(files_of(model), raw, family_of(raw), model.config, MemoryWeights(model))

    @classmethod
    def read(cls, source: Source, max_model_len: int | None = None, *, needs_head: bool = True) -> "CheckpointInfo":
        manifest = Manifest.find(source)
        raw = source.read_json("config.json")
        if kind_of(raw):
            raise ModelError(f"{source.name} is a drafter; give it to --draft, and the model that it drafts for to -m")
        if raw.get("model_type") in BERT_TYPES:
            raise wrong_task_error(source.name, bert_task(raw), "generate")
        family, config = read_family(raw, max_model_len)
        if not needs_head:
            config = replace(config, tied_head=True)  # which makes the head's tensor optional
        storage: Storage
        if isinstance(source, GgufSource):
            storage = GgufWeights(source.header, family, config)
        elif manifest:
            storage = CheckpointStorage(source, manifest, config)
        else:
            storage = TransformersStorage(source, family, config, find_scheme(source, raw))
        return cls(source, raw, family, config, storage)

    @property
    def stated_dtype(self) -> str | None:
        if model := self.storage.loaded_model:
            return model.dtype
        settings = text_settings(self.raw)
        stated = settings.get("dtype") or settings.get("torch_dtype")
        return f"{stated!s:.80}" if stated else None

    def choose_format(self, quant: str | None) -> Format | None:
        """The format that `quant` gives the matrices that are stored unquantized."""
        check_quant(quant, "quant")
        kind = FORMATS[quant] if quant else None
        stored = None if self.storage.has_plain_matrices else self.storage.format
        if kind and stored and kind.name != stored.name and (quant, stored.element) != ("fp4", "e2m1"):
            raise ModelError(
                f"{self.source.name} is already {stored.name}, and rounding twice would cost quality; "
                f"leave out --quant, or make {quant} from the original model"
            )
        return kind

    def choose_dtype(self, dtype: DTypeLike | None) -> str:
        """Returns the name of `dtype`, and raises if it is unsupported. None stands for the checkpoint's dtype."""
        if dtype is None:
            dtype = self.stated_dtype or self.storage.tensor_dtype()
        return dtype_name(dtype)

    def weight_bytes(self, kind: Format | None, dtype: str, shards: int = 1) -> int:
        """The memory that the weights take on each of that many devices."""
        sizes = {spec: self.storage.bytes_of(spec, kind, dtype) for spec in specs(self.config)}
        return sum(size // shards if spec.is_split(shards) else size for spec, size in sizes.items())

    def check_fits(self, kind: Format | None, dtype: str, kv_dtype: str | None, placement: Placement) -> None:
        shards = placement.shards
        free = free_memory(placement.local_devices)
        layout = cache_layout(self.config, kv_dtype or dtype, shards)
        cache = min(_SMALLEST_USEFUL_CACHE, self.config.context_length) * layout.bytes_per_token + layout.bytes_per_slot
        needed = self.weight_bytes(kind, dtype, shards) + cache
        loaded_as = self.storage.format or kind
        if needed <= free:
            return
        advice = "choose a smaller model"
        for quant in ("int8", "int4") if self.storage.has_plain_matrices else ():
            size = self.weight_bytes(FORMATS[quant], dtype, shards) + cache
            if size <= free:
                advice = f"--quant {quant} would fit, in {format_bytes(size)}"
                break
            advice = f"even --quant {quant} needs {format_bytes(size)}, so choose a smaller model"
        per_device = f" on each of {shards} devices" if shards > 1 else ""
        parallel_hint = (
            "; or see --tensor-parallel" if jax.device_count() > shards and jax.default_backend() != "cpu" else ""
        )
        raise ModelError(
            f"{self.source.name} needs {format_bytes(needed)} in {loaded_as.name if loaded_as else dtype}"
            f"{per_device}, and the {device_name()} has {format_bytes(free)} free; {advice}{parallel_hint}"
        )


def dtype_name(dtype: DTypeLike) -> str:
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in FLOAT_TYPES.values():
        raise ModelError(f"dtype {name!r} is not supported; choose {', '.join(FLOAT_TYPES.values())}")
    return name


def check_quant(quant: str | None, argument: str) -> None:
    if quant not in (None, *QUANTS):
        raise ModelError(f"unknown {argument} {quant!r}; choose {', '.join(QUANTS)}, or none at all")


def check_kv_dtype(kv_dtype: str | None) -> None:
    if kv_dtype not in (None, *KV_DTYPES):
        raise ModelError(f"unknown kv_dtype {kv_dtype!r}; choose {', '.join(KV_DTYPES)}, or none for the model's dtype")
