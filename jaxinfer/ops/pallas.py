"""The GPU route: Pallas kernels for attention, experts and quantized weights, and XLA for the rest."""

import functools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import pallas_kernels
from jaxinfer.formats import FP8, INT8
from jaxinfer.ops.attention import PagedInputs, Scoring, TreeInputs, as_floats
from jaxinfer.ops.experts import Picks
from jaxinfer.ops.heads import Turn
from jaxinfer.ops.plans import Matmul, Plan, Tuning
from jaxinfer.ops.quantized import Quantized, Scaled
from jaxinfer.ops.route import Route
from jaxinfer.ops.rows import Rows

_FEWEST_INT8_ROWS = 128  # more than the trees of a batch hold, so that it changes prefill alone
_MOST_TOP = 16  # for more, XLA's top-k sorts the whole row
_HOPPER_WEIGHTS = (INT8.layout, FP8.layout, "bfloat16")
_ONE_GRAPH = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,WHILE,CONDITIONAL",
    "xla_gpu_graph_min_graph_size": 1,
}


def fits_hopper(matmul: Matmul) -> bool:
    return matmul.stored in _HOPPER_WEIGHTS and matmul.outputs % 64 == matmul.inputs % 64 == 0


@dataclass(frozen=True)
class PallasRoute(Route):
    interpret: bool = False  # runs the kernels on any device, slowly, to check them
    int8_activations: bool = False  # where many rows meet int8 weights
    hopper: bool = False  # Mosaic GPU multiplies what it can
    tuning: Tuning | None = None

    @property
    def name(self) -> str:
        marks = {
            "int8": self.int8_activations,
            "hopper": self.hopper,
            "tuned": self.tuning,
            "interpret": self.interpret,
        }
        return "-".join(["pallas", *(mark for mark, present in marks.items() if present)])

    def loop_options(self, loop: object) -> tuple[tuple[str, Any], ...]:
        return tuple(_ONE_GRAPH.items()) if self.tuning and self.tuning.is_one_graph(loop) else ()

    def plan(self, weight: Array | Quantized, rows: int, dtype: DTypeLike) -> Plan:
        matmul, usual = Matmul.of(weight, rows, dtype), "triton" if isinstance(weight, Quantized) else "xla"
        tuned = dict(self.tuning.plans if self.tuning else ())
        return tuned.get(matmul, Plan("hopper" if self.hopper and fits_hopper(matmul) else usual))

    def pool_dtype(self, dtype: str) -> str:
        return dtype

    def addressable_pages(self, pages: int, page_bytes: int) -> int:
        """Offsets into an array of bytes overflow between 2 and 4 GiB."""
        return pages if pages * page_bytes <= 2**31 else max(pages, 2**32 // page_bytes + 1)

    def linear(self, rows: Rows, weight: Array) -> Array:
        kernel, tiles = self.plan(weight, len(rows.x), weight.dtype)
        if kernel == "xla":
            return super().linear(rows, weight)
        multiply = _hopper_matmul() if kernel == "hopper" else pallas_kernels.float_matmul
        x = rows.inputs().astype(weight.dtype)
        return rows.plus_residual(multiply(x, weight, tiles=tiles, interpret=self.interpret))

    def quantized_linear(self, rows: Rows, weight: Quantized, dtype: DTypeLike) -> Array:
        kernel, tiles = self.plan(weight, len(rows.x), dtype)
        if kernel == "xla":
            return Route().quantized_linear(rows, weight, dtype)
        x, kind, arrays = _padded_inputs(rows, weight), weight.format, (weight.codes, weight.scales)
        options: dict[str, Any] = {"element": kind.element, "tiles": tiles, "interpret": self.interpret}
        if kernel == "hopper":
            y = _hopper_matmul()(x, *arrays, **options)
        elif self.int8_activations and kind.element == "int8" and len(x) >= _FEWEST_INT8_ROWS:
            y = pallas_kernels.int8_matmul(x, *arrays, interpret=self.interpret)
        else:
            y = pallas_kernels.quantized_matmul(x.astype(dtype), *arrays, weight.zeros, scale=kind.scale, **options)
        return rows.plus_residual(y * weight.row_scales)

    def grouped_linear(self, rows: Rows, picks: Picks, weight: Array | Quantized, dtype: DTypeLike) -> Array:
        experts = picks.experts.ravel()
        multiply = functools.partial(pallas_kernels.grouped_matmul, count=picks.total, interpret=self.interpret)
        if not isinstance(weight, Quantized):
            return multiply(rows.inputs().astype(weight.dtype), experts, weight)
        arrays = _padded_inputs(rows, weight).astype(dtype), experts, weight.codes, weight.scales, weight.zeros
        y = multiply(*arrays, element=weight.format.element, scale=weight.format.scale)
        return y * weight.row_scales.reshape(picks.total, -1)[experts]

    def split_heads(
        self, qkv: Array, kv_heads: int, turn: Turn, live: Array, dtype: str = "float32"
    ) -> tuple[Array, Array, Array]:
        arrays = qkv, *turn.cosines_and_sines(), turn.query_gain, turn.key_gain
        rounded = dtype if dtype == "bfloat16" else "float32"
        queries, keys, values = pallas_kernels.split_heads(
            *arrays, kv_heads=kv_heads, epsilon=turn.epsilon, dtype=rounded, interpret=self.interpret
        )
        return queries.astype(jnp.float32), keys, values

    def attention(self, tree: TreeInputs, past: PagedInputs, scoring: Scoring) -> Array:
        pool, scales = past.pool if isinstance(past.pool, Scaled) else (past.pool, None)
        keys, values = (as_floats(x).astype(pool.dtype if scales is None else jnp.bfloat16) for x in tree[1:3])
        queries = tree.queries.astype(pool.dtype) if scales is None else tree.queries  # the result takes their type
        arrays = queries, keys, values, tree.mask, pool, past.layer, past.page_table, past.lengths
        return pallas_kernels.paged_tree_attention(
            *arrays, **scoring._asdict(), pool_scales=scales, interpret=self.interpret
        ).astype(jnp.float32)

    def summarize(self, logits: Array, count: int, live: Array) -> tuple[Array, Array]:
        log_total, best = super().summarize(logits, min(count, _MOST_TOP), live)
        while (missing := count - best.shape[1]) > 0:
            others = jnp.maximum(logits, jnp.finfo(logits.dtype).min).at[jnp.arange(len(logits))[:, None], best]
            more = super().summarize(others.set(-jnp.inf), min(missing, _MOST_TOP), live)[1]
            best = jnp.concatenate([best, more], axis=1)
        return log_total, best


def _hopper_matmul() -> Any:
    from pallas_kernels.hopper import hopper_matmul

    return hopper_matmul


def _padded_inputs(rows: Rows, weight: Quantized) -> Array:
    return jnp.pad(rows.inputs(), [(0, 0), (0, weight.format.padded(weight.shape[1]) - weight.shape[1])])
