"""The kernels in Pallas Triton, which JAX has before 0.12.2. A row's bits may depend on the rows beside it."""

from pallas_kernels.triton.attention import paged_tree_attention
from pallas_kernels.triton.grouped import grouped_matmul
from pallas_kernels.triton.heads import split_heads
from pallas_kernels.triton.matmul import float_matmul, int8_matmul, quantized_matmul

__all__ = ["float_matmul", "grouped_matmul", "int8_matmul", "paged_tree_attention", "quantized_matmul", "split_heads"]
