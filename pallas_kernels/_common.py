"""What the kernels share."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

# Work is split until there are this many programs: two for each multiprocessor of a large card.
TARGET_PROGRAMS = 256
SMALLEST_BLOCK = 16  # of any side of a Triton dot


def block_size(size: int, largest: int) -> int:
    return max(SMALLEST_BLOCK, min(largest, pl.next_power_of_2(size)))


def pad_to_blocks(x: Array, *blocks: int) -> Array:
    """Pads the last axes with zeros, to multiples of `blocks`."""
    multiples = (1,) * (x.ndim - len(blocks)) + blocks
    return jnp.pad(x, [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=True)])


def dot(a: Array, b: Array, *, transpose_b: bool = False) -> Array:
    # Left to itself, Triton rounds float32 to TF32.
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    contraction = ((1,), (1 if transpose_b else 0,)), ((), ())
    return jax.lax.dot_general(a, b, contraction, precision=precision, preferred_element_type=jnp.float32)
