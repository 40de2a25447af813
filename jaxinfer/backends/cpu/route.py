"""Calls the C++ kernels through `jax.ffi`."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jaxinfer.backends.cpu.build import InstructionSet, build_library, kernel_names
from jaxinfer.backends.cpu.compiler import BuildError
from jaxinfer.backends.reference.attention import UNLIMITED, AttentionOptions, PagedInputs, TreeInputs, codes_or_array
from jaxinfer.backends.reference.delta import DeltaInputs, DeltaStates, DeltaSteps
from jaxinfer.backends.reference.layers import ExpertPicks, LayerNorm, MatmulInput, RopeInputs
from jaxinfer.backends.reference.lora import Factors, PackedFactors
from jaxinfer.backends.reference.sampling import RunPlan, SamplingRule
from jaxinfer.backends.reference.sparse import Selection
from jaxinfer.backends.route import Route
from jaxinfer.backends.traits import RouteTraits
from jaxinfer.host import usable_cpus
from jaxinfer.memory import host_buffer
from jaxinfer.quant.arrays import Quantized, QuantizedKV
from jaxinfer.quant.formats import Format
from jaxinfer.quant.planes import table_of

_TILE = 16  # outputs of a quantized weight that are stored together
_LOADING = threading.Lock()
_FREE_ROWS = {"avx512": 8, "avx2": 5, "neon": 4}


@functools.cache
def load_kernels(isa: InstructionSet) -> None:
    """Builds and loads the library, and registers every kernel with XLA.

    All the kernels are registered at once, because a compiled program from the disk cache may call any of them.
    """
    _register(isa, _open_library(isa), kernel_names())


@functools.cache
def _load_planes_kernel(isa: InstructionSet) -> None:
    """The same for the matmul by weights in planes, which only GGUF files need, and which is slow to compile."""
    library = _open_library(isa, for_planes=True)
    library.jaxinfer_use_helpers(_open_library(isa).jaxinfer_helpers())
    _register(isa, library, ["planes_linear"])


@functools.cache
def _open_library(isa: InstructionSet, *, for_planes: bool = False) -> ctypes.CDLL:
    path = build_library(isa, for_planes=for_planes)
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"cannot load the kernels ({error}); delete {path}, or set XDG_CACHE_HOME or CXX") from error
    library.jaxinfer_limit_threads(usable_cpus())
    library.jaxinfer_helpers.restype = ctypes.POINTER(ctypes.c_char)
    return library


def _register(isa: InstructionSet, library: ctypes.CDLL, kernels: Sequence[str]) -> None:
    for kernel in kernels:
        handler = jax.ffi.pycapsule(getattr(library, f"jaxinfer_{kernel}"))
        jax.ffi.register_ffi_target(_target(isa, kernel), handler, platform="cpu")


def _target(isa: InstructionSet, kernel: str) -> str:
    return f"jaxinfer.{isa.name}.{kernel}"


def _floats(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.float32)


def _optional(array: Any, dtype: DTypeLike = jnp.float32) -> Array:
    """Replaces None with an empty array, which the kernels read as an absent argument.

    The array is a JAX array: inside `shard_map`, an empty NumPy constant would crash JAX 0.11.2's compiler.
    """
    return jnp.zeros(0, dtype) if array is None else array


def _inputs(rows: MatmulInput) -> tuple[Array, ...]:
    """Returns x, the norm's gain and the gated activation's parameters, as the kernels take them."""
    assert rows.scales is None, "only a matmul takes them"
    return rows.x, _optional(rows.gain), _optional(rows.gate and np.array(rows.gate, np.float32))


def _keys_and_values(tree: TreeInputs, past: PagedInputs) -> list[Array]:
    """The tree's keys, its values and the pool, each followed by its scales."""
    stored_type = codes_or_array(past.pool).dtype
    stored = tree.keys, tree.values, past.pool
    return list(chain(*(x if isinstance(x, QuantizedKV) else (x.view(stored_type), _optional(None)) for x in stored)))


def _to_tiles(array: np.ndarray) -> np.ndarray:
    """[outputs, ...] -> [tiles, ..., 16], padded with zeros."""
    if padding := -len(array) % _TILE:
        array = np.pad(array, [(0, padding)] + [(0, 0)] * (array.ndim - 1))
    return np.moveaxis(array.reshape(-1, _TILE, *array.shape[1:]), 1, -1)


