"""One matrix product on the tensor cores, by `mma` or `wgmma`. A result's bits do not depend on the other columns."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.mosaic.registers import ACCUMULATOR, Ref, fragment, reinterpret
from pallas_kernels.mosaic.target import Target

FLOAT32_TERMS = 3  # of bfloat16, as the tensor cores do not take float32


def operand_type(dtype: DTypeLike) -> tuple[DTypeLike, int]:
    """The type that the tensor cores get for `dtype`, and the number of terms."""
    return (jnp.bfloat16, FLOAT32_TERMS) if dtype == jnp.float32 else (dtype, 1)


def split_into_terms(x: Array, dtype: DTypeLike, count: int) -> list[Array]:
    """Splits x into `count` arrays of `dtype`, called terms, whose sum is close to x. The largest term is first."""
    terms = []
    dropped_bits = 23 - jnp.finfo(dtype).nmant
    for _ in range(count - 1):
        # Rounds by integer arithmetic, as XLA may drop a conversion to a narrow type and back.
        bits = lax.bitcast_convert_type(x, jnp.int32) + (1 << dropped_bits - 1)
        term = lax.bitcast_convert_type(bits & -(1 << dropped_bits), jnp.float32)
        terms.append(term.astype(dtype))
        x -= term
    return [*terms, x.astype(dtype)]


def term_pairs(left: Sequence[Any], right: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Lists the pairs of terms whose products are large enough to matter, smallest product first."""
    orders = reversed(range(max(len(left), len(right))))
    return [(a, right[order - i]) for order in orders for i, a in enumerate(left) if 0 <= order - i < len(right)]


def dot(target: Target, total: Array, left: Sequence[Array], right: Sequence[Ref]) -> Array:
    """total + sum(left) @ sum(right), less the products of terms that are too small to matter.

    Args:
        total: float32 [64, n], in the accumulator's layout.
        left: the terms of [64, k], as fragments.
        right: the terms of [k, n], in swizzled shared memory.
    """
    pairs = term_pairs(left, right)
    if not target.wgmma:
        for a, b in pairs:
            total = mma(target, total, a, load_right(target, b))
        return total

    def accumulate(accumulator: Ref) -> Array:
        if not target.interpret:  # the interpreter cannot set an accumulator, and starts it from zero
            accumulator[...] = total
        for a, b in pairs:
            plgpu.wgmma(accumulator, plgpu.layout_cast(a, fragment(a.dtype)), b)
        return total + accumulator[...] if target.interpret else plgpu.layout_cast(accumulator[...], ACCUMULATOR)

    return pl.run_scoped(accumulate, plgpu.ACC(total.shape, total.dtype))


def load_right(target: Target, b: Ref) -> Array:
    """The right operand of `mma`, from swizzled shared memory."""
    return b[...] if target.interpret else plgpu.layout_cast(plgpu.load(b), plgpu.Layout.MMA_RHS(b.dtype))


def mma(target: Target, total: Array, a: Array, b: Array) -> Array:
    if target.interpret:
        return _interpreted_mma(total, a, b)
    return plgpu.mma(total, reinterpret(target, a, a.dtype, plgpu.Layout.MMA_LHS(a.dtype)), b)


def _interpreted_mma(total: Array, a: Array, b: Array) -> Array:
    """Emulates `mma`, which the interpreter lacks. Like the instruction, it always takes 8 columns at a time."""
    a = a.astype(jnp.float32)
    b = b.astype(jnp.float32)
    products = [jnp.dot(a, b[:, first : first + 8], precision="highest") for first in range(0, b.shape[1], 8)]
    return total + jnp.concatenate(products, axis=1)
