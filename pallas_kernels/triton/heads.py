"""From a layer's projection to its queries, keys and values, in one launch."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from pallas_kernels.common import check_heads


@functools.partial(jax.jit, static_argnames=["kv_heads", "epsilon", "dtype", "interpret"])
def split_heads(
    qkv: Array,
    cosines: Array,
    sines: Array,
    query_gain: Array | None = None,
    key_gain: Array | None = None,
    *,
    kv_heads: int,
    epsilon: float = 0.0,
    dtype: str = "float32",
    interpret: bool = False,
) -> tuple[Array, Array, Array]:
    """As `pallas_kernels.mosaic.split_heads`."""
    counts = check_heads(qkv, cosines, sines, kv_heads)
    rows, _, size = qkv.shape
    half = cosines.shape[-1]

    def kernel(qkv: Any, cosines: Any, sines: Any, query_gain: Any, key_gain: Any, *outputs: Any) -> None:
        row = pl.program_id(0)
        dimensions = jnp.arange(pl.next_power_of_2(size), dtype=jnp.int32)[None, :]
        is_rotated = dimensions < 2 * half
        is_low = dimensions < half
        partner = jnp.where(is_low, dimensions + half, jnp.where(is_rotated, dimensions - half, dimensions))
        cos = pltriton.load(cosines.at[row, jnp.minimum(dimensions, partner)], mask=is_rotated, other=1)
        sin = pltriton.load(sines.at[row, jnp.minimum(dimensions, partner)], mask=is_rotated, other=0)

        for side, (out, gain) in enumerate(zip(outputs, (query_gain, key_gain, None), strict=True)):
            heads = jnp.arange(pl.next_power_of_2(counts[side]), dtype=jnp.int32)[:, None]
            inside = (heads < counts[side]) & (dimensions < size)
            sources = sum(counts[:side]) + heads
            x, partner_x = (
                pltriton.load(qkv.at[row, sources, index], mask=inside, other=0) for index in (dimensions, partner)
            )
            if gain is not None:
                scale = jax.lax.rsqrt((x * x).sum(axis=1)[:, None] / size + epsilon)
                gains = [
                    pltriton.load(gain.at[index], mask=dimensions < size, other=0) for index in (dimensions, partner)
                ]
                x = x * scale * gains[0]
                partner_x = partner_x * scale * gains[1]
            if out is not outputs[-1]:
                x = x * cos + partner_x * jnp.where(is_low, -sin, sin)
            pltriton.store(out.at[row, heads, dimensions], x.astype(out.dtype), mask=inside)

    return pl.pallas_call(
        kernel,
        out_shape=tuple(jax.ShapeDtypeStruct((rows, count, size), dtype) for count in counts),
        grid=(rows,),
        compiler_params=pltriton.CompilerParams(num_warps=8),
        interpret=interpret,
        name="split_heads",
    )(qkv, cosines, sines, query_gain, key_gain)
