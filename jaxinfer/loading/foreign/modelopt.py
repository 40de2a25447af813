"""NVIDIA ModelOpt's FP8 and NVFP4. Each matrix's tensors show its format, so a checkpoint may mix the two."""

import numpy as np

from jaxinfer.loading.foreign.module import (
    MatrixTensors,
    QuantizationScheme,
    assemble,
    assemble_padded,
    kernel_format,
)
from jaxinfer.models.settings import Settings
from jaxinfer.quant.arrays import Quantized
from jaxinfer.quant.formats import NVFP4, Format

_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
_FP4 = ("NVFP4", "W4A16_NVFP4")
_BLOCK = 128  # the rows and inputs that share a scale in FP8_PB_WO


def read_scheme(settings: Settings) -> QuantizationScheme:
    if settings.get("quant_algo") == "MIXED_PRECISION":
        layers = Settings(settings.section("quantized_layers"))
        kinds = [_format(Settings(layers.section(name))) for name in sorted(layers.unread)]
    else:
        kinds = []
    kind = max(set(kinds), key=kinds.count) if kinds else _format(settings)
    return QuantizationScheme(kind, frozenset({"weight", "weight_scale", "weight_scale_2"}), _read)


def _format(settings: Settings) -> Format:
    settings.expect("pre_quant_scale", False)
    if settings.choice("quant_algo", (*_FP8, *_FP4)) in _FP8:
        return kernel_format("e4m3", None)
    settings.expect("group_size", NVFP4.group)
    return NVFP4


def _read(module: MatrixTensors) -> Quantized:
    outputs = module.outputs
    inputs = module.inputs
    if "weight_scale_2" in module.tensors:
        codes = module.read("weight", ["U8"], (outputs, inputs // 2))
        scales = module.read("weight_scale", ["F8_E4M3"], (outputs, inputs // NVFP4.group)).view(np.uint8)
        return assemble_padded(
            module, NVFP4, codes, scales, module.group_scales("weight_scale_2", [])[0][:, 0].astype(np.float32)
        )
    codes = module.read("weight", ["F8_E4M3"], (outputs, inputs))
    return assemble(module, "e4m3", codes, *module.group_scales("weight_scale", [(_BLOCK, _BLOCK)]))
