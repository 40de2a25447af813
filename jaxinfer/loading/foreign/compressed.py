"""The compressed-tensors layouts. Each matrix's tensors show its layout, so a checkpoint may mix layouts."""

from collections.abc import Collection

import numpy as np

from jaxinfer.errors import ModelError
from jaxinfer.loading.foreign.fp8 import block_size
from jaxinfer.loading.foreign.module import (
    MatrixTensors,
    QuantizationScheme,
    assemble,
    assemble_padded,
    kernel_format,
    nibbles_of,
)
from jaxinfer.models.settings import Settings
from jaxinfer.quant.arrays import Quantized
from jaxinfer.quant.formats import MXFP4, NVFP4, Element, Format

_PARTS = ("", "_packed", "_shape", "_scale", "_global_scale", "_zero_point", "_g_idx")
_ELEMENTS: dict[tuple[str, int], Element] = {("int", 4): "int4", ("int", 8): "int8", ("float", 8): "e4m3"}

Blocks = Collection[tuple[int, int]]  # the rows and inputs that may share a scale


def read_scheme(settings: Settings) -> QuantizationScheme:
    if settings.get("transform_config"):
        raise ModelError("config.json: a transform_config, which rotates the weights, is not supported")
    Settings(settings.section("sparsity_config")).expect("format", "dense")
    groups = Settings(settings.section("config_groups"))
    stated = [Settings(groups.section(name)).section("weights") for name in sorted(groups.unread)]
    kinds = [_read_weights(Settings(weights)) for weights in stated if weights]
    if not kinds:
        raise ModelError("config.json: quantization_config has no config_groups that quantize weights")
    blocks = [block for _, block in kinds if block]

    def read(module: MatrixTensors) -> Quantized:
        if "weight_packed" not in module.tensors:
            return _read_bytes(module, blocks)
        return _read_fp4(module) if module.tensors["weight_packed"].dtype == "U8" else _read_words(module, blocks)

    parts = (f"weight{part}" for part in _PARTS)
    is_shuffled = any(weights.get("actorder") in (True, "group", "dynamic") for weights in stated)
    return QuantizationScheme(kinds[0][0], frozenset(parts), read, is_shuffled=is_shuffled)


def _read_weights(settings: Settings) -> tuple[Format, tuple[int, int] | None]:
    kind = settings.choice("type", ("int", "float"), "int")
    bits = settings.choice("num_bits", (4, 8), 8)
    strategy = settings.choice("strategy", ("tensor", "channel", "group", "tensor_group", "block"))
    block = block_size(settings, "block_structure") if strategy == "block" else None
    block = (1, settings.positive_int("group_size")) if "group" in strategy else block
    if (kind, bits) != ("int", 4):
        settings.expect("symmetric", True)
    if (kind, bits) == ("float", 4):
        return NVFP4 if settings.choice("group_size", (16, 32)) == 16 else MXFP4, None
    return kernel_format(_ELEMENTS[kind, bits], block[1] if block else None), block


def _read_bytes(module: MatrixTensors, blocks: Blocks) -> Quantized:
    codes = module.read("weight", ["I8", "F8_E4M3"], (module.outputs, module.inputs))
    _check_symmetric(module)
    scales, group = module.group_scales("weight_scale", blocks)
    return assemble(
        module, "int8" if codes.dtype == np.int8 else "e4m3", codes, scales, group, None, _read_group_indices(module)
    )


def _read_words(module: MatrixTensors, blocks: Blocks) -> Quantized:
    """Reads 4- or 8-bit integers that are offset by half their range, with consecutive inputs packed in each int32."""
    outputs = module.outputs
    inputs = module.inputs
    bits = 8 if module.tensors["weight_packed"].shape == (outputs, -(-inputs // 4)) else 4
    codes = module.read("weight_packed", ["I32"], (outputs, -(-inputs * bits // 32))).view(np.uint8)
    scales, group = module.group_scales("weight_scale", blocks)
    if bits == 8:
        _check_symmetric(module)
        return assemble(module, "int8", codes ^ 128, scales, group, None, _read_group_indices(module))
    zeros = np.full(scales.shape, 8, np.uint8)
    if "weight_zero_point" in module.tensors:  # each int32 packs consecutive outputs
        words = module.read("weight_zero_point", ["I32"], (-(-outputs // 8), scales.shape[1]))
        zeros = nibbles_of(words.T).T[:outputs]
    return assemble(module, "int4", codes, scales, group, zeros, _read_group_indices(module))


def _read_fp4(module: MatrixTensors) -> Quantized:
    outputs = module.outputs
    inputs = module.inputs
    codes = module.read("weight_packed", ["U8"], (outputs, inputs // 2))
    row_scales = np.ones(outputs, np.float32)
    if "weight_global_scale" not in module.tensors:
        return assemble_padded(
            module, MXFP4, codes, module.read("weight_scale", ["U8"], (outputs, inputs // 32)), row_scales
        )
    scales = module.read("weight_scale", ["F8_E4M3"], (outputs, inputs // 16)).view(np.uint8)
    return assemble_padded(
        module, NVFP4, codes, scales, row_scales / module.group_scales("weight_global_scale", [])[0][:, 0]
    )


def _read_group_indices(module: MatrixTensors) -> np.ndarray | None:
    """Reads the group index of each input (g_idx), or returns None if the matrix has none."""
    if "weight_g_idx" not in module.tensors:
        return None
    groups = module.read("weight_g_idx", ["I32", "I64"], (module.inputs,))
    return None if (groups == -1).all() else groups


def _check_symmetric(module: MatrixTensors) -> None:
    if "weight_zero_point" in module.tensors and module.tensors["weight_zero_point"].read().any():
        raise ModelError(f"{module.name} is asymmetric, and 8-bit weights must be symmetric")
