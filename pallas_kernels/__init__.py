"""Pallas (Triton) kernels for NVIDIA GPUs, on plain arrays. With `interpret=True` they run anywhere."""

from pallas_kernels.attention import paged_tree_attention
from pallas_kernels.grouped import grouped_matmul
from pallas_kernels.matmul import int8_matmul, quantized_matmul

__all__ = ["grouped_matmul", "int8_matmul", "paged_tree_attention", "quantized_matmul"]
