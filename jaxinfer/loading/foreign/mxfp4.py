"""gpt-oss's layout: each layer's experts in one tensor of FP4 blocks, and one of their scales."""

import numpy as np

from jaxinfer.formats import MXFP4
from jaxinfer.loading.foreign.module import Module, Scheme, padded
from jaxinfer.models.settings import Settings
from jaxinfer.ops.quantized import Quantized


def read_scheme(settings: Settings) -> Scheme:
    def read(module: Module) -> Quantized:
        experts = max((*module.tensors["blocks"].shape, 1)[0], 1) if "blocks" in module.tensors else 1
        groups = experts, module.outputs // experts, module.inputs // MXFP4.group
        codes = module.read("blocks", ["U8"], (*groups, MXFP4.group // 2)).reshape(module.outputs, -1)
        scales = module.read("scales", ["U8"], groups).reshape(module.outputs, -1)
        return padded(module, MXFP4, codes, scales, np.ones(module.outputs, np.float32))

    return Scheme(MXFP4, frozenset({"blocks", "scales"}), read, only_experts=True)
