"""Connects the Mosaic GPU kernels of `pallas_kernels` to the `Route` interface."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxinfer.backends.gpu.lowering_cache import call_lowered
from jaxinfer.backends.gpu.operations import MOST_GROUPED_HEADS, kv_output_dtype
from jaxinfer.backends.gpu.xla import GpuRoute, element_of, extra_factors
from jaxinfer.backends.reference.attention import AttentionOptions, PagedInputs, TreeInputs, as_floats
from jaxinfer.backends.reference.delta import DeltaInputs, DeltaStates, DeltaSteps
from jaxinfer.backends.reference.layers import ExpertPicks, LayerNorm, MatmulInput, RopeInputs
from jaxinfer.backends.route import LookupKernels
from jaxinfer.quant.arrays import Quantized, QuantizedKV
from pallas_kernels import Tiles, mosaic


@dataclass(frozen=True)
class MosaicRoute(GpuRoute):
    """Runs each operation that has a Mosaic GPU kernel on that kernel."""

    target: mosaic.Target
    tiles: Tiles
    fp8_terms: int = 0  # FP8 terms of the activations, for FP8 weights; with 0, the weights are upcast instead

    def prepare(self, rows: MatmulInput) -> Array:
        if rows.gain is None:
            return rows.inputs()
        return call_lowered(mosaic.rms_norm, rows.x, rows.gain, epsilon=rows.epsilon, target=self.target)

    def layer_norm(self, x: Array, offset: Array, norm: LayerNorm, epsilon: float, live: Array) -> Array:
        return call_lowered(mosaic.layer_norm, x + offset, norm.gain, norm.bias, epsilon=epsilon, target=self.target)

    def linear(self, rows: MatmulInput, weight: Array) -> Array:
        x, options = self._inputs(rows)
        return call_lowered(mosaic.float_matmul, x, weight, **options, **_epilogue(rows, weight.dtype))

    def quantized_linear(self, rows: MatmulInput, weight: Quantized, dtype: DTypeLike) -> Array:
        x, options = self._inputs(rows)
        weight_arguments = self._quantization_options(weight, dtype)
        epilogue = _epilogue(rows, weight_arguments["dtype"])
        return call_lowered(mosaic.quantized_matmul, x, weight.codes, **weight_arguments, **options, **epilogue)

    def grouped_linear(
        self, rows: MatmulInput, picks: ExpertPicks, weight: Array | Quantized, dtype: DTypeLike
    ) -> Array:
        x, options = self._inputs(rows)
        if isinstance(weight, Quantized):
            options = options | self._quantization_options(weight, dtype)
            weight = weight.codes
        return call_lowered(mosaic.grouped_matmul, x, picks.experts.ravel(), weight, count=picks.num_experts, **options)

    def _inputs(self, rows: MatmulInput) -> tuple[Array, dict[str, Any]]:
        """Returns a matmul's x and its options. A gated activation is applied here, and a norm inside the kernel."""
        options = {"gain": rows.gain, "epsilon": rows.epsilon, "tiles": self.tiles, "target": self.target}
        return rows.inputs() if rows.gain is None else rows.x, options

    def _quantization_options(self, weight: Quantized, dtype: DTypeLike) -> dict[str, Any]:
        """Returns the keyword arguments that describe a quantized weight to a matmul kernel."""
        return {
            "scales": weight.scales,
            "zeros": weight.zeros,
            "extra": extra_factors(weight),
            "row_scales": weight.row_scales,
            "element": element_of(weight),
            "scale": weight.format.scale,
            "dtype": "float32" if jnp.dtype(dtype) == jnp.float32 else "bfloat16",  # codes never unpack to float16
            "fp8_terms": self.fp8_terms,
        }

    def split_heads(
        self, qkv: Array, kv_heads: int, rope_inputs: RopeInputs, live: Array, dtype: str = "float32"
    ) -> tuple[Array, Array, Array]:
        arrays = qkv, *rope_inputs.cosines_and_sines(), rope_inputs.query_gain, rope_inputs.key_gain
        types = {"dtype": kv_output_dtype(dtype), "query_dtype": "float32"}
        options = {"kv_heads": kv_heads, "epsilon": rope_inputs.epsilon, "target": self.target}
        return call_lowered(mosaic.split_heads, *arrays, **options, **types)

    def attention(self, tree: TreeInputs, past: PagedInputs, scoring: AttentionOptions) -> Array:
        pool, scales = past.pool if isinstance(past.pool, QuantizedKV) else (past.pool, None)
        keys, values = (as_floats(x).astype(pool.dtype if scales is None else jnp.bfloat16) for x in tree[1:3])
        layer = past.layer
        splits = None
        if self.target.interpret:  # the interpreter copies all of its inputs, and runs the programs one by one
            pool, scales = jax.tree.map(lambda array: array[past.layer][None], (pool, scales))
            layer = jnp.int32(0)
            splits = 2
        arrays = keys, values, tree.mask, pool, layer, past.page_table, past.lengths
        options = {**scoring._asdict(), "pool_scales": scales, "target": self.target, "splits": splits}
        # DeepSeek has more heads than the kernel takes for one KV head, and they all read the same latents.
        launches = -(-tree.queries.shape[2] // (MOST_GROUPED_HEADS * keys.shape[2]))
        parts = jnp.array_split(tree.queries, launches, axis=2) if launches > 1 else [tree.queries]
        outputs = [call_lowered(mosaic.paged_tree_attention, part, *arrays, **options) for part in parts]
        return jnp.concatenate(outputs, axis=2)

    def index_products(self, queries: Array, keys: Array, live: Array) -> Array:
        # A plan for one program never splits the inputs, so the order of a sum does not follow the number of keys.
        unsplit = replace(self, tiles=self.tiles._replace(programs=1))
        return unsplit._index_products_by_experts(queries, keys, live)

    def sequence_attention(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        positions: Array,
        scoring: AttentionOptions,
        *,
        causal: bool,
        dtype: str,
    ) -> Array:
        arrays = queries, keys.astype(dtype), values, positions
        return call_lowered(mosaic.sequence_attention, *arrays, **scoring._asdict(), causal=causal, target=self.target)

    def delta_rule(
        self, tree: DeltaInputs, states: DeltaStates, layer: Array, *, mamba: bool = False
    ) -> tuple[Array, DeltaSteps]:
        strengths, decays = tree.strengths_and_decays(mamba)
        inputs = tree.qkv, strengths, decays, tree.mask, tuple(tree.earlier), states.pool, layer, *states[1:]
        outputs, keys, updates = call_lowered(mosaic.gated_delta_rule, *inputs, mamba=mamba, target=self.target)
        return outputs, DeltaSteps(keys, updates, decays)

    def advance_states(self, states: DeltaStates, steps: DeltaSteps, path: Array) -> Array:
        return call_lowered(mosaic.advance_delta_states, *states, tuple(steps), path, target=self.target)

    def lookup_kernels(self) -> LookupKernels:
        return _KernelCaller(self.target)


@dataclass(frozen=True)
class _KernelCaller:
    target: mosaic.Target

    def __call__(self, kernel: Any, *arrays: Any, **options: Any) -> Any:
        return call_lowered(kernel, *arrays, **options, target=self.target)


def _epilogue(rows: MatmulInput, dtype: DTypeLike) -> dict[str, Any]:
    """Returns the kernel's options for the gated activation and the residual that follow the matmul.

    A gated result is returned in `dtype`: it only feeds another matmul, which would round it to `dtype` anyway.
    """
    result_dtype = jnp.dtype(dtype).name if rows.output_gate else "float32"
    residual = rows.residual
    if residual is not None:
        residual = jnp.broadcast_to(residual, (len(rows.x), residual.shape[1]))
    return {"gate": rows.output_gate, "residual": residual, "result_dtype": result_dtype}
