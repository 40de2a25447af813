"""A Mosaic GPU matmul for Hopper, whose weights go from memory to the tensor cores as they are stored."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._common import Tiles, choose_splits, pad_to_blocks

GROUP = 64  # inputs that share a scale; also the outputs of one `wgmma`
_MOST_BLOCK_ROWS = 128
_TYPES = {"int8": jnp.int8, "e4m3": jnp.float8_e4m3fn}
# The largest code, and how many times smaller what its rounding leaves is.
_RANGES = {"int8": (127, 128), "e4m3": (448, 16)}


@functools.partial(jax.jit, static_argnames=["element", "tiles", "interpret"])
def hopper_matmul(
    x: Array,
    weight: Array,
    scales: Array | None = None,
    *,
    element: str = "e4m3",
    tiles: Tiles = Tiles(),
    interpret: bool = False,
) -> Array:
    """Computes x @ weight.T in float32.

    For an 8-bit weight, x becomes the sum of two terms in the weight's type. In FP8 that is about as close as
    bfloat16. In int8 it is steps of 1/16,256 of the row's largest value, which a great outlier makes coarse.

    Args:
        x: float [rows, inputs].
        weight: [outputs, inputs], both multiples of 64. It is bfloat16, or uint8 codes with `scales`.
        scales: float16 [inputs / 64, outputs].
        element: what the codes are: "e4m3" (FP8) or "int8".
        interpret: needs JAX 0.11 or later.
    """
    outputs, inputs = weight.shape
    if outputs % GROUP or inputs % GROUP or x.shape[1] != inputs:
        raise ValueError(f"x {x.shape} and weight {weight.shape} must share their inputs, in multiples of {GROUP}")
    if scales is None:
        if weight.dtype != jnp.bfloat16:
            raise ValueError(f"a weight without scales must be bfloat16, not {weight.dtype}")
        return _multiply(x.astype(jnp.bfloat16), weight, None, tiles, interpret)
    expected = jnp.uint8, jnp.float16, (inputs // GROUP, outputs)
    if element not in _TYPES or (weight.dtype, scales.dtype, scales.shape) != expected:
        raise ValueError(f"it takes int8 or e4m3 codes in uint8, with float16 scales {list(expected[2])}")

    (largest, finer), x = _RANGES[element], x.astype(jnp.float32)
    unit = jnp.maximum(jnp.abs(x).max(axis=1, keepdims=True), 1e-25) / largest
    coarse = _rounded(x / unit, element)
    terms = jnp.concatenate([coarse, _rounded((x / unit - coarse) * finer, element)]).astype(_TYPES[element])
    y = _multiply(terms, weight.view(terms.dtype), scales, tiles, interpret)
    # An integer cannot carry a NaN, and a maximum may skip it.
    return (y[: len(x)] + y[len(x) :] / finer) * unit + 0 * x.sum(axis=1, keepdims=True)


def _rounded(x: Array, element: str) -> Array:
    """Not by a conversion there and back, which XLA may drop."""
    return jnp.rint(x) if element == "int8" else jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=3)


def _multiply(x: Array, weight: Array, scales: Array | None, tiles: Tiles, interpret: bool) -> Array:
    (outputs, inputs), rows = weight.shape, len(x)
    block_rows = max(8, min(_MOST_BLOCK_ROWS, pl.next_power_of_2(rows)))
    block_outputs = tiles.outputs if tiles.outputs and outputs % tiles.outputs == 0 else GROUP
    # A step reads 256 bytes of each row where it can.
    step_groups = next(n for n in (4 // x.itemsize, 2, 1) if inputs % (n * GROUP) == 0)
    step_inputs, blocks = step_groups * GROUP, (pl.cdiv(rows, block_rows), outputs // block_outputs)
    splits = choose_splits(inputs // step_inputs, blocks[0] * blocks[1], tiles)
    steps = inputs // step_inputs // splits
    swizzled = plgpu.TilingTransform((8, GROUP)), plgpu.SwizzleTransform(GROUP * x.itemsize)
    sums = plgpu.WGMMAAccumulatorRef((block_outputs, block_rows), jnp.int32 if x.dtype == jnp.int8 else jnp.float32)

    def product(x: Any, weight: Any, columns: Any) -> Array:
        def run(sums: Any) -> Array:
            plgpu.wgmma(sums, weight.at[:, columns], x.at[:, columns].transpose((1, 0)))
            return sums[...].astype(jnp.float32)

        return pl.run_scoped(run, sums)

    def add_step(_: Any, x: Any, weight: Any, *rest: Any) -> Array:
        *factors, total = rest
        if not factors:
            return total + product(x, weight, slice(None))
        # Adding each group in float32 also keeps FP8's sums, which have fewer bits, short.
        for group in range(step_groups):
            scale = factors[0][group].astype(jnp.float32)
            total += product(x, weight, pl.ds(group * GROUP, GROUP)) * jax.lax.broadcast_in_dim(scale, total.shape, [0])
        plgpu.commit_smem()  # the scales are read before the pipeline writes over them
        return total

    def kernel(*refs: Any) -> None:
        *arrays, out = refs
        row, output, split = map(jax.lax.axis_index, ("row", "output", "split"))
        specs = [
            plgpu.BlockSpec((block_rows, step_inputs), lambda step: (row, split * steps + step), transforms=swizzled),
            plgpu.BlockSpec(
                (block_outputs, step_inputs), lambda step: (output, split * steps + step), transforms=swizzled
            ),
            plgpu.BlockSpec((step_groups, block_outputs), lambda step: (split * steps + step, output)),
        ]
        zeros = jnp.zeros(sums.shape, jnp.float32)
        pipeline = plgpu.emit_pipeline(
            add_step, grid=(steps,), in_specs=specs[: len(arrays)], max_concurrent_steps=tiles.stages, init_carry=zeros
        )
        out[split, pl.ds(output * block_outputs, block_outputs), pl.ds(row * block_rows, block_rows)] = pipeline(
            *arrays
        )

    partial_sums = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((splits, outputs, blocks[0] * block_rows), jnp.float32),
        grid=(*blocks, splits),
        grid_names=("row", "output", "split"),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        interpret=plgpu.InterpretGPUParams() if interpret else None,  # type: ignore[attr-defined]
        kernel_name=f"hopper_{x.dtype.name}_matmul",
    )(pad_to_blocks(x, block_rows, 1), weight, *([] if scales is None else [scales]))
    return partial_sums.sum(axis=0).T[:rows]
