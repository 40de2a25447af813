"""What the Triton kernels share."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.common import Tiles

SMALLEST_BLOCK = 16  # of any side of a Triton dot
_MIN_STEPS_PER_SPLIT = 4  # fewer would leave the load pipeline nothing to overlap


def choose_splits(steps: int, blocks: int, tiles: Tiles) -> int:
    """Returns the number of splits of the inputs (split-K). With few rows, splits keep every multiprocessor busy."""
    most = max(1, min(pl.cdiv(tiles.programs, blocks), steps // _MIN_STEPS_PER_SPLIT))
    return max(number for number in range(1, most + 1) if steps % number == 0)


def block_size(size: int, largest: int) -> int:
    return max(SMALLEST_BLOCK, min(largest, pl.next_power_of_2(size)))


def check_addressable(array: Array, name: str) -> None:
    """Raises for a one-byte array of 2 to 4 GiB. Triton indexes it with signed 32-bit offsets, which overflow."""
    if array.size > 2**31 and array.size * array.dtype.itemsize <= 2**32:
        raise ValueError(f"{name} has {array.size} bytes, and an array of bytes must be up to 2 GiB or over 4 GiB")


def widen(codes: Array, kind: str) -> Array:
    """Converts codes to their float32 values. Bit tricks replace the conversions that a card lacks, or is slow at."""
    if kind == "float16":
        return codes.astype(jnp.float32)
    bits = codes.astype(jnp.int32)
    if kind == "e8m0":
        return jax.lax.bitcast_convert_type(bits << 23, jnp.float32)
    if kind in ("e4m3", "e2m1"):
        # Read as a float16, a narrower float is too small by a power of two. Subnormals come out right too.
        half = (bits & 128) << 8 | (bits & 127) << 7 if kind == "e4m3" else (bits & 8) << 12 | (bits & 7) << 9
        value = jax.lax.bitcast_convert_type(half.astype(jnp.int16), jnp.float16).astype(jnp.float32)
        return value * (2.0**8 if kind == "e4m3" else 2.0**14)
    offset = 128 if kind == "int8" else 0
    return raised((bits & 255) ^ offset) - (2.0**23 + offset)


def raised(numbers: Array) -> Array:
    """Returns 2**23 + n as a float32, for integers 0 <= n < 2**23, by writing n into the mantissa."""
    return jax.lax.bitcast_convert_type(numbers.astype(jnp.int32) | 0x4B000000, jnp.float32)


def dot(a: Array, b: Array, *, transpose_b: bool = False) -> Array:
    # Left to itself, Triton rounds float32 to TF32.
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    contraction = ((1,), (1 if transpose_b else 0,)), ((), ())
    return jax.lax.dot_general(a, b, contraction, precision=precision, preferred_element_type=jnp.float32)
