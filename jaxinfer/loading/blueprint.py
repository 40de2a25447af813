"""What is known of a model before its weights are read: its shape, how it is stored, and the room it needs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxinfer.defaults import KV_DTYPES, QUANTS
from jaxinfer.errors import ModelError
from jaxinfer.host import format_bytes
from jaxinfer.loading.checkpoint import CheckpointWeights, Manifest
from jaxinfer.loading.foreign import find_scheme
from jaxinfer.loading.foreign.module import Scheme
from jaxinfer.loading.published import PublishedWeights
from jaxinfer.loading.source import Source
from jaxinfer.loading.tensors import FLOAT_TYPES, list_tensors
from jaxinfer.models.config import Config
from jaxinfer.models.decoder import build_params, format_of, pool_layout
from jaxinfer.models.families import Family, read_family, text_settings
from jaxinfer.ops.device import device_name
from jaxinfer.ops.formats import FORMATS, Format
from jaxinfer.ops.memory import free_memory
from jaxinfer.quant.weight import quantized_bytes

_SMALLEST_USEFUL_CACHE = 1024  # tokens


@dataclass(frozen=True)
class Blueprint:
    source: Source
    raw: Mapping[str, Any]  # config.json
    family: Family
    config: Config
    storage: Manifest | Scheme | None  # ours, another tool's, or plain safetensors

    @classmethod
    def read(cls, source: Source) -> "Blueprint":
        manifest, raw = Manifest.find(source), source.read_json("config.json")
        return cls(source, raw, *read_family(raw), manifest or find_scheme(source, raw))

    @property
    def stored_format(self) -> Format | None:
        return self.storage.format if self.storage else None

    def open_weights(self) -> CheckpointWeights | PublishedWeights:
        if isinstance(self.storage, Manifest):
            return CheckpointWeights(self.source, self.storage, self.config)
        return PublishedWeights(self.source, self.family, self.config, self.storage)

    def choose_format(self, quant: str | None) -> Format | None:
        """For the matrices that are stored plain."""
        check_quant(quant, "quant")
        kind, stored = FORMATS[quant] if quant else None, self.stored_format
        if kind and stored and kind.name != stored.name and (quant, stored.element) != ("fp4", "e2m1"):
            raise ModelError(
                f"{self.source.name} is already {stored.name}, and rounding twice would cost quality; "
                f"leave out --quant, or make {quant} from the original model"
            )
        return kind

    def choose_dtype(self, dtype: DTypeLike | None) -> str:
        """None stands for the checkpoint's."""
        if dtype is None:
            settings = text_settings(self.raw)
            dtype = settings.get("dtype") or settings.get("torch_dtype") or self._tensor_dtype()
        name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
        if name not in FLOAT_TYPES.values():
            raise ModelError(f"dtype {name!r} is not supported; choose {', '.join(FLOAT_TYPES.values())}")
        return name

    def weight_bytes(self, kind: Format | None, dtype: str) -> int:
        kind = self.stored_format if isinstance(self.storage, Manifest) else kind

        def size(field: str, layer: int | None, shape: tuple[int, ...]) -> int:
            if len(shape) == 1:
                return 4 * shape[0]
            used = format_of(layer, kind) if layer is None else self.stored_format or kind
            return quantized_bytes(used, *shape) if used else math.prod(shape) * jnp.dtype(dtype).itemsize

        return sum(jax.tree.leaves(build_params(self.config, size)))

    def check_fit(self, kind: Format | None, dtype: str, kv_dtype: str | None) -> None:
        tokens = min(_SMALLEST_USEFUL_CACHE, self.config.context_length)
        cache = tokens * pool_layout(self.config, kv_dtype or dtype).bytes_per_token
        needed, free, used = self.weight_bytes(kind, dtype) + cache, free_memory(), self.stored_format or kind
        if needed <= free:
            return
        advice = "choose a smaller model"
        for quant in () if self.stored_format else ("int8", "int4"):
            size = self.weight_bytes(FORMATS[quant], dtype) + cache
            if size <= free:
                advice = f"--quant {quant} would fit, in {format_bytes(size)}"
                break
            advice = f"even --quant {quant} needs {format_bytes(size)}, so choose a smaller model"
        raise ModelError(
            f"{self.source.name} needs {format_bytes(needed)} in {used.name if used else dtype}, "
            f"and the {device_name()} has {format_bytes(free)} free; {advice}"
        )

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
