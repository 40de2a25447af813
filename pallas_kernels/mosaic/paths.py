"""Turns a mask of who sees whom into lists of indices, which a kernel can walk."""

import jax.numpy as jnp
from jax import Array, lax


def marked_indices(mask: Array, width: int) -> Array:
    """bool [..., n] -> int32 [..., width]: where it is true, in rising order, and then zeros."""
    flat = mask.reshape(-1, mask.shape[-1])
    # Fused into the scatter, the running sums are unrolled, and take long to compile.
    places = jnp.where(flat, lax.optimization_barrier(jnp.cumsum(flat, axis=1, dtype=jnp.int32)) - 1, width)
    rows = jnp.arange(len(flat))[:, None]
    indices = jnp.arange(flat.shape[1], dtype=jnp.int32)
    listed = jnp.zeros((len(flat), width), jnp.int32).at[rows, places].set(indices, mode="drop")
    return listed.reshape(*mask.shape[:-1], width)
