"""Matmuls whose quantized weights are unpacked in registers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from pallas_kernels._common import TARGET_PROGRAMS, block_size, check_addressable, dot, pad_to_blocks, widen

_MIN_STEPS_PER_SPLIT = 4  # fewer would leave the load pipeline nothing to overlap
_SMALLEST_STEP = 64  # inputs
_CODES_PER_BYTE = {"int8": 1, "e4m3": 1, "int4": 2, "e2m1": 2}
_SCALE_DTYPES = {"float16": "float16", "uint8": "uint8", "e4m3": "uint8", "e8m0": "uint8"}

# (step, which of the block's outputs exist, the block's part of each array) -> float32 [outputs, rows]
_Step = Callable[..., Array]


@functools.partial(jax.jit, static_argnames=["element", "scale", "interpret"])
def quantized_matmul(
    x: Array,
    codes: Array,
    scales: Array,
    zeros: Array | None = None,
    *,
    element: str,
    scale: str = "float16",
    interpret: bool = False,
) -> Array:
    """Computes x @ weight.T in float32, where weight[o, i] = (code[o, i] - zero[g, o]) * scales[g, o].

    The group g is i // (inputs / groups). Where two values share a byte, the even one has the low nibble.

    Args:
        x: float [rows, inputs], a multiple of 64. Weights are widened to its type.
        codes: uint8 [outputs, inputs], or [outputs, inputs / 2] for four bits.
        scales: [groups, outputs]. A group's size is 16, 32, 64 or 128.
        zeros: uint8 [ceil(groups / 2), outputs], of four bits each; or None.
        element: "int8" (two's complement), "int4" (unsigned), "e4m3" (FP8) or "e2m1" (FP4).
        scale: "float16"; or for scales in uint8, "uint8", "e4m3" or "e8m0".
    """
    group = _check(x, codes, scales, element, scale)
    if zeros is not None and zeros.shape != (pl.cdiv(len(scales), 2), len(codes)):
        raise ValueError(f"zeros must be {[pl.cdiv(len(scales), 2), len(codes)]}, not {list(zeros.shape)}")
    per_byte = _CODES_PER_BYTE[element]
    step_inputs = max(group, 128 if per_byte == 2 and x.shape[1] % 128 == 0 else _SMALLEST_STEP)
    step_bytes, step_groups = step_inputs // per_byte, step_inputs // group

    def add_step(step: Array, inside: Array, x: Any, codes: Any, scales: Any, zeros: Any = None) -> Array:
        columns = pl.ds(pl.multiple_of(step * step_bytes, step_bytes), step_bytes)
        groups = (step * step_groups + jnp.arange(step_groups, dtype=jnp.int32))[None, :]
        outputs = jnp.arange(len(inside), dtype=jnp.int32)[:, None]
        load = functools.partial(pltriton.load, mask=inside[:, None], other=0)

        def for_each_byte(of_groups: Array) -> Array:
            spread = jnp.broadcast_to(of_groups[:, :, None], (*of_groups.shape, step_bytes // step_groups))
            return spread.reshape(-1, step_bytes)

        stored, factors = load(codes.at[:, columns]), widen(load(scales.at[groups, outputs]), scale)
        offsets: Any = 0.0
        if zeros is not None:
            pairs = load(zeros.at[groups // 2, outputs]).astype(jnp.int32)
            offsets = for_each_byte(widen(pairs >> groups % 2 * 4 & 15, "int4"))
        product: Any = 0.0
        for half, some in enumerate([stored] if per_byte == 1 else [stored & 15, stored >> 4]):
            weight = widen(some, element) - offsets
            if step_groups > 1:
                weight *= for_each_byte(factors)
            # The weight goes on the left, the side that tensor cores can take from registers.
            product += dot(weight.astype(x.dtype), x[half, :, columns], transpose_b=True)
        return product if step_groups > 1 else product * factors

    # A byte's two codes meet their inputs in two dots, which spares interleaving them.
    halves = jnp.moveaxis(x.reshape(len(x), -1, per_byte), -1, 0)
    steps = x.shape[1] // step_inputs
    return _in_blocks(
        add_step, [halves], codes, [scales] if zeros is None else [scales, zeros], steps, f"{element}_matmul", interpret
    )


@functools.partial(jax.jit, static_argnames=["interpret"])
def int8_matmul(x: Array, codes: Array, scales: Array, *, interpret: bool = False) -> Array:
    """`quantized_matmul` for int8 on the integer tensor cores: x is rounded to int8, with a scale for each group."""
    group = _check(x, codes, scales, "int8", "float16")
    if group < 32:
        raise ValueError(f"the integer tensor cores need groups of at least 32, not {group}")
    grouped = x.astype(jnp.float32).reshape(1, len(x), -1, group)
    x_scales = jnp.maximum(jnp.abs(grouped).max(axis=-1), 1e-25) / 127
    x_codes = jnp.rint(grouped / x_scales[..., None]).astype(jnp.int8).reshape(1, *x.shape)

    def add_step(step: Array, inside: Array, x: Any, x_scales: Any, codes: Any, scales: Any) -> Array:
        columns = pl.ds(pl.multiple_of(step * group, group), group)
        weight = pltriton.load(codes.at[:, columns], mask=inside[:, None], other=0).astype(jnp.int8)
        factors = pltriton.load(scales.at[step, :], mask=inside, other=0).astype(jnp.float32)
        sums = jax.lax.dot_general(weight, x[0, :, columns], (((1,), (1,)), ((), ())), None, jnp.int32)
        return sums.astype(jnp.float32) * factors[:, None] * x_scales[0, :, step][None, :]

    return _in_blocks(add_step, [x_codes, x_scales], codes, [scales], len(scales), "int8_by_int8_matmul", interpret)


def _check(x: Array, codes: Array, scales: Array, element: str, scale: str) -> int:
    """Returns the size of a group."""
    if element not in _CODES_PER_BYTE or scales.dtype.name != _SCALE_DTYPES.get(scale):
        raise ValueError(f"there is no kernel for {element!r} with {scale!r} scales held in {scales.dtype}")
    inputs, (groups, outputs) = x.shape[1], scales.shape
    expected = outputs, inputs // _CODES_PER_BYTE[element]
    if codes.shape != expected or codes.dtype != jnp.uint8:
        raise ValueError(f"codes must be uint8 {list(expected)}, not {codes.dtype} {list(codes.shape)}")
    if inputs % _SMALLEST_STEP or inputs / groups not in (16, 32, 64, 128):
        raise ValueError(f"{inputs} inputs in {groups} groups: it takes a multiple of 64, in groups of 16 to 128")
    check_addressable(codes, "codes")
    return inputs // groups


def _in_blocks(
    add_step: _Step, left: list[Array], codes: Array, of_groups: list[Array], steps: int, name: str, interpret: bool
) -> Array:
    """Sums the steps for each block of rows and outputs. `left` are [any, rows, any], `of_groups` [any, outputs]."""
    rows, outputs = left[0].shape[1], len(codes)
    block_rows = block_size(rows, 64)
    block_outputs = block_size(outputs, 128 if block_rows == 64 else 64)
    blocks = pl.cdiv(rows, block_rows), pl.cdiv(outputs, block_outputs)
    # With few rows, only splitting the inputs as well keeps every multiprocessor busy.
    most_splits = max(1, min(pl.cdiv(TARGET_PROGRAMS, blocks[0] * blocks[1]), steps // _MIN_STEPS_PER_SPLIT))
    splits = max(count for count in range(1, most_splits + 1) if steps % count == 0)

    def kernel(*refs: Any) -> None:
        *arrays, out = refs
        inside = pl.program_id(1) * block_outputs + jnp.arange(block_outputs, dtype=jnp.int32) < outputs
        first = pl.program_id(2) * (steps // splits)

        def add(step: Array, total: Array) -> Array:
            return total + add_step(first + step, inside, *arrays)

        total = jax.lax.fori_loop(0, steps // splits, add, jnp.zeros((block_outputs, block_rows), jnp.float32))
        pltriton.store(out, total.T, mask=inside[None, :])

    partial_sums = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((splits, blocks[0] * block_rows, outputs), jnp.float32),
        grid=(*blocks, splits),
        in_specs=[
            *(pl.BlockSpec((len(x), block_rows, x.shape[2]), lambda row, output, split: (0, row, 0)) for x in left),
            pl.BlockSpec((block_outputs, codes.shape[1]), lambda row, output, split: (output, 0)),
            *(pl.BlockSpec((len(x), block_outputs), lambda row, output, split: (0, output)) for x in of_groups),
        ],
        out_specs=pl.BlockSpec((None, block_rows, block_outputs), lambda row, output, split: (split, row, output)),
        compiler_params=pltriton.CompilerParams(num_warps=4, num_stages=2 if left[0].dtype == jnp.float32 else 4),
        interpret=interpret,
        name=name,
    )(*(pad_to_blocks(array, block_rows, 1) for array in left), codes, *of_groups)
    return partial_sums.sum(axis=0)[:rows]
