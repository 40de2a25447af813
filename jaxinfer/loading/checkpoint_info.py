"""Reads a checkpoint's metadata."""

import math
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
from jaxinfer.loading.checkpoint import CheckpointWeights, Manifest, weight_name
from jaxinfer.loading.foreign import find_scheme
from jaxinfer.loading.foreign.module import QuantizationScheme
from jaxinfer.loading.gguf_weights import GgufWeights
from jaxinfer.loading.memory_weights import MemoryWeights, files_of
from jaxinfer.loading.safetensors import FLOAT_TYPES, list_tensors
from jaxinfer.loading.speculator_config import kind_of
from jaxinfer.loading.transformers_weights import TransformersWeights
from jaxinfer.memory import free_memory
from jaxinfer.models.config import Config
from jaxinfer.models.families import family_of, read_family, text_settings
from jaxinfer.models.families.common import Family
from jaxinfer.models.model import Model, cache_layout
from jaxinfer.models.weight_spec import WeightSpec
from jaxinfer.models.weights import specs
from jaxinfer.quant.arrays import quantized_bytes
from jaxinfer.quant.formats import FORMATS, LAYOUTS, QUANTS, Format
from jaxinfer.sharding import Placement

_SMALLEST_USEFUL_CACHE = 1024  # tokens


