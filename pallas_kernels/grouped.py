"""The matmul of a mixture of experts: each row meets its own expert's matrix, and no other matrix is read."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels._blocks import MOST_BLOCK_ROWS, in_blocks
from pallas_kernels._common import Tiles, block_size
from pallas_kernels.matmul import float_product, quantized_product


@functools.partial(jax.jit, static_argnames=["count", "element", "scale", "interpret"])
def grouped_matmul(
    x: Array,
    experts: Array,
    weight: Array,
    scales: Array | None = None,
    zeros: Array | None = None,
    *,
    count: int,
    element: str = "int8",
    scale: str = "float16",
    interpret: bool = False,
) -> Array:
    """Computes float32 y[i] = x[i] @ matrix[experts[i]].T. No row is dropped, however unevenly they fall.

    Args:
        x: float [rows, inputs]. With 1/n as many rows, each serves n consecutive results.
        experts: int32 [rows]. The result of a negative one is zeros.
        weight: [count * outputs, inputs] in the type of x: the matrices, one after another.
        scales, zeros, element, scale: with `scales`, the weight is codes, as for `quantized_matmul`.
    """
    rows = len(experts)
    if experts.ndim != 1 or rows % len(x) or len(weight) % count:
        raise ValueError(f"x {x.shape} and experts {experts.shape} do not fit {count} matrices in {weight.shape}")
    # Each expert's rows are gathered into whole blocks. There are enough blocks for the worst case.
    block_rows = block_size(pl.cdiv(rows, count), MOST_BLOCK_ROWS)
    blocks = min(rows, (rows + count * (block_rows - 1)) // block_rows)
    so_far = jnp.cumsum(experts[:, None] == jnp.arange(count), axis=0, dtype=jnp.int32)
    sizes = -(-so_far[-1] // block_rows)
    ends = jnp.cumsum(sizes)
    places = ((ends - sizes) * block_rows + so_far - 1)[jnp.arange(rows), experts]
    places = jnp.where(experts < 0, blocks * block_rows, places)
    sources = jnp.zeros(blocks * block_rows, jnp.int32).at[places].set(jnp.arange(rows, dtype=jnp.int32), mode="drop")
    owners = jnp.sum(ends <= jnp.arange(blocks)[:, None], axis=1, dtype=jnp.int32)

    x = x[sources // (rows // len(x))]
    product = (
        float_product(x, weight) if scales is None else quantized_product(x, weight, scales, zeros, element, scale)
    )
    y = in_blocks(
        product._replace(name=f"grouped_{product.name}"),
        Tiles(),
        interpret,
        jnp.where(owners < count, owners, -1),
        count,
    )
    return y.at[places].get(mode="fill", fill_value=0)
