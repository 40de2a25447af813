"""Each operation that has a Mosaic GPU kernel, on that kernel."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxinfer.backends.gpu.lowering_cache import call_lowered
from jaxinfer.backends.gpu.operations import rounded_keys
from jaxinfer.backends.gpu.xla import GpuRoute
from jaxinfer.ops.attention import PagedInputs, Scoring, TreeInputs, as_floats
from jaxinfer.ops.delta import DeltaInputs, States, Steps
from jaxinfer.ops.experts import Picks
from jaxinfer.ops.heads import Turn
from jaxinfer.ops.quantized import Quantized, Scaled
from jaxinfer.ops.rows import Rows
from pallas_kernels import Tiles, mosaic


@dataclass(frozen=True)
class MosaicRoute(GpuRoute):
    target: mosaic.Target
    tiles: Tiles
    fp8_terms: int = 0  # of the activations that meet FP8 weights; with 0, those are widened

    def prepare(self, rows: Rows) -> Array:
        if rows.gain is None:
            return rows.inputs()
        return call_lowered(mosaic.rms_norm, rows.x, rows.gain, epsilon=rows.epsilon, target=self.target)

    def linear(self, rows: Rows, weight: Array) -> Array:
        x, options = self._inputs(rows)
        return call_lowered(mosaic.float_matmul, x, weight, **options, **_epilogue(rows, weight.dtype))

    def quantized_linear(self, rows: Rows, weight: Quantized, dtype: DTypeLike) -> Array:
        (x, options), stored = self._inputs(rows), self._stored(weight, dtype)
        return call_lowered(
            mosaic.quantized_matmul, x, weight.codes, **stored, **options, **_epilogue(rows, stored["dtype"])
        )

    def grouped_linear(self, rows: Rows, picks: Picks, weight: Array | Quantized, dtype: DTypeLike) -> Array:
        x, options = self._inputs(rows)
        if isinstance(weight, Quantized):
            weight, options = weight.codes, options | self._stored(weight, dtype)
        return call_lowered(mosaic.grouped_matmul, x, picks.experts.ravel(), weight, count=picks.total, **options)

    def _inputs(self, rows: Rows) -> tuple[Array, dict[str, Any]]:
        options = {"gain": rows.gain, "epsilon": rows.epsilon, "tiles": self.tiles, "target": self.target}
        return rows.inputs() if rows.gate else rows.x, options

    def _stored(self, weight: Quantized, dtype: DTypeLike) -> dict[str, Any]:
        return {
            "scales": weight.scales,
            "zeros": weight.zeros,
            "row_scales": weight.row_scales,
            "element": weight.format.element,
            "scale": weight.format.scale,
            "dtype": "float32" if dtype == jnp.float32 else "bfloat16",  # codes unpack to that, and not to float16
            "fp8_terms": self.fp8_terms,
        }

    def split_heads(
        self, qkv: Array, kv_heads: int, turn: Turn, live: Array, dtype: str = "float32"
    ) -> tuple[Array, Array, Array]:
        arrays = qkv, *turn.cosines_and_sines(), turn.query_gain, turn.key_gain
        types = {"dtype": rounded_keys(dtype), "query_dtype": "float32"}
        return call_lowered(
            mosaic.split_heads, *arrays, kv_heads=kv_heads, epsilon=turn.epsilon, target=self.target, **types
        )

    def attention(self, tree: TreeInputs, past: PagedInputs, scoring: Scoring) -> Array:
        pool, scales = past.pool if isinstance(past.pool, Scaled) else (past.pool, None)
        keys, values = (as_floats(x).astype(pool.dtype if scales is None else jnp.bfloat16) for x in tree[1:3])
        arrays = tree.queries, keys, values, tree.mask, pool, past.layer, past.page_table, past.lengths
        splits = 2 if self.target.interpret else None  # it takes its programs one by one
        return call_lowered(
            mosaic.paged_tree_attention,
            *arrays,
            **scoring._asdict(),
            pool_scales=scales,
            target=self.target,
            splits=splits,
        )

    def delta_rule(self, tree: DeltaInputs, states: States, layer: Array) -> tuple[Array, Steps]:
        heads = len(tree.log_speeds)
        strengths = jax.nn.sigmoid(tree.rates[..., :heads])
        decays = -jnp.exp(tree.log_speeds) * jax.nn.softplus(tree.rates[..., heads:] + tree.rate_bias)
        inputs = tree.qkv, strengths, decays, tree.mask, tuple(tree.earlier), states.pool, layer, *states[1:]
        outputs, keys, updates = call_lowered(mosaic.gated_delta_rule, *inputs, target=self.target)
        return outputs, Steps(keys, updates, decays)

    def advance_states(self, states: States, steps: Steps, path: Array) -> Array:
        return call_lowered(mosaic.advance_delta_states, *states, tuple(steps), path, target=self.target)


def _epilogue(rows: Rows, dtype: DTypeLike) -> dict[str, Any]:
    """A gate's result goes only to a matmul, which would round it to `dtype` anyway."""
    result_dtype = jnp.dtype(dtype).name if rows.output_gate else "float32"
    return {"gate": rows.output_gate, "residual": rows.residual, "result_dtype": result_dtype}
