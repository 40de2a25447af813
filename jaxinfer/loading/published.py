"""The weights of a checkpoint in transformers' format: plain, or quantized by another tool."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jaxinfer.errors import ModelError
from jaxinfer.loading.foreign.module import Module, Scheme
from jaxinfer.loading.source import Source
from jaxinfer.loading.tensors import FLOAT_TYPES, Tensor, list_tensors
from jaxinfer.models.config import Config
from jaxinfer.models.decoder import build_params
from jaxinfer.models.families import Family
from jaxinfer.ops.quantized import Quantized

logger = logging.getLogger(__name__)

_ACTIVATION_SCALES = re.compile(r".*\.((input|output|activation|kv|[qkv])_(global_)?(scale(_ub)?|zero_point))")


class PublishedWeights:
    """They are held against the config before any is read."""

    def __init__(self, source: Source, family: Family, config: Config, scheme: Scheme | None) -> None:
        self._name, self._family, self._scheme = source.name, family, scheme
        self._modules: dict[str, dict[str, Tensor]] = {}
        for name, tensor in list_tensors(source).items():
            module, _, part = name.rpartition(".")
            self._modules.setdefault(module, {})[part] = tensor
        has_head = any(name in self._modules for name in family.tensor_rows(config, "head", None))
        self.config = replace(config, tied_head=config.tied_head and not has_head)
        self._check()

    def pieces(self, field: str, layer: int | None, shape: tuple[int, ...]) -> Iterator[np.ndarray | Quantized]:
        """Runs of a weight's rows, in order."""
        for name, rows in self._family.tensor_rows(self.config, field, layer).items():
            if self._scheme and self._is_quantized(name, shape):
                yield self._scheme.read(Module(name, rows, shape[1], self._modules[name]))
            else:
                yield from self._modules[name]["weight"].slices()

    def _is_quantized(self, name: str, shape: tuple[int, ...]) -> bool:
        parts = self._modules.get(name, {})
        return len(shape) == 2 and bool(parts) and ("weight" not in parts or parts["weight"].dtype not in FLOAT_TYPES)

    def _check(self) -> None:
        unused = {tensor.name for parts in self._modules.values() for tensor in parts.values()}

        def check(field: str, layer: int | None, shape: tuple[int, ...]) -> None:
            for name, rows in self._family.tensor_rows(self.config, field, layer).items():
                parts = self._modules.get(name, {})
                if self._scheme and self._is_quantized(name, shape):
                    unused.difference_update(f"{name}.{part}" for part in self._scheme.parts)
                    if "bias" in parts and not parts["bias"].read().any():  # AutoGPTQ wrote one for every matrix
                        unused.discard(f"{name}.bias")
                else:
                    self._check_plain(f"{name}.weight", parts.get("weight"), (rows, *shape[1:]))
                    unused.discard(f"{name}.weight")

        build_params(self.config, check)
        if self._scheme and (scales := set(filter(_ACTIVATION_SCALES.fullmatch, unused))):
            logger.info(
                "%s has fixed scales for activations or the cache; jaxinfer finds its own as it runs", self._name
            )
            unused -= scales
        if unused := {name for name in unused if not name.endswith("rotary_emb.inv_freq")}:
            raise ModelError(
                f"{self._name} has the tensor {min(unused)}, which config.json does not account for; "
                "check that it belongs to these weights"
            )

    def _check_plain(self, name: str, tensor: Tensor | None, expected: tuple[int, ...]) -> None:
        if tensor is None:
            raise ModelError(f"{self._name} lacks the tensor {name}; check that config.json belongs to these weights")
        if tensor.shape != expected:
            raise ModelError(
                f"{name} has shape {list(tensor.shape)}, and config.json implies {list(expected)}; "
                "check that it belongs to these weights"
            )
        if tensor.dtype not in FLOAT_TYPES:
            raise ModelError(f"{name} is {tensor.dtype}; choose a checkpoint in {', '.join(FLOAT_TYPES.values())}")
