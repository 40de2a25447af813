"""AutoGPTQ's and GPTQModel's layout: an int32 packs codes of consecutive inputs, or zeros of consecutive outputs."""

import numpy as np

from jaxinfer.errors import ModelError
from jaxinfer.loading.foreign.module import (
    SCALE_TYPES,
    MatrixTensors,
    QuantizationScheme,
    assemble,
    kernel_format,
    nibbles_of,
)
from jaxinfer.models.settings import Settings
from jaxinfer.quant.arrays import Quantized


def read_scheme(settings: Settings) -> QuantizationScheme:
    bits = settings.choice("bits", (4, 8))
    layout = settings.choice("checkpoint_format", ("gptq", "gptq_v2"), settings.get("format", "gptq"))
    if bits == 8 and settings.get("sym") is False:
        raise ModelError("config.json: GPTQ's 8-bit weights must be symmetric (sym); choose a 4-bit checkpoint")
    settings.expect("is_marlin_format", False)
    settings.expect("pack_dtype", "int32")
    settings.expect("rotation", None)
    if any(value and not key.startswith("-:") for key, value in settings.section("dynamic").items()):
        raise ModelError("config.json: GPTQ settings that differ by module (dynamic) are not supported")
    stated_group = None if settings.get("group_size") == -1 else settings.positive_int("group_size", 128)

    def read(module: MatrixTensors) -> Quantized:
        outputs = module.outputs
        inputs = module.inputs
        group = stated_group or module.inputs
        groups = -(-inputs // group)
        codes = module.read("qweight", ["I32"], (inputs * bits // 32, outputs)).T
        scales = module.read("scales", SCALE_TYPES, (groups, outputs)).T
        zeros = module.read("qzeros", ["I32"], (groups, outputs * bits // 32)).view(np.uint32)
        if layout == "gptq":  # v1 stores each zero point minus 1; GPTQModel's subtraction borrows across the int32
            zeros = zeros + np.uint32(0x11111111 if bits == 4 else 0x01010101)
        shuffle = module.read("g_idx", ["I32", "I64"], (inputs,)) if "g_idx" in module.tensors else None
        if bits == 4:
            return assemble(module, "int4", codes, scales, group, nibbles_of(zeros).T, shuffle)
        if (zeros != 0x80808080).any():
            raise ModelError(f"{module.name} is asymmetric, and 8-bit weights must be symmetric; choose a 4-bit one")
        return assemble(module, "int8", codes.view(np.uint32) ^ np.uint32(0x80808080), scales, group, None, shuffle)

    kind = kernel_format("int4" if bits == 4 else "int8", stated_group)
    is_shuffled = bool(stated_group and settings.get("desc_act") and not settings.get("static_groups"))
    return QuantizationScheme(kind, frozenset({"qweight", "qzeros", "scales", "g_idx"}), read, is_shuffled=is_shuffled)