@dataclass(frozen=True)
class CheckpointInfo:
    """What is known of a model before its weights are read: its config, its format, and the memory it needs."""

    source: Source
    raw: Mapping[str, Any]  # config.json
    family: Family
    config: Config
    # Our format, another tool's, GGUF, a `Model`, or plain safetensors.
    storage: Manifest | QuantizationScheme | GgufWeights | MemoryWeights | None

    @classmethod
    def open(cls, model: str | PathLike[str] | Model, max_model_len: int | None = None) -> "CheckpointInfo":
        if not isinstance(model, Model):
            return cls.read(open_source(model), max_model_len)
        raw = files_of(model).read_json("config.json")
        if max_model_len is not None:
            config = replace(read_family(raw, max_model_len)[1], tied_head=model.config.tied_head)
            model = replace(model, config=config)
        return cls(files_of(model), raw, family_of(raw), model.config, MemoryWeights(model))

    @classmethod
    def read(cls, source: Source, max_model_len: int | None = None) -> "CheckpointInfo":
        manifest = Manifest.find(source)
        raw = source.read_json("config.json")
        if kind_of(raw):
            raise ModelError(f"{source.name} is a drafter; give it to --draft, and the model that it drafts for to -m")
        family, config = read_family(raw, max_model_len)
        if isinstance(source, GgufSource):
            return cls(source, raw, family, config, GgufWeights(source.header, config))
        return cls(source, raw, family, config, manifest or find_scheme(source, raw))

    @property
    def stored_format(self) -> Format | None:
        return self.storage.format if self.storage else None

    @property
    def has_plain_matrices(self) -> bool:
        """Whether its layers have unquantized matrices, for `quant` to round."""
        if isinstance(self.storage, GgufWeights):
            return self.storage.has_plain_matrices
        return not self.stored_format or (isinstance(self.storage, QuantizationScheme) and self.storage.only_experts)

    @property
    def stated_dtype(self) -> str | None:
        if isinstance(self.storage, MemoryWeights):
            return self.storage.model.dtype
        settings = text_settings(self.raw)
        stated = settings.get("dtype") or settings.get("torch_dtype")
        return f"{stated!s:.80}" if stated else None

    def open_weights(self) -> CheckpointWeights | TransformersWeights | GgufWeights | MemoryWeights:
        if isinstance(self.storage, GgufWeights | MemoryWeights):
            return self.storage
        if isinstance(self.storage, Manifest):
            return CheckpointWeights(self.source, self.storage, self.config)
        return TransformersWeights(self.source, self.family, self.config, self.storage)

    def choose_format(self, quant: str | None) -> Format | None:
        """The format that `quant` gives the matrices that are stored unquantized."""
        check_quant(quant, "quant")
        kind = FORMATS[quant] if quant else None
        stored = None if self.has_plain_matrices else self.stored_format
        if kind and stored and kind.name != stored.name and (quant, stored.element) != ("fp4", "e2m1"):
            raise ModelError(
                f"{self.source.name} is already {stored.name}, and rounding twice would cost quality; "
                f"leave out --quant, or make {quant} from the original model"
            )
        return kind

    def choose_dtype(self, dtype: DTypeLike | None) -> str:
        """Checks and names the dtype. None stands for the checkpoint's."""
        if dtype is None:
            dtype = self.stated_dtype or self._tensor_dtype()
        name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
        if name not in FLOAT_TYPES.values():
            raise ModelError(f"dtype {name!r} is not supported; choose {', '.join(FLOAT_TYPES.values())}")
        return name

    def weight_bytes(self, kind: Format | None, dtype: str, shards: int = 1) -> int:
        """The memory that the weights take on each of that many devices."""
        kind = self.stored_format or kind if isinstance(self.storage, Manifest | MemoryWeights) else kind

        def size(spec: WeightSpec) -> int:
            if isinstance(self.storage, GgufWeights):
                return self.storage.bytes_of(spec, kind, dtype)
            used = spec.format(self.stored_format if self._is_stored_quantized(spec) else kind)
            plain = math.prod(spec.shape) * (4 if spec.is_float32 else jnp.dtype(dtype).itemsize)
            return quantized_bytes(used, *spec.shape) if used else plain

        return sum(size(spec) // (shards if spec.is_split(shards) else 1) for spec in specs(self.config))

    def check_fits(self, kind: Format | None, dtype: str, kv_dtype: str | None, placement: Placement) -> None:
        shards = placement.shards
        free = free_memory(placement.local_devices)
        layout = cache_layout(self.config, kv_dtype or dtype, shards)
        cache = min(_SMALLEST_USEFUL_CACHE, self.config.context_length) * layout.bytes_per_token + layout.bytes_per_slot
        needed = self.weight_bytes(kind, dtype, shards) + cache
        used = self.stored_format or kind
        if needed <= free:
            return
        advice = "choose a smaller model"
        for quant in ("int8", "int4") if self.has_plain_matrices else ():
            size = self.weight_bytes(FORMATS[quant], dtype, shards) + cache
            if size <= free:
                advice = f"--quant {quant} would fit, in {format_bytes(size)}"
                break
            advice = f"even --quant {quant} needs {format_bytes(size)}, so choose a smaller model"
        each = f" on each of {shards} devices" if shards > 1 else ""
        more = "; or see --tensor-parallel" if jax.device_count() > shards and jax.default_backend() != "cpu" else ""
        raise ModelError(
            f"{self.source.name} needs {format_bytes(needed)} in {used.name if used else dtype}{each}, "
            f"and the {device_name()} has {format_bytes(free)} free; {advice}{more}"
        )

    def stored_format_of(self, spec: WeightSpec) -> Format | None:
        if isinstance(self.storage, GgufWeights):
            return self.storage.format_of(spec)
        if isinstance(self.storage, Manifest):
            return LAYOUTS.get(self.storage.layouts.get(weight_name(spec), ""))
        is_quantized = isinstance(self.storage, MemoryWeights) or self._is_stored_quantized(spec)
        return spec.format(self.stored_format) if is_quantized else None

    def _is_stored_quantized(self, spec: WeightSpec) -> bool:
        """Whether another tool has quantized this weight."""
        if not isinstance(scheme := self.storage, QuantizationScheme) or spec.layer is None:
            return False
        module = self.family.namings[0][spec.field][0].format(0).removesuffix(".weight")
        is_left_plain = scheme.leaves_plain(f"model.layers.{spec.layer}.{module}")
        return bool(spec.experts or not scheme.only_experts) and not is_left_plain

    def _tensor_dtype(self) -> str:
        if isinstance(self.storage, Manifest):
            return str(self.storage.made.get("dtype", "float32"))
        floats = [tensor for tensor in list_tensors(self.source).values() if tensor.dtype in FLOAT_TYPES]
        return FLOAT_TYPES[max(floats, key=lambda tensor: math.prod(tensor.shape)).dtype] if floats else "float32"


def check_quant(quant: str | None, argument: str) -> None:
    if quant not in (None, *QUANTS):
        raise ModelError(f"unknown {argument} {quant!r}; choose {', '.join(QUANTS)}, or none at all")


def check_kv_dtype(kv_dtype: str | None) -> None:
    if kv_dtype not in (None, *KV_DTYPES):
        raise ModelError(f"unknown kv_dtype {kv_dtype!r}; choose {', '.join(KV_DTYPES)}, or none for the model's dtype")
