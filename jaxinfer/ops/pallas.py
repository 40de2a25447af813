"""The GPU route: Pallas kernels for attention and int8 weights, and XLA for the rest."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import pallas_kernels
from jaxinfer.ops.attention import PagedInputs, TreeInputs
from jaxinfer.ops.route import Route
from jaxinfer.ops.rows import Rows


@dataclass(frozen=True)
class PallasRoute(Route):
    interpret: bool = False  # runs the kernels on any device, slowly, to check them

    @property
    def name(self) -> str:
        return "pallas-interpret" if self.interpret else "pallas"

    def pool_dtype(self, dtype: str) -> str:
        return dtype

    def int8_linear(self, rows: Rows, values: Array, scales: Array, shape: tuple[int, int], dtype: DTypeLike) -> Array:
        x = jnp.pad(rows.inputs().astype(dtype), [(0, 0), (0, values.shape[1] - shape[1])])
        return rows.plus_residual(pallas_kernels.int8_matmul(x, values, scales, interpret=self.interpret))

    def attention(self, tree: TreeInputs, past: PagedInputs, scale: float) -> Array:
        return pallas_kernels.paged_tree_attention(*tree, *past, scale=scale, interpret=self.interpret)
