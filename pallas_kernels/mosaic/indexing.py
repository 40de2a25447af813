"""Loads and stores by arrays of indices, which Pallas lacks. In the interpreter, each access touches the whole ref."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref, vector

from pallas_kernels.mosaic.registers import READ_ONLY, Layout, Ref, from_registers
from pallas_kernels.mosaic.target import Target


def gather(target: Target, ref: Ref, indices: Sequence[Array], layout: Layout) -> Array:
    """`ref[*indices]`, for int32 indices of one shape that are in bounds. Shared memory must be `row_major`."""
    if target.interpret:
        return ref[...][tuple(indices)]
    shape = indices[0].shape
    arg_types = READ_ONLY, *[layout] * len(indices)

    @plgpu.inline_mgpu(arg_types=arg_types, return_type=plgpu.ShapeDtypeStruct(shape, ref.dtype, layout))
    def load(_: Any, memory: Any, *indices: Any) -> Any:
        registers = []
        for elements in _by_register(indices):
            values = [memref.load(memory, _as_index(element)) for element in elements]
            registers.append(vector.from_elements(ir.VectorType.get((len(values),), values[0].type), values))
        return from_registers(registers, shape, ref.dtype, layout)

    return load(ref, *indices)


def scatter(
    target: Target, ref: Ref, indices: Sequence[Array], x: Array, layout: Layout, where: Array | None = None
) -> None:
    """`ref[*indices] = x`, for the elements that `where` marks. Their indices must be distinct and in bounds."""
    if target.interpret:
        first = indices[0] if where is None else jnp.where(where, indices[0], ref.shape[0])
        ref[...] = ref[...].at[first, *indices[1:]].set(x, mode="drop")
        return
    arrays = [x, *indices] if where is None else [x, *indices, where]

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), *[layout] * len(arrays)))
    def store(_: Any, memory: Any, *arrays: Any) -> None:
        for elements in _by_register(arrays):
            for value, *rest in elements:
                with contextlib.nullcontext() if where is None else mgpu.when(rest[-1]):
                    memref.store(value, memory, _as_index(rest[: len(indices)]))

    store(ref, *arrays)


def _by_register(arrays: Sequence[Any]) -> Iterator[list[list[Any]]]:
    """Yields a list for each register of the arrays' common layout. Entry [i][j] is element i of array j's register."""
    for registers in zip(*(array.registers.flat for array in arrays), strict=True):
        [count] = ir.VectorType(registers[0].type).shape
        yield [[vector.extract(register, [], [index]) for register in registers] for index in range(count)]


def _as_index(integers: Sequence[Any]) -> list[Any]:
    return [arith.index_castui(ir.IndexType.get(), integer) for integer in integers]
