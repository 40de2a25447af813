"""Matmuls in Triton. Quantized weights are unpacked in registers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from pallas_kernels._blocks import Outputs, Product, in_blocks
from pallas_kernels._common import Tiles, check_addressable, dot, pad_to_blocks, raised, widen

_STEP = 64  # the fewest inputs
_CODES_PER_BYTE = {"int8": 1, "e4m3": 1, "int4": 2, "e2m1": 2}
_SCALE_DTYPES = {"float16": "float16", "uint8": "uint8", "e4m3": "uint8", "e8m0": "uint8"}


@functools.partial(jax.jit, static_argnames=["element", "scale", "tiles", "interpret"])
def quantized_matmul(
    x: Array,
    codes: Array,
    scales: Array,
    zeros: Array | None = None,
    *,
    element: str,
    scale: str = "float16",
    tiles: Tiles = Tiles(),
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
    return in_blocks(quantized_product(x, codes, scales, zeros, element, scale), tiles, interpret)


def quantized_product(x: Array, codes: Array, scales: Array, zeros: Array | None, element: str, scale: str) -> Product:
    group = _check(x, codes, scales, element, scale)
    if zeros is not None and zeros.shape != (pl.cdiv(len(scales), 2), len(codes)):
        raise ValueError(f"zeros must be {[pl.cdiv(len(scales), 2), len(codes)]}, not {list(zeros.shape)}")
    per_byte = _CODES_PER_BYTE[element]
    step_inputs = max(group, 128 if per_byte == 2 and x.shape[1] % 128 == 0 else _STEP)
    step_bytes, step_groups = step_inputs // per_byte, step_inputs // group

    def add_step(step: Array, block: Outputs, x: Any, codes: Any, scales: Any, zeros: Any = None) -> Array:
        columns = pl.ds(pl.multiple_of(step * step_bytes, step_bytes), step_bytes)
        groups = (step * step_groups + jnp.arange(step_groups, dtype=jnp.int32))[None, :]
        outputs = block.indices[:, None]
        load = functools.partial(pltriton.load, mask=block.inside[:, None], other=0)

        def for_each_input(of_groups: Array) -> Array:
            return jnp.broadcast_to(of_groups[:, :, None], (*of_groups.shape, group)).reshape(-1, step_inputs)

        stored, factors = load(codes.at[block.run, columns]), widen(load(scales.at[groups, outputs]), scale)
        if per_byte == 2:
            stored = jnp.concatenate([(stored & 15)[..., None], (stored >> 4)[..., None]], -1).reshape(-1, step_inputs)
        if zeros is None:
            weight = widen(stored, element)
        else:
            pairs = load(zeros.at[groups // 2, outputs]).astype(jnp.int32)
            weight = raised(stored) - for_each_input(raised(pairs >> groups % 2 * 4 & 15))
        if step_groups > 1:
            weight *= for_each_input(factors)
        inputs = x[0, :, pl.ds(pl.multiple_of(step * step_inputs, step_inputs), step_inputs)]
        # The weight goes on the left, the side that tensor cores can take from registers.
        product = dot(weight.astype(x.dtype), inputs, transpose_b=True)
        return product if step_groups > 1 else product * factors

    right = [codes, scales] if zeros is None else [codes, scales, zeros]
    return Product(f"{element}_matmul", add_step, x.shape[1] // step_inputs, [x[None]], right)


@functools.partial(jax.jit, static_argnames=["tiles", "interpret"])
def float_matmul(x: Array, weight: Array, *, tiles: Tiles = Tiles(), interpret: bool = False) -> Array:
    """Computes x @ weight.T in float32, for [rows, inputs] and [outputs, inputs] of one type."""
    return in_blocks(float_product(x, weight), tiles, interpret)


def float_product(x: Array, weight: Array) -> Product:
    inputs = x.shape[1]
    if (weight.shape[1:], weight.dtype) != ((inputs,), x.dtype):
        raise ValueError(f"the weight must be {x.dtype} with {inputs} inputs, not {weight.dtype} {list(weight.shape)}")

    def add_step(step: Array, block: Outputs, x: Any, weight: Any) -> Array:
        columns, inside = pl.ds(pl.multiple_of(step * _STEP, _STEP), _STEP), block.inside[:, None]
        if inputs % _STEP:
            inside &= (step * _STEP + jnp.arange(_STEP, dtype=jnp.int32) < inputs)[None, :]
        return dot(
            pltriton.load(weight.at[block.run, columns], mask=inside, other=0), x[0, :, columns], transpose_b=True
        )

    return Product("matmul", add_step, pl.cdiv(inputs, _STEP), [pad_to_blocks(x, _STEP)[None]], [weight])


@functools.partial(jax.jit, static_argnames=["interpret"])
def int8_matmul(x: Array, codes: Array, scales: Array, *, interpret: bool = False) -> Array:
    """`quantized_matmul` for int8 on the integer tensor cores: x is rounded to int8, with a scale for each group."""
    group = _check(x, codes, scales, "int8", "float16")
    if group < 32:
        raise ValueError(f"the integer tensor cores need groups of at least 32, not {group}")
    grouped = x.astype(jnp.float32).reshape(1, len(x), -1, group)
    x_scales = jnp.maximum(jnp.abs(grouped).max(axis=-1), 1e-25) / 127
    x_codes = jnp.rint(grouped / x_scales[..., None]).astype(jnp.int8).reshape(1, *x.shape)

    def add_step(step: Array, block: Outputs, x: Any, x_scales: Any, codes: Any, scales: Any) -> Array:
        columns = pl.ds(pl.multiple_of(step * group, group), group)
        weight = pltriton.load(codes.at[block.run, columns], mask=block.inside[:, None], other=0).astype(jnp.int8)
        factors = pltriton.load(scales.at[step, block.run], mask=block.inside, other=0).astype(jnp.float32)
        sums = jax.lax.dot_general(weight, x[0, :, columns], (((1,), (1,)), ((), ())), None, jnp.int32)
        return sums.astype(jnp.float32) * factors[:, None] * x_scales[0, :, step][None, :]

    return in_blocks(
        Product("int8_by_int8_matmul", add_step, len(scales), [x_codes, x_scales], [codes, scales]), Tiles(), interpret
    )


def _check(x: Array, codes: Array, scales: Array, element: str, scale: str) -> int:
    """Returns the size of a group."""
    if element not in _CODES_PER_BYTE or scales.dtype.name != _SCALE_DTYPES.get(scale):
        raise ValueError(f"there is no kernel for {element!r} with {scale!r} scales held in {scales.dtype}")
    inputs, (groups, outputs) = x.shape[1], scales.shape
    expected = outputs, inputs // _CODES_PER_BYTE[element]
    if codes.shape != expected or codes.dtype != jnp.uint8:
        raise ValueError(f"codes must be uint8 {list(expected)}, not {codes.dtype} {list(codes.shape)}")
    if inputs % _STEP or inputs / groups not in (16, 32, 64, 128):
        raise ValueError(f"{inputs} inputs in {groups} groups: it takes a multiple of 64, in groups of 16 to 128")
    check_addressable(codes, "codes")
    return inputs // groups
