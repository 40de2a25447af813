"""Turns an ancestor mask into lists of indices, which a kernel can loop over."""

import jax.numpy as jnp
from jax import Array, lax


def marked_indices(mask: Array, width: int) -> Array:
    """bool [..., n] -> int32 [..., width]: the indices at which `mask` is true, ascending, and padded with zeros."""
    flat = mask.reshape(-1, mask.shape[-1])
    # Without the barrier, XLA fuses the cumsum into the scatter and unrolls it, which is slow to compile.
    places = jnp.where(flat, lax.optimization_barrier(jnp.cumsum(flat, axis=1, dtype=jnp.int32)) - 1, width)
    rows = jnp.arange(len(flat))[:, None]
    indices = jnp.arange(flat.shape[1], dtype=jnp.int32)
    listed = jnp.zeros((len(flat), width), jnp.int32).at[rows, places].set(indices, mode="drop")
    return listed.reshape(*mask.shape[:-1], width)
