"""Makes a matmul's activations ready for the tensor cores, so that the matmul's loop only copies them.

Ready activations have been through any RMS norm, are in the order in which the weight is unpacked, and are rounded to
one or more terms of the operand's type.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic.registers import Layout, Ref, add_up, by_rows, deinterleave, load, store
from pallas_kernels.mosaic.target import Target
from pallas_kernels.mosaic.tensor_cores import split_into_terms
from pallas_kernels.mosaic.weights import Weight

_FP8_LARGEST = 448
_MOST_REGISTERS = 64  # of a thread, for a chunk of a row


class Norm(NamedTuple):
    gain: Array  # float32 [padded inputs]
    inputs: int  # before padding
    epsilon: float


class Activations(NamedTuple):
    terms: list[Any]  # each [rows, inputs], largest first
    scales: Any  # float32 [rows, any], for FP8: the factor on each row's result, repeated in every column


def ready_activations(target: Target, x: Array, norm: Norm | None, weight: Weight, rows: int) -> Activations:
    """Applies any norm to x, and reorders and rounds x for the weight. x is as wide as the weight.

    The result has `rows` rows. Any rows past the end of x repeat the last row of x.
    """
    dtype, terms = weight.x_type
    if norm is None and weight.planes == 1 and x.dtype == dtype and terms == 1 and len(x) == rows:
        return Activations([x], None)

    is_fp8 = dtype == jnp.float8_e4m3fn
    pieces = x.shape[1] // weight.piece_inputs
    chunk_pieces = max(
        count for count in range(1, pieces + 1) if pieces % count == 0 and _fits(count, weight.piece_inputs)
    )
    chunks = pieces // chunk_pieces
    layout = by_rows(chunk_pieces, weight.piece_inputs)

    def kernel(x: Ref, gain: Ref, out_terms: list[Ref], out_scales: Ref) -> None:
        row = lax.axis_index("row")

        def read(part: Any, layout: Layout) -> tuple[Array, Array]:
            """Loads some of the row's pieces. Returns the values without the norm's gain, and with the gain."""
            values = load(x.at[jnp.minimum(row, x.shape[0] - 1), part], layout).astype(jnp.float32)
            return values, values if gain is None else values * load(gain.at[part], layout)

        def measure(index: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
            squares, absmax = so_far
            if chunk_pieces == 1:  # Mosaic cannot reduce a matrix of one row to a scalar
                values, with_gain = read(index, layout.reduce(0))
            else:
                values, with_gain = read(pl.ds(index * chunk_pieces, chunk_pieces), layout)
            if norm:
                squares += _over_every_axis(functools.partial(add_up, target), values * values)
            if is_fp8:
                absmax = jnp.maximum(absmax, _over_every_axis(jnp.max, jnp.abs(with_gain)))
            return squares, absmax

        squares = jnp.float32(0)
        absmax = jnp.float32(1e-25)
        if norm or is_fp8:
            squares, absmax = lax.fori_loop(0, chunks, measure, (squares, absmax))
        factor = lax.rsqrt(squares * (1 / norm.inputs) + norm.epsilon) if norm else 1.0
        if is_fp8:
            out_scales[row, lax.axis_index("chunk")] = factor * absmax * (1 / _FP8_LARGEST)
            factor = _FP8_LARGEST / absmax

        part = pl.ds(lax.axis_index("chunk") * chunk_pieces, chunk_pieces)
        _, values = read(part, layout)
        in_planes = jnp.concatenate(deinterleave(target, values * factor, weight.planes), axis=1)
        for out, term in zip(out_terms, split_into_terms(in_planes, dtype, terms), strict=True):
            store(out.at[row, part], term)

    term_type = jax.ShapeDtypeStruct((rows, pieces, weight.piece_inputs), dtype)
    scales_type = jax.ShapeDtypeStruct((rows, chunks), jnp.float32) if is_fp8 else None
    grid = {"chunk": chunks, "row": rows}  # only the last axis can pass 65,535
    run = target.kernel(kernel, "ready_activations", grid, out_type=([term_type] * terms, scales_type))
    out_terms, scales = run(x.reshape(len(x), pieces, -1), norm.gain.reshape(pieces, -1) if norm else None)
    return Activations([term.reshape(rows, -1) for term in out_terms], scales)


def _over_every_axis(reduce: Callable[..., Array], x: Array) -> Array:
    while x.ndim:
        x = reduce(x, axis=x.ndim - 1)
    return x


def _fits(pieces: int, piece_inputs: int) -> bool:
    """Whether a chunk of that many pieces fits in a thread's budget of registers."""
    shape = pieces, piece_inputs
    registers = by_rows(*shape).to_mgpu().registers_shape(shape)
    return 4 * math.prod(registers) <= _MOST_REGISTERS
