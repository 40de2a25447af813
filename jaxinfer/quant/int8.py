"""int8 weights: symmetric, with a float16 scale for every 64 inputs. That is 8.25 bits a weight."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.ops.device import host_buffer, to_device
from jaxinfer.ops.route import INT8_GROUP, Route


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int8Weight:
    """An [outputs, inputs] matrix, packed by the route of the model that holds it."""

    values: Array
    scales: Array
    shape: tuple[int, int] = field(metadata={"static": True})


def int8_bytes(outputs: int, inputs: int) -> int:
    return outputs * -(-inputs // INT8_GROUP) * (INT8_GROUP + 2)


@jax.jit
def round_to_int8(weight: Array) -> tuple[Array, Array]:
    """[outputs, inputs] -> int8 [outputs, groups * 64], padded with zeros, and float16 [groups, outputs]."""
    padded = jnp.pad(weight.astype(jnp.float32), [(0, 0), (0, -weight.shape[1] % INT8_GROUP)])
    groups = padded.reshape(len(weight), -1, INT8_GROUP)
    # Nudged up by half a float16 step, so that rounding the scale never clips the largest weight.
    scales = (jnp.abs(groups).max(axis=-1) * ((1 + 2**-11) / 127) + 2**-24).astype(jnp.float16)
    values = jnp.round(groups / jax.lax.optimization_barrier(scales).astype(jnp.float32)[..., None])
    # -128 would overflow the AVX2 kernel's 16-bit sums.
    return jnp.clip(values, -127, 127).astype(jnp.int8).reshape(padded.shape), scales.T


def quantize_int8(slices: Iterable[np.ndarray], shape: tuple[int, int], route: Route) -> Int8Weight:
    """Quantizes a matrix that arrives as slices of its rows, so that it is never whole in a wider type."""
    groups = -(-shape[1] // INT8_GROUP)
    values, scales = host_buffer((shape[0], groups * INT8_GROUP), np.int8), host_buffer((groups, shape[0]), np.float16)
    start = 0
    for rows in slices:
        end = start + len(rows)
        values[start:end], scales[:, start:end] = round_to_int8(rows)
        start = end
    values, scales = route.pack_int8(values, scales)
    return Int8Weight(to_device(values), to_device(scales), shape)
