"""The GPU route: Pallas kernels for attention, experts and quantized weights, and XLA for the rest."""

import functools
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import pallas_kernels
from jaxinfer.ops.attention import PagedInputs, Scoring, TreeInputs, as_floats
from jaxinfer.ops.experts import Picks
from jaxinfer.ops.quantized import Quantized, Scaled
from jaxinfer.ops.route import Route
from jaxinfer.ops.rows import Rows

_FEWEST_INT8_ROWS = 128  # more than the trees of a batch hold, so that it changes prefill alone


@dataclass(frozen=True)
class PallasRoute(Route):
    interpret: bool = False  # runs the kernels on any device, slowly, to check them
    int8_activations: bool = False  # where many rows meet int8 weights

    @property
    def name(self) -> str:
        return "pallas" + "-int8" * self.int8_activations + "-interpret" * self.interpret

    def pool_dtype(self, dtype: str) -> str:
        return dtype

    def addressable_pages(self, pages: int, page_bytes: int) -> int:
        """Offsets into an array of bytes overflow between 2 and 4 GiB."""
        return pages if pages * page_bytes <= 2**31 else max(pages, 2**32 // page_bytes + 1)

    def quantized_linear(self, rows: Rows, weight: Quantized, dtype: DTypeLike) -> Array:
        kind, x = weight.format, _padded_inputs(rows, weight)
        if self.int8_activations and kind.element == "int8" and len(x) >= _FEWEST_INT8_ROWS:
            y = pallas_kernels.int8_matmul(x, weight.codes, weight.scales, interpret=self.interpret)
        else:
            arrays = x.astype(dtype), weight.codes, weight.scales, weight.zeros
            y = pallas_kernels.quantized_matmul(
                *arrays, element=kind.element, scale=kind.scale, interpret=self.interpret
            )
        return rows.plus_residual(y * weight.row_scales)

    def grouped_linear(self, rows: Rows, picks: Picks, weight: Array | Quantized, dtype: DTypeLike) -> Array:
        experts = picks.experts.ravel()
        multiply = functools.partial(pallas_kernels.grouped_matmul, count=picks.total, interpret=self.interpret)
        if not isinstance(weight, Quantized):
            return multiply(rows.inputs().astype(weight.dtype), experts, weight)
        arrays = _padded_inputs(rows, weight).astype(dtype), experts, weight.codes, weight.scales, weight.zeros
        y = multiply(*arrays, element=weight.format.element, scale=weight.format.scale)
        return y * weight.row_scales.reshape(picks.total, -1)[experts]

    def attention(self, tree: TreeInputs, past: PagedInputs, scoring: Scoring) -> Array:
        pool, scales = past.pool if isinstance(past.pool, Scaled) else (past.pool, None)
        keys, values = (as_floats(x).astype(pool.dtype if scales is None else jnp.bfloat16) for x in tree[1:3])
        arrays = tree.queries, keys, values, tree.mask, pool, past.layer, past.page_table, past.lengths
        return pallas_kernels.paged_tree_attention(
            *arrays, **scoring._asdict(), pool_scales=scales, interpret=self.interpret
        )


def _padded_inputs(rows: Rows, weight: Quantized) -> Array:
    return jnp.pad(rows.inputs(), [(0, 0), (0, weight.format.padded(weight.shape[1]) - weight.shape[1])])
