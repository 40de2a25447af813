"""The input of a matmul, with the small operations that a route may fuse into it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Rows(NamedTuple):
    """It stands for `residual + matmul(inputs)`."""

    x: Array  # [rows, inputs]
    live: Array  # bool [rows]; the results of the others may be anything
    gain: Array | None = None  # of an RMS norm
    epsilon: float = 0.0
    gated: bool = False  # x is twice as wide, and the input is silu(first half) * second half
    residual: Array | None = None

    def inputs(self) -> Array:
        if self.gated:
            gate, up = jnp.split(self.x, 2, axis=-1)
            return jax.nn.silu(gate) * up
        if self.gain is None:
            return self.x
        return self.x * jax.lax.rsqrt(jnp.mean(self.x * self.x, axis=-1, keepdims=True) + self.epsilon) * self.gain

    def reordered(self, order: Array) -> "Rows":
        """With input `order[i]` in place i."""
        x = self.x[:, jnp.concatenate([order, order + len(order)]) if self.gated else order]
        return self._replace(x=x, gain=None if self.gain is None else self.gain[order])

    def plus_residual(self, y: Array) -> Array:
        return y if self.residual is None else self.residual + y
