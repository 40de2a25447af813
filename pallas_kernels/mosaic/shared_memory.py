"""Layouts of scratch in shared memory, and the barriers and fences that order accesses to memory.

Every scratch buffer states its layout. If Mosaic infers a layout, a slice can be swizzled differently from the whole.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import gpu, llvm

from pallas_kernels.mosaic.target import Target

TILE_ROWS = 8  # of a swizzled tile


def swizzle_for(columns: int, dtype: DTypeLike) -> int:
    """Returns the bytes in a row of a swizzled tile: the largest of 128, 64 and 32 that divides the array's row."""
    swizzle = math.gcd(columns * jnp.dtype(dtype).itemsize, 128)
    if swizzle < 32:
        raise ValueError(f"rows of {columns} {jnp.dtype(dtype).name} cannot be swizzled")
    return swizzle


def swizzle_transforms(swizzle: int, dtype: DTypeLike) -> tuple[Any, ...]:
    return plgpu.TilingTransform((TILE_ROWS, swizzle // jnp.dtype(dtype).itemsize)), plgpu.SwizzleTransform(swizzle)


def swizzled(shape: tuple[int, ...], dtype: DTypeLike, swizzle: int | None = None) -> Any:
    """Declares shared memory that the tensor cores read with no bank conflicts."""
    return plgpu.SMEM(shape, dtype, transforms=swizzle_transforms(swizzle or swizzle_for(shape[-1], dtype), dtype))


def row_major(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Declares shared memory with no tiles and no swizzle. `gather` and `scatter` make Mosaic keep that layout."""
    return plgpu.SMEM(shape, dtype)


def publish_shared(target: Target) -> None:
    """Orders the warpgroup's accesses to shared memory so far before later copies and `wgmma`s."""
    if target.has_tma:
        plgpu.commit_smem()
    else:  # `commit_smem` aborts the compiler for older cards, which need only a barrier
        block_barrier(target)


def block_barrier(target: Target) -> None:
    """Waits for all the threads of the program.

    Does nothing in the interpreter, which runs a warpgroup as one thread and has no such barrier.
    """

    @plgpu.inline_mgpu()
    def barrier(_: Any) -> None:
        gpu.barrier()

    if not target.interpret:
        barrier()


def cluster_fence(target: Target) -> None:
    """Orders memory accesses between a cluster's programs. A cluster's barrier orders them only within a program."""

    @plgpu.inline_mgpu()
    def fence(_: Any) -> None:
        llvm.inline_asm(ir.Type.parse("!llvm.void"), [], "fence.acq_rel.cluster;", "~{memory}", has_side_effects=True)

    if not target.interpret:
        fence()
