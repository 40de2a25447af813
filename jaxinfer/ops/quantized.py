"""The two kinds of quantized array: a matrix of weights, and keys or values in an 8-bit cache."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.formats import Element, Format
from jaxinfer.ops.codes import decode, encode, nearest


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    """A matrix of (code - zero) * scale * row scale. Inputs are padded to whole groups, and to a multiple of 64.

    The shapes here are those of a checkpoint, and of the XLA and Pallas routes. `Route.pack` may make others.
    Where two values share a byte, the even one has the low nibble. The arrays are NumPy's until they are placed.
    """

    codes: Any  # uint8 [outputs, inputs * bits / 8]
    scales: Any  # float16 or uint8 [groups, outputs]
    row_scales: Any  # float32 [outputs]
    shape: tuple[int, int] = field(metadata={"static": True})  # outputs and inputs, unpadded
    format: Format = field(metadata={"static": True})
    zeros: Any = None  # uint8 [groups / 2, outputs], for int4 alone
    order: Any = None  # int32 [inputs]: the input that each column multiplies, if they are not in order

    def dequantize(self) -> Array:
        """float32 [outputs, inputs], with the columns as stored."""
        (outputs, inputs), groups = self.shape, len(self.scales)
        codes = split_nibbles(self.codes) if self.format.bits == 4 else jnp.asarray(self.codes)
        values = decode(codes, self.format.element).reshape(outputs, groups, -1)
        if self.format.has_zeros:
            values -= split_nibbles(self.zeros.T)[:, :groups, None]
        scales = decode(jnp.asarray(self.scales.T), self.format.scale) * self.row_scales[:, None]
        return (values * scales[..., None]).reshape(outputs, -1)[:, :inputs]


def split_nibbles(pairs: Array) -> Array:
    return jnp.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*pairs.shape[:-1], -1)


def join_nibbles(nibbles: Any) -> Any:
    """For an even number of them along the last axis, in NumPy or JAX."""
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


class Scaled(NamedTuple):
    """Vectors of 8-bit codes, with a scale for each."""

    codes: Array  # [..., size]: int8, or uint8 that holds the bits of FP8
    scales: Array  # float32 [..., 1]

    @classmethod
    def of(cls, x: Array, dtype: jnp.dtype) -> "Scaled":
        """Each vector's result depends on that vector alone."""
        element = _element(dtype)
        largest = 127 if element == "int8" else 448
        peaks = jnp.maximum(jnp.abs(x).max(axis=-1, keepdims=True), 1e-25)
        codes = encode(nearest(x * (largest / peaks), element), element).view(dtype)
        # A vectorized maximum may skip NaN, and a sum does not.
        return cls(codes, jnp.where(jnp.isfinite(x.sum(axis=-1, keepdims=True)), peaks * (1 / largest), jnp.nan))

    def dequantize(self) -> Array:
        return decode(self.codes, _element(self.codes.dtype)) * self.scales


def _element(dtype: jnp.dtype) -> Element:
    return "int8" if dtype == jnp.int8 else "e4m3"
