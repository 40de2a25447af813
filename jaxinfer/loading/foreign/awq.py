"""AutoAWQ's GEMM layout: each int32 of codes or zeros packs eight outputs, the even outputs first."""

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
from jaxinfer.quant.arrays import Quantized, join_nibbles


def read_scheme(settings: Settings) -> QuantizationScheme:
    settings.expect("bits", 4)
    settings.expect("zero_point", True)
    if (layout := str(settings.get("version") or settings.get("format", "gemm")).lower()) != "gemm":
        raise ModelError(f"config.json: AWQ version {layout!r} is not supported; only 'gemm' is")
    if settings.get("backend") == "llm-awq":
        raise ModelError("config.json: the AWQ backend 'llm-awq' is not supported; only AutoAWQ's layout is")
    stated_group = None if settings.get("group_size") == -1 else settings.positive_int("group_size", 128)

    def read(module: MatrixTensors) -> Quantized:
        outputs = module.outputs
        inputs = module.inputs
        group = stated_group or module.inputs
        codes = _unpack_outputs(module.read("qweight", ["I32"], (inputs, outputs // 8)))
        zeros = _unpack_outputs(module.read("qzeros", ["I32"], (inputs // group, outputs // 8)))
        scales = module.read("scales", SCALE_TYPES, (inputs // group, outputs)).T
        return assemble(module, "int4", join_nibbles(codes), scales, group, zeros)

    return QuantizationScheme(kernel_format("int4", stated_group), frozenset({"qweight", "qzeros", "scales"}), read)


def _unpack_outputs(words: np.ndarray) -> np.ndarray:
    """Unpacks int32 [n, outputs / 8] to 4-bit values of [outputs, n], and undoes AWQ's even-first order."""
    return nibbles_of(words).reshape(len(words), -1, 2, 4).swapaxes(2, 3).reshape(len(words), -1).T
