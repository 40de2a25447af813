"""Pallas kernels for NVIDIA GPUs, on plain arrays. With `interpret=True` they run anywhere.

These are for Triton. `pallas_kernels.hopper` has one for Mosaic GPU, whose import sets environment variables.
"""

from pallas_kernels._common import Tiles
from pallas_kernels.attention import paged_tree_attention
from pallas_kernels.grouped import grouped_matmul
from pallas_kernels.heads import split_heads
from pallas_kernels.matmul import float_matmul, int8_matmul, quantized_matmul

__all__ = [
    "Tiles",
    "float_matmul",
    "grouped_matmul",
    "int8_matmul",
    "paged_tree_attention",
    "quantized_matmul",
    "split_heads",
]
