"""The CPU route: C++ kernels behind `jax.ffi`. A row's bits never depend on the rows beside it."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jaxinfer.ops.attention import PagedInputs, TreeInputs
from jaxinfer.ops.cpu.build import BuildError, InstructionSet, build_library
from jaxinfer.ops.route import INT8_GROUP, Route
from jaxinfer.ops.rows import Rows
from jaxinfer.ops.sampling import SamplingRule

_TILE = 16  # columns of an int8 weight that are stored together


@functools.cache
def load_library(isa: InstructionSet) -> ctypes.CDLL:
    path = build_library(isa)
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"cannot load the kernels ({error}); delete {path}, or set XDG_CACHE_HOME or CXX") from error


@functools.cache
def _register(isa: InstructionSet, kernel: str) -> str:
    target = f"jaxinfer.{isa.name}.{kernel}"
    handler = getattr(load_library(isa), f"jaxinfer_{kernel}")
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform="cpu")
    return target


def _floats(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.float32)


@dataclass(frozen=True)
class NativeRoute(Route):
    isa: InstructionSet

    @property
    def name(self) -> str:
        return f"native-{self.isa.name}"

    @property
    def free_rows(self) -> int:
        return 8 if "avx512vnni" in self.isa.features else 5 if "avx2" in self.isa.features else 1

    @property
    def skips_dead_rows(self) -> bool:
        return True

    @property
    def prefill_chunks(self) -> tuple[int, ...]:
        return (32, 128)

    def pool_dtype(self, dtype: str) -> str:
        return dtype

    def _kernel(self, name: str, results: Any, **options: Any) -> Callable[..., Any]:
        return jax.ffi.ffi_call(_register(self.isa, name), results, vmap_method="sequential", **options)

    def _matmul(self, name: str, rows: Rows, outputs: int, *weight: Array) -> Array:
        gain, residual = (np.zeros(0, np.float32) if x is None else x for x in (rows.gain, rows.residual))
        kernel = self._kernel(name, _floats(len(rows.x), outputs))
        return kernel(rows.x, rows.live, gain, residual, *weight, epsilon=np.float32(rows.epsilon), gated=rows.gated)

    def linear(self, rows: Rows, weight: Array) -> Array:
        return self._matmul("linear", rows, len(weight), weight)

    def pack_int8(self, values: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Makes bytes [tiles, inputs / 4, 16, 4] that hold value + 128, and scales [tiles, groups, 16]."""
        if padding := -len(values) % _TILE:
            values, scales = np.pad(values, [(0, padding), (0, 0)]), np.pad(scales, [(0, 0), (0, padding)])
        tiles = len(values) // _TILE
        fours = values.view(np.uint32).reshape(tiles, _TILE, -1).transpose(0, 2, 1)
        packed = np.bitwise_xor(fours, np.uint32(0x80808080), order="C")
        return packed[..., None].view(np.uint8), scales.reshape(-1, tiles, _TILE).transpose(1, 0, 2)

    def int8_rows(self, values: Array, scales: Array, rows: Array) -> Array:
        tile, column = jnp.divmod(rows, _TILE)
        integers = values[tile, :, column].reshape(len(rows), -1).astype(jnp.float32) - 128
        return integers * jnp.repeat(scales[tile, :, column].astype(jnp.float32), INT8_GROUP, axis=1)

    def int8_linear(self, rows: Rows, values: Array, scales: Array, shape: tuple[int, int], dtype: DTypeLike) -> Array:
        return self._matmul("int8_linear", rows, shape[0], values, scales)

    def split_heads(
        self, qkv: Array, kv_heads: int, positions: Array, frequencies: Array, live: Array
    ) -> tuple[Array, Array, Array]:
        rows, heads, size = qkv.shape
        results = tuple(_floats(rows, count, size) for count in (heads - 2 * kv_heads, kv_heads, kv_heads))
        return self._kernel("split_heads", results)(qkv, live, positions, frequencies)

    def attention(self, tree: TreeInputs, past: PagedInputs, scale: float) -> Array:
        return self._kernel("attention", _floats(*tree.queries.shape))(*tree, *past, scale=np.float32(scale))

    def write_pages(self, pool: Array, entries: Array, slots: Array) -> Array:
        written = ShapeDtypeStruct(pool.shape, pool.dtype)
        return self._kernel("write_pages", written, input_output_aliases={0: 0})(pool, entries, slots)

    def sample(self, logits: Array, rule: SamplingRule, positions: Array, live: Array) -> Array:
        return self._kernel("sample", ShapeDtypeStruct(live.shape, jnp.int32))(logits, live, positions, *rule)

    def summarize(self, logits: Array, count: int, live: Array) -> tuple[Array, Array]:
        results = _floats(len(logits)), ShapeDtypeStruct((len(logits), count), jnp.int32)
        return self._kernel("summarize", results)(logits, live)
