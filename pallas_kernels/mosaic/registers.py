"""Layouts of arrays in a warpgroup's registers, and the few operations on registers that Pallas lacks.

The interpreter cannot run `inline_mgpu`. So the inline code does next to no arithmetic, and each use stands beside the
equivalent array operation, which the interpreter runs instead.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels.mosaic.target import Target

Layout = Any
Ref = Any

WARPS = 4
LANES = 32


def tiled_layout(tiles: tuple[tuple[int, ...], ...], warp_dims: tuple[Any, ...], lane_dims: tuple[Any, ...]) -> Layout:
    """A `TiledLayout` whose vectors lie along the last axis, in the canonical form that Pallas requires."""
    warp_dims, lane_dims = (tuple(dim for dim in dims if dim != plgpu.Replicated(1)) for dims in (warp_dims, lane_dims))
    layout = mgpu.TiledLayout(plgpu.Tiling(tiles), warp_dims, lane_dims, -1, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


@functools.cache
def by_rows(rows: int, columns: int, vector: int = 4, lanes: int = 16) -> Layout:
    """Returns a layout that spreads each row over up to `lanes` lanes of a warp, in vectors of `vector` neighbours.

    The way that a row is spread does not depend on the number of rows.
    """
    lanes = math.gcd(columns // vector, lanes)
    rows_in_warp = math.gcd(rows, LANES // lanes)
    warps = math.gcd(rows // rows_in_warp, WARPS)
    return tiled_layout(
        ((warps * rows_in_warp, lanes * vector), (rows_in_warp, vector)),
        (plgpu.Replicated(WARPS // warps), -4),
        (plgpu.Replicated(LANES // lanes // rows_in_warp), -2, -3),
    )


@functools.cache
def fragment(dtype: DTypeLike) -> Layout:
    """The tensor cores' layout for a left operand of 64 rows. Each register holds 32 bits of a row."""
    vector = 4 // jnp.dtype(dtype).itemsize
    return tiled_layout(((64, 4 * vector), (16, 4 * vector), (8, 4 * vector), (vector,)), (-7,), (-3, -2))


# For a ref that `inline_mgpu` only reads. JAX 0.11.2 has no way to declare that.
READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()

ACCUMULATOR = plgpu.Layout.WGMMA


def load(ref: Ref, layout: Layout) -> Array:
    """Loads from global memory, or from shared memory where bank conflicts do not matter."""
    return plgpu.layout_cast(plgpu.load(ref, optimized=False), layout)


def store(ref: Ref, x: Array) -> None:
    if hasattr(plgpu, "store"):
        plgpu.store(ref, x, optimized=False)
    else:  # before JAX 0.12, this allows any access pattern
        ref[...] = x


def full(shape: tuple[int, ...], value: float | Array, layout: Layout, dtype: DTypeLike = jnp.float32) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, dtype), layout)


def iota(shape: tuple[int, ...], axis: int, layout: Layout) -> Array:
    return plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, shape, axis), layout)


def spread(x: Array, shape: tuple[int, ...], axis: int, layout: Layout) -> Array:
    """Broadcasts a vector that lies along `axis` of the result."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, [axis]), layout)


def load_spread(ref: Ref, shape: tuple[int, ...], axis: int, layout: Layout) -> Array:
    """Loads a vector, and broadcasts it to the 2-D `shape`, in which it lies along `axis`."""
    return spread(load(ref, layout.reduce(1 - axis)), shape, axis, layout)


def add_up(target: Target, x: Array, axis: int = 1) -> Array:
    """Sums over `axis`, in an order that depends only on the layout.

    The interpreter gets an explicit pairwise sum, as the order of XLA's sum would depend on the other axis's length.
    """
    if not target.interpret:
        return x.sum(axis=axis)
    x = jnp.moveaxis(x, axis, 0)
    while len(x) > 1:
        x = jnp.concatenate([x, jnp.zeros_like(x[: len(x) % 2])])
        x = x[: len(x) // 2] + x[len(x) // 2 :]
    return x[0]


def reinterpret(target: Target, x: Array, dtype: DTypeLike, layout: Layout | None = None) -> Array:
    """`x.view(dtype)` for an array in the `fragment` layout.

    The result is in the `fragment` layout too, or in `layout`, which must order the registers in the same way.
    """
    if target.interpret:
        return x.view(dtype)
    shape = jax.eval_shape(lambda x: x.view(dtype), x).shape
    layout = layout or fragment(jnp.dtype(dtype))

    @plgpu.inline_mgpu(arg_types=(fragment(x.dtype),), return_type=plgpu.ShapeDtypeStruct(shape, dtype, layout))
    def rename(_: Any, x: Any) -> Any:
        kind = ir.VectorType.get((4 // jnp.dtype(dtype).itemsize,), mgpu.utils.dtype_to_ir_type(dtype))
        word = ir.IntegerType.get_signless(32)
        registers = [mgpu.utils.bitcast(mgpu.utils.bitcast(register, word), kind) for register in x.registers.flat]
        return from_registers(registers, shape, dtype, layout)

    return rename(x)


def deinterleave(target: Target, x: Array, count: int) -> list[Array]:
    """`[x[:, i::count] for i in range(count)]`, for an array `by_rows` with vectors of 4. No value changes lanes."""
    if target.interpret or count == 1:
        return [x[:, first::count] for first in range(count)] if count > 1 else [x]
    shape = len(x), x.shape[1] // count
    layout = by_rows(*shape, 4 // count)
    results = [plgpu.ShapeDtypeStruct(shape, x.dtype, layout)] * count

    @plgpu.inline_mgpu(arg_types=(by_rows(*x.shape),), return_type=results)
    def rename(_: Any, whole: Any) -> Any:
        def every_nth(vector: Any, first: int) -> Any:
            return mgpu.utils.vector_concat(
                [mgpu.utils.vector_slice(vector, slice(index, index + 1)) for index in range(first, 4, count)]
            )

        parts = ([every_nth(vector, first) for vector in whole.registers.flat] for first in range(count))
        return [from_registers(part, shape, x.dtype, layout) for part in parts]

    return rename(x)


def and_or(target: Target, words: Array, mask: int, bits: int) -> Array:
    """`words & mask | bits` for a `fragment`, in one instruction.

    With two constants, the compiler would emit two instructions.
    """
    if target.interpret:
        return words & mask | bits
    layout = fragment(words.dtype)
    truth_table = 0xF0 & 0xCC | 0xAA
    ptx = f"lop3.b32 $0, $1, {mask:#x}, {bits:#x}, {truth_table:#x};"

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(words.shape, words.dtype, layout))
    def apply(_: Any, array: Any) -> Any:
        word = ir.IntegerType.get_signless(32)
        registers = [
            mgpu.utils.bitcast(llvm.inline_asm(word, [mgpu.utils.bitcast(register, word)], ptx, "=r,r"), register.type)
            for register in array.registers.flat
        ]
        return from_registers(registers, words.shape, words.dtype, layout)

    return apply(words)


def from_registers(registers: list[Any], shape: tuple[int, ...], dtype: DTypeLike, layout: Layout) -> Any:
    layout = layout.to_mgpu()
    array = np.empty(len(registers), object)
    array[:] = registers
    array = array.reshape(layout.registers_shape(shape))
    return mgpu.FragmentedArray(_registers=array, _layout=layout, _is_signed=mgpu.utils.is_signed(dtype))
