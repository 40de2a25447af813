"""A matmul whose int8 weights are widened in registers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from pallas_kernels._common import SMALLEST_BLOCK, TARGET_PROGRAMS, block_size, dot, pad_to_blocks

_MIN_GROUPS_PER_SPLIT = 4  # fewer would leave the load pipeline nothing to overlap


@functools.partial(jax.jit, static_argnames=["interpret"])
def int8_matmul(x: Array, values: Array, scales: Array, *, interpret: bool = False) -> Array:
    """Computes x @ weight.T in float32, where weight[o, i] = values[o, i] * scales[i // group_size, o].

    Args:
        x: float [rows, inputs].
        values: int8 [outputs, inputs].
        scales: float [groups, outputs]. The group size, inputs / groups, is a power of two from 16 up.
    """
    (rows, inputs), (groups, outputs) = x.shape, scales.shape
    group_size = inputs // groups
    if values.shape != (outputs, inputs) or values.dtype != jnp.int8:
        raise ValueError(f"values must be int8 {[outputs, inputs]}, not {values.dtype} {list(values.shape)}")
    if inputs % groups or group_size < SMALLEST_BLOCK or group_size.bit_count() != 1:
        raise ValueError(f"{inputs} inputs in {groups} groups: a group's size must be a power of two from 16 up")

    block_rows = block_size(rows, 64)
    block_outputs = block_size(outputs, 128 if block_rows == 64 else 64)
    x = pad_to_blocks(x, block_rows, 1)
    tiles = len(x) // block_rows, pl.cdiv(outputs, block_outputs)
    # With few rows, only splitting the inputs as well keeps every multiprocessor busy.
    most_splits = max(1, min(pl.cdiv(TARGET_PROGRAMS, tiles[0] * tiles[1]), groups // _MIN_GROUPS_PER_SPLIT))
    splits = max(count for count in range(1, most_splits + 1) if groups % count == 0)

    partial_sums = pl.pallas_call(
        functools.partial(_kernel, outputs=outputs),
        out_shape=jax.ShapeDtypeStruct((splits, len(x), outputs), jnp.float32),
        grid=(*tiles, splits),
        in_specs=[
            pl.BlockSpec((block_rows, inputs // splits), lambda row, output, split: (row, split)),
            pl.BlockSpec((block_outputs, inputs // splits), lambda row, output, split: (output, split)),
            pl.BlockSpec((groups // splits, block_outputs), lambda row, output, split: (split, output)),
        ],
        out_specs=pl.BlockSpec((None, block_rows, block_outputs), lambda row, output, split: (split, row, output)),
        compiler_params=pltriton.CompilerParams(num_warps=4, num_stages=2 if x.dtype == jnp.float32 else 4),
        interpret=interpret,
        name="int8_matmul",
    )(x, values, scales)
    return partial_sums.sum(axis=0)[:rows]


def _kernel(x: Any, values: Any, scales: Any, out: Any, *, outputs: int) -> None:
    (block_rows, block_outputs), groups = out.shape, scales.shape[0]
    group_size = x.shape[1] // groups
    inside = pl.program_id(1) * block_outputs + jnp.arange(block_outputs, dtype=jnp.int32) < outputs

    def add_group(group: Array, total: Array) -> Array:
        inputs = pl.ds(pl.multiple_of(group * group_size, group_size), group_size)
        weight = pltriton.load(values.at[:, inputs], mask=inside[:, None], other=0).astype(x.dtype)
        scale = pltriton.load(scales.at[group, :], mask=inside, other=0).astype(jnp.float32)
        # The weight goes on the left, the side that tensor cores can take from registers.
        return total + dot(weight, x[:, inputs], transpose_b=True) * scale[:, None]

    total = jax.lax.fori_loop(0, groups, add_group, jnp.zeros((block_outputs, block_rows), jnp.float32))
    pltriton.store(out, total.T, mask=inside[None, :])
