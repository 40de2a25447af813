"""Each operation that has a Triton kernel, on that kernel."""

import functools
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxinfer.backends.gpu.operations import rounded_keys
from jaxinfer.backends.gpu.xla import GpuRoute
from jaxinfer.ops.attention import PagedInputs, Scoring, TreeInputs, as_floats
from jaxinfer.ops.experts import Picks
from jaxinfer.ops.heads import Turn
from jaxinfer.ops.quantized import Quantized, Scaled
from jaxinfer.ops.rows import Rows
from pallas_kernels import Tiles, triton


@dataclass(frozen=True)
class TritonRoute(GpuRoute):
    interpret: bool
    tiles: Tiles

    def linear(self, rows: Rows, weight: Array) -> Array:
        x = rows.inputs().astype(weight.dtype)
        return rows.finish(triton.float_matmul(x, weight, tiles=self.tiles, interpret=self.interpret))

    def quantized_linear(self, rows: Rows, weight: Quantized, dtype: DTypeLike) -> Array:
        arrays, kind = (_padded_inputs(rows, weight).astype(dtype), weight.codes, weight.scales), weight.format
        y = triton.quantized_matmul(
            *arrays, weight.zeros, element=kind.element, scale=kind.scale, tiles=self.tiles, interpret=self.interpret
        )
        return rows.finish(y * weight.row_scales)

    def grouped_linear(self, rows: Rows, picks: Picks, weight: Array | Quantized, dtype: DTypeLike) -> Array:
        experts = picks.experts.ravel()
        multiply = functools.partial(triton.grouped_matmul, count=picks.total, interpret=self.interpret)
        if not isinstance(weight, Quantized):
            return multiply(rows.inputs().astype(weight.dtype), experts, weight)
        arrays = _padded_inputs(rows, weight).astype(dtype), experts, weight.codes, weight.scales, weight.zeros
        y = multiply(*arrays, element=weight.format.element, scale=weight.format.scale)
        return y * weight.row_scales.reshape(picks.total, -1)[experts]

    def split_heads(
        self, qkv: Array, kv_heads: int, turn: Turn, live: Array, dtype: str = "float32"
    ) -> tuple[Array, Array, Array]:
        arrays = qkv, *turn.cosines_and_sines(), turn.query_gain, turn.key_gain
        queries, keys, values = triton.split_heads(
            *arrays, kv_heads=kv_heads, epsilon=turn.epsilon, dtype=rounded_keys(dtype), interpret=self.interpret
        )
        return queries.astype(jnp.float32), keys, values

    def attention(self, tree: TreeInputs, past: PagedInputs, scoring: Scoring) -> Array:
        pool, scales = past.pool if isinstance(past.pool, Scaled) else (past.pool, None)
        keys, values = (as_floats(x).astype(pool.dtype if scales is None else jnp.bfloat16) for x in tree[1:3])
        queries = tree.queries.astype(pool.dtype) if scales is None else tree.queries  # the result takes their type
        arrays = queries, keys, values, tree.mask, pool, past.layer, past.page_table, past.lengths
        return triton.paged_tree_attention(
            *arrays, **scoring._asdict(), pool_scales=scales, interpret=self.interpret
        ).astype(jnp.float32)


def _padded_inputs(rows: Rows, weight: Quantized) -> Array:
    return jnp.pad(rows.inputs(), [(0, 0), (0, weight.format.padded(weight.shape[1]) - weight.shape[1])])
