"""What the kernels share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

# Work is split until there are this many programs: two for each multiprocessor of a large card.
TARGET_PROGRAMS = 256
SMALLEST_BLOCK = 16  # of any side of a Triton dot
_MIN_STEPS_PER_SPLIT = 4  # fewer would leave the load pipeline nothing to overlap


class Tiles(NamedTuple):
    """How a matmul is cut up. It changes the speed, and the order of the sums."""

    outputs: int | None = None  # of each program, a power of two; by default 64, or 128 for many rows
    programs: int = TARGET_PROGRAMS  # the inputs are split until there are about this many
    stages: int = 4  # loads in flight


def choose_splits(steps: int, blocks: int, tiles: Tiles) -> int:
    """With few rows, only splitting the inputs as well keeps every multiprocessor busy."""
    most = max(1, min(pl.cdiv(tiles.programs, blocks), steps // _MIN_STEPS_PER_SPLIT))
    return max(number for number in range(1, most + 1) if steps % number == 0)


def block_size(size: int, largest: int) -> int:
    return max(SMALLEST_BLOCK, min(largest, pl.next_power_of_2(size)))


def pad_to_blocks(x: Array, *blocks: int) -> Array:
    """Pads the last axes with zeros, to multiples of `blocks`."""
    multiples = (1,) * (x.ndim - len(blocks)) + blocks
    return jnp.pad(x, [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=True)])


def check_addressable(array: Array, name: str) -> None:
    """Pallas reaches into an array of up to 4 GiB by signed 32-bit offsets."""
    if array.size > 2**31 and array.size * array.dtype.itemsize <= 2**32:
        raise ValueError(f"{name} has {array.size} bytes, and an array of bytes must be up to 2 GiB or over 4 GiB")


def widen(codes: Array, kind: str) -> Array:
    """What each code stands for, in float32. Bit tricks stand in for conversions that a card lacks, or is slow at."""
    if kind == "float16":
        return codes.astype(jnp.float32)
    bits = codes.astype(jnp.int32)
    if kind == "e8m0":
        return jax.lax.bitcast_convert_type(bits << 23, jnp.float32)
    if kind in ("e4m3", "e2m1"):
        # Set in a float16, a narrower float is too small by a power of two. Subnormals come out right too.
        half = (bits & 128) << 8 | (bits & 127) << 7 if kind == "e4m3" else (bits & 8) << 12 | (bits & 7) << 9
        value = jax.lax.bitcast_convert_type(half.astype(jnp.int16), jnp.float16).astype(jnp.float32)
        return value * (2.0**8 if kind == "e4m3" else 2.0**14)
    offset = 128 if kind == "int8" else 0
    return raised((bits & 255) ^ offset) - (2.0**23 + offset)


def raised(numbers: Array) -> Array:
    """2**23 plus each whole number below that, in float32, whose last bits then count ones."""
    return jax.lax.bitcast_convert_type(numbers.astype(jnp.int32) | 0x4B000000, jnp.float32)


def dot(a: Array, b: Array, *, transpose_b: bool = False) -> Array:
    # Left to itself, Triton rounds float32 to TF32.
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    contraction = ((1,), (1 if transpose_b else 0,)), ((), ())
    return jax.lax.dot_general(a, b, contraction, precision=precision, preferred_element_type=jnp.float32)