def _word_type(kind: Format) -> Any:
    """The kernels read this much of a column's codes at once."""
    return np.uint16 if kind.element == "e4m3" else np.uint32


def _code_bias(kind: Format) -> Any:
    """XORed into a word, it adds 128 to each int8, as the kernels multiply unsigned bytes."""
    return _word_type(kind)(0x80808080 if kind.element == "int8" else 0)


def _biased_table(kind: Format) -> np.ndarray | None:
    return table_of(kind.planes.table).view(np.uint8) ^ 128 if kind.planes and kind.planes.table else None


@dataclass(frozen=True)
class NativeRoute(Route):
    """The back end for CPUs. Its kernels are batch invariant: a row's bits never depend on the other rows."""

    isa: InstructionSet

    @property
    def name(self) -> str:
        return f"native-{self.isa.name}"

    @property
    def traits(self) -> RouteTraits:
        free_rows = _FREE_ROWS.get(self.isa.name.partition("-")[0], 1)
        return RouteTraits(free_rows=free_rows, skips_dead_rows=True, prefill_chunks=(32, 128), encoder_passes=(512,))

    @property
    def is_batch_invariant(self) -> bool:
        return True

    def _kernel(self, name: str, results: Any, **options: Any) -> Callable[..., Any]:
        load_kernels(self.isa)
        return jax.ffi.ffi_call(_target(self.isa, name), results, vmap_method="sequential", **options)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self._kernel("zeros", ShapeDtypeStruct(shape, dtype))()

    def prepare(self, rows: MatmulInput) -> Array:
        kernel = self._kernel("prepare", _floats(len(rows.x), rows.x.shape[1] // (2 if rows.gate else 1)))
        return kernel(*_inputs(rows), rows.live, epsilon=np.float32(rows.epsilon))

    def layer_norm(self, x: Array, offset: Array, norm: LayerNorm, epsilon: float, live: Array) -> Array:
        return self._kernel("layer_norm", _floats(*x.shape))(x, offset, *norm, live, epsilon=np.float32(epsilon))

    def activate(self, x: Array, bias: Array, activation: str, live: Array) -> Array:
        return self._kernel("activate", _floats(*x.shape))(x, bias, live, activation=activation)

    def segment_sum(self, x: Array, segments: Array, count: int) -> Array:
        return self._kernel("segment_sum", _floats(count, x.shape[1]))(x, segments)

    def _matmul(self, rows: MatmulInput, wanted: Array, weight: Array | Quantized, experts: int = 1) -> Array:
        """Calls the float or the quantized matmul. `wanted` is the mask of live rows, or the expert of each row."""
        result = _floats(len(wanted), weight.shape[0] // experts)
        if rows.in_encoder:  # it has no norm, so the kernel takes the scales in the gain's place
            rows = rows._replace(gain=rows.scales, scales=None)
        arguments = *_inputs(rows), wanted, _optional(rows.residual)
        attributes = {"epsilon": np.float32(rows.epsilon), "experts": np.int64(experts), "in_encoder": rows.in_encoder}
        if not isinstance(weight, Quantized):
            return self._kernel("linear", result)(*arguments, weight, **attributes)
        optional_arrays: tuple[Any, ...] = weight.zeros, weight.minimums, weight.block_scales, weight.block_minimums
        optional_arrays += (_biased_table(weight.format),)
        arrays = (
            weight.codes,
            weight.scales,
            *(_optional(array, jnp.uint8) for array in optional_arrays),
            weight.row_scales,
        )
        if weight.format.planes:
            _load_planes_kernel(self.isa)
        kernel = self._kernel("planes_linear" if weight.format.planes else "quantized_linear", result)
        return kernel(*arguments, *arrays, layout=weight.format.layout, **attributes)

    def linear(self, rows: MatmulInput, weight: Array) -> Array:
        return self._matmul(rows, rows.live, weight)

    def take_rows(self, table: Array, rows: Array) -> Array:
        """Gathers rows with a kernel, because XLA would first convert all of a bfloat16 table to float32."""
        taken = ShapeDtypeStruct((len(rows), table.shape[1]), table.dtype)
        return self._kernel("take_rows", taken)(table, rows.astype(jnp.int32))

    def pack(self, weight: Quantized) -> Quantized:
        """Packs into tiles (kernels/tile.h). Codes become [tiles, words, 16, bytes], the rest [tiles, ..., 16]."""
        kind = weight.format
        if kind.planes:
            with _LOADING:  # weights are packed in several threads
                _load_planes_kernel(self.isa)  # now, as a program from the disk cache is never traced
        by_output = weight.codes.T if kind.planes else weight.codes.view(_word_type(kind))
        words = _to_tiles(by_output)
        codes = np.bitwise_xor(words, _code_bias(kind), out=host_buffer(words.shape, words.dtype))
        return replace(
            weight.with_arrays(_to_tiles, lambda array: _to_tiles(array.T)), codes=codes[..., None].view(np.uint8)
        )

    def unpack(self, weight: Quantized) -> Quantized:
        def in_rows(tiles: np.ndarray) -> np.ndarray:
            return np.ascontiguousarray(np.moveaxis(tiles, -1, 1)).reshape(-1, *tiles.shape[1:-1])[: weight.shape[0]]

        kind = weight.format
        words = weight.codes.view(_word_type(kind))[..., 0] ^ _code_bias(kind)
        unpacked = replace(weight, codes=words).with_arrays(in_rows, lambda array: in_rows(array).T)
        return unpacked if kind.planes else replace(unpacked, codes=unpacked.codes.view(np.uint8))

    def select_rows(self, weight: Quantized, rows: Array) -> Quantized:
        tile, column = jnp.divmod(rows, _TILE)
        kind = weight.format
        codes = weight.codes[tile, :, column].reshape(len(rows), -1)
        codes = codes.view(jnp.uint32).T if kind.planes else codes ^ _code_bias(kind).astype(np.uint8)
        factors = {name: array[tile, :, column].T for name, array in weight.column_arrays.items() if name != "codes"}
        row_scales = weight.row_scales[tile, column]
        return replace(weight, **factors, codes=codes, row_scales=row_scales, shape=(len(rows), weight.shape[1]))

    def quantized_linear(self, rows: MatmulInput, weight: Quantized, dtype: DTypeLike) -> Array:
        return self._matmul(rows, rows.live, weight)

    def pick_experts(self, logits: Array, picks: int, normalized: bool, live: Array) -> ExpertPicks:
        results = ShapeDtypeStruct((len(logits), picks), jnp.int32), _floats(len(logits), picks)
        experts, weights = self._kernel("pick_experts", results)(logits, live, normalized=normalized)
        return ExpertPicks(experts, weights, logits.shape[1])

    def grouped_linear(
        self, rows: MatmulInput, picks: ExpertPicks, weight: Array | Quantized, dtype: DTypeLike
    ) -> Array:
        return self._matmul(rows, picks.experts.ravel(), weight, picks.num_experts)

    def mix_experts(self, outputs: Array, picks: ExpertPicks, start: Array) -> Array:
        return self._kernel("mix_experts", _floats(*start.shape))(outputs, picks.experts, picks.weights, start)

    def pack_factors(self, factors: Factors, spans: np.ndarray, segment_ends: np.ndarray) -> PackedFactors:
        return PackedFactors(factors.a, factors.b.swapaxes(1, 2), spans, segment_ends)

    def add_lora(self, y: Array, rows: MatmulInput, factors: Factors | PackedFactors, indices: Array | None) -> Array:
        if indices is None or isinstance(factors, Factors):
            return super().add_lora(y, rows, factors, indices)
        kernel = self._kernel("add_lora", _floats(*y.shape), input_output_aliases={0: 0})
        return kernel(y, *_inputs(rows), jnp.where(rows.live, indices, -1), *factors, epsilon=np.float32(rows.epsilon))

    def split_heads(
        self, qkv: Array, kv_heads: int, rope_inputs: RopeInputs, live: Array, dtype: str = "float32"
    ) -> tuple[Array, Array, Array]:
        rows, heads, size = qkv.shape
        stored = ShapeDtypeStruct((rows, kv_heads, size), dtype if dtype == "uint16" else jnp.float32)
        results = _floats(rows, heads - 2 * kv_heads, size), stored, stored
        gains = map(_optional, (rope_inputs.query_gain, rope_inputs.key_gain))
        arguments = qkv, live, rope_inputs.positions, rope_inputs.frequencies, *gains
        kernel = self._kernel("split_heads", results)
        return kernel(*arguments, magnitude=np.float32(rope_inputs.magnitude), epsilon=np.float32(rope_inputs.epsilon))

    def attention(self, tree: TreeInputs, past: PagedInputs, scoring: AttentionOptions) -> Array:
        arguments = tree.queries, tree.mask, *_keys_and_values(tree, past), *past[1:], _optional(scoring.sinks)
        kernel = self._kernel("attention", _floats(*tree.queries.shape))
        return kernel(*arguments, scale=np.float32(scoring.scale), window=np.int64(scoring.window or UNLIMITED))

    def index_products(self, queries: Array, keys: Array, live: Array) -> Array:
        return self._index_products_by_experts(queries, keys, live)

    def sparse_attention(self, tree: TreeInputs, past: PagedInputs, selection: Selection, scale: float) -> Array:
        kernel = self._kernel("sparse_attention", _floats(*tree.queries.shape))
        return kernel(tree.queries, *_keys_and_values(tree, past), past.layer, *selection, scale=np.float32(scale))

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
        return self._attend_over_sequences(queries.shape, (queries, keys, values, positions), scoring, causal)

    def stacked_attention(self, qkv: Array, positions: Array, scoring: AttentionOptions, dtype: str) -> Array:
        batch, length, all_heads, size = qkv.shape
        arrays = qkv, _optional(None), _optional(None), positions
        return self._attend_over_sequences((batch, length, all_heads // 3, size), arrays, scoring, False)

    def _attend_over_sequences(
        self, shape: tuple[int, ...], arrays: tuple[Array, ...], scoring: AttentionOptions, causal: bool
    ) -> Array:
        kernel = self._kernel("sequence_attention", _floats(*shape))
        options = {"scale": np.float32(scoring.scale), "window": np.int64(scoring.window or UNLIMITED)}
        return kernel(*arrays, _optional(scoring.sinks), **options, causal=causal)

    def write_pages(self, pool: Array, entries: Array, addresses: Array) -> Array:
        written = ShapeDtypeStruct(pool.shape, pool.dtype)
        return self._kernel("write_pages", written, input_output_aliases={0: 0})(pool, entries, addresses)

    def convolve(self, inputs: Array, taps: Array, weights: Array, live: Array) -> Array:
        return self._kernel("convolve", _floats(*live.shape, inputs.shape[-1]))(inputs, taps, live, weights)

    def delta_rule(
        self, tree: DeltaInputs, states: DeltaStates, layer: Array, *, mamba: bool = False
    ) -> tuple[Array, DeltaSteps]:
        keys, updates, decays = (_floats(*tree.qkv.shape[:2], *part.shape[2:]) for part in tree.earlier)
        kernel = self._kernel("delta_rule", (updates, keys, updates, decays))
        outputs, *steps = kernel(*jax.tree.leaves(tree), *states, layer, mamba=mamba)
        return outputs, DeltaSteps(*steps)

    def advance_states(self, states: DeltaStates, steps: DeltaSteps, path: Array) -> Array:
        kernel = self._kernel("advance_states", _floats(*states.pool.shape), input_output_aliases={0: 0})
        return kernel(*states, *(part.reshape(-1, *part.shape[2:]) for part in steps), path)

    def sample(
        self,
        logits: Array,
        rule: SamplingRule,
        positions: Array,
        live: Array,
        plan: RunPlan | None = None,
        masks: Array | None = None,
    ) -> Array:
        masks = jnp.zeros((*live.shape, 0), jnp.uint32) if masks is None else masks
        return self._kernel("sample", ShapeDtypeStruct(live.shape, jnp.int32))(logits, live, positions, *rule, masks)

    def summarize(self, logits: Array, count: int, live: Array) -> tuple[Array, Array]:
        results = _floats(len(logits)), ShapeDtypeStruct((len(logits), count), jnp.int32)
        return self._kernel("summarize", results)(logits, live)
