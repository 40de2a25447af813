"""The input of a matmul, with the small operations that a route may fuse into it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class GatedActivation(NamedTuple):
    """An MLP's activation, such as SwiGLU: gate * sigmoid(slope * gate + cubic * gate**3) * (up + offset)."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf  # on the gate from above, and on the size of up
    offset: float = 0.0
    bare: bool = False  # leaves out the first factor

    def __call__(self, gate: Array, up: Array) -> Array:
        if self.limit < math.inf:
            gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        opening = jax.nn.sigmoid(gate * (self.slope + self.cubic * gate * gate if self.cubic else self.slope))
        return (opening if self.bare else gate * opening) * (up + self.offset)


SILU, SIGMOID = GatedActivation(), GatedActivation(bare=True)
GELU = GatedActivation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))  # its form with tanh, as a sigmoid


class MatmulInput(NamedTuple):
    """A matmul's activations, with the norm or gate before it and the residual after it, for a route to fuse."""

    x: Array  # [rows, inputs]
    live: Array  # bool [rows]; the results of the others may be anything
    gain: Array | None = None  # of an RMS norm
    epsilon: float = 0.0
    gate: GatedActivation | None = None  # then x is twice as wide, and its first half gates its second
    residual: Array | None = None
    output_gate: GatedActivation | None = None  # only for a route that `gates_outputs`; the result is then half as wide

    def inputs(self) -> Array:
        if self.gate:
            return self.gate(*jnp.split(self.x, 2, axis=-1))
        return rms_norm(self.x, self.gain, self.epsilon)

    def reordered(self, order: Array) -> "MatmulInput":
        """With input `order[i]` in place i."""
        x = self.x[:, jnp.concatenate([order, order + len(order)]) if self.gate else order]
        return self._replace(x=x, gain=None if self.gain is None else self.gain[order])

    def finish(self, y: Array) -> Array:
        """What follows the matmul."""
        y = self.output_gate(*jnp.split(y, 2, axis=-1)) if self.output_gate else y
        return y if self.residual is None else self.residual + y


def rms_norm(x: Array, gain: Array | None, epsilon: float) -> Array:
    """Without a gain there is no norm."""
    return x if gain is None else x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon) * gain
