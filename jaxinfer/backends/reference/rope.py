"""The reference for splitting a QKV projection into heads, with their norms and RoPE."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.linear import rms_norm


class RopeInputs(NamedTuple):
    """The positions and frequencies for RoPE, and the gains of any RMS norm on queries and keys before it.

    RoPE rotates dimensions i and i + half by position * frequencies[i], and leaves any after those.
    """

    positions: Array  # int32 [rows]
    frequencies: Array  # [half]
    magnitude: float = 1.0  # multiplies what is turned
    query_gain: Array | None = None
    key_gain: Array | None = None
    epsilon: float = 0.0

    def cosines_and_sines(self) -> tuple[Array, Array]:
        """Each [rows, half]."""
        angles = self.positions.astype(jnp.float32)[:, None] * self.frequencies
        return jnp.cos(angles) * self.magnitude, jnp.sin(angles) * self.magnitude


def split_heads(qkv: Array, kv_heads: int, rope_inputs: RopeInputs) -> tuple[Array, Array, Array]:
    (cos, sin), half = (part[:, None] for part in rope_inputs.cosines_and_sines()), len(rope_inputs.frequencies)

    def rotated(heads: Array, gain: Array | None) -> Array:
        low, high, rest = jnp.split(rms_norm(heads, gain, rope_inputs.epsilon), [half, 2 * half], axis=-1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)

    queries, keys, values = jnp.split(qkv, [qkv.shape[1] - 2 * kv_heads, qkv.shape[1] - kv_heads], axis=1)
    return rotated(queries, rope_inputs.query_gain), rotated(keys, rope_inputs.key_gain), values
