"""Copies from global to shared memory on cards with no TMA. Mosaic's own `cp.async` takes only large, tiled blocks."""

import itertools
from typing import Any

import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm

from pallas_kernels.mosaic.registers import LANES, READ_ONLY, WARPS, Ref
from pallas_kernels.mosaic.shared_memory import TILE_ROWS, swizzle_transforms

_CHUNK = 16  # bytes that a thread copies at once
_THREADS = WARPS * LANES


def start_copy(source: Ref, destination: Ref, swizzle: int | None) -> None:
    """Copies [rows, columns] to the first rows of the destination, which is row-major if it has no swizzle."""
    rows, columns = source.shape
    itemsize = jnp.dtype(source.dtype).itemsize
    row_bytes = columns * itemsize
    width = swizzle or row_bytes  # of a tile
    rows_at_once = _THREADS * _CHUNK // width
    transforms = swizzle_transforms(swizzle, source.dtype) if swizzle else ()

    @plgpu.inline_mgpu(arg_types=(READ_ONLY, plgpu.RefType(transforms)))
    def copy(_: Any, source: Any, destination: Any) -> None:
        row_stride = ir.MemRefType(source.type).get_strides_and_offset()[0][0] * itemsize
        source = llvm.addrspacecast(llvm.PointerType.get(address_space=1), mgpu.utils.memref_ptr(source))

        # A thread's first chunk. The thread's other chunks are at constant offsets, so they take no further registers.
        offset = _unsigned(mgpu.utils.thread_idx()) % _THREADS * _CHUNK
        row = offset // width
        column = offset % width
        place = row // TILE_ROWS * (TILE_ROWS * row_bytes) + row % TILE_ROWS * width + column
        if swizzle:
            place ^= offset // 128 % (swizzle // _CHUNK) * _CHUNK
        first_source = _apply_step(source, row * row_stride + column)
        first_place = _apply_step(mgpu.utils.memref_ptr(destination), place)

        for first_row, first_column in itertools.product(range(0, rows, rows_at_once), range(0, row_bytes, width)):
            guard = "@$2" if first_row + rows_at_once > rows else ""
            into = f"[$0+{first_row * row_bytes + first_column * TILE_ROWS}]"
            out_of = f"[$1+{first_row * row_stride + first_column}]"
            operands = [first_place, first_source, _value(row < rows - first_row)]
            ptx = f"{guard} cp.async.cg.shared.global {into}, {out_of}, {_CHUNK};"
            llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, ptx, "r,l,b,~{memory}", has_side_effects=True)

    copy(source, destination)


def commit_copies() -> None:
    """Commits the copies started so far as one group, which may be empty. `plgpu.wait_gmem_to_smem` counts groups."""

    @plgpu.inline_mgpu()
    def commit(_: Any) -> None:
        nvvm.cp_async_commit_group()

    commit()


def _unsigned(value: Any) -> Any:
    """Wraps an integer of MLIR's, to give it Python's operators."""
    return mgpu.FragmentedArray.splat(value, (), is_signed=False)


def _value(wrapped: Any) -> Any:
    """Unwraps a result of `_unsigned` to its MLIR value."""
    return wrapped.registers.item()


def _apply_step(pointer: Any, offset: Any) -> Any:
    """Returns `pointer` plus `offset` bytes."""
    offset_i64 = arith.extui(ir.IntegerType.get_signless(64), _value(offset))
    return mgpu.utils.getelementptr(pointer, [offset_i64], ir.IntegerType.get_signless(8))
