"""gpt-oss's layout: each layer's experts in one tensor of FP4 blocks, and one of their scales."""

import numpy as np

from jaxinfer.loading.foreign.module import MatrixTensors, QuantizationScheme, assemble_padded
from jaxinfer.models.settings import Settings
from jaxinfer.quant.arrays import Quantized
from jaxinfer.quant.formats import MXFP4


def read_scheme(settings: Settings) -> QuantizationScheme:
    def read(module: MatrixTensors) -> Quantized:
        experts = max((*module.tensors["blocks"].shape, 1)[0], 1) if "blocks" in module.tensors else 1
        groups = experts, module.outputs // experts, module.inputs // MXFP4.group
        codes = module.read("blocks", ["U8"], (*groups, MXFP4.group // 2)).reshape(module.outputs, -1)
        scales = module.read("scales", ["U8"], groups).reshape(module.outputs, -1)
        return assemble_padded(module, MXFP4, codes, scales, np.ones(module.outputs, np.float32))

    return QuantizationScheme(MXFP4, frozenset({"blocks", "scales"}), read, only_experts=True)
