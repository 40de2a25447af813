"""What the codes of quantized weights, and their scales, stand for."""

import jax.numpy as jnp
from jax import Array

from jaxinfer.formats import Element, Scale


def decode(codes: Array, kind: Element | Scale) -> Array:
    """What each code stands for, in float32. Four-bit codes come one to a byte."""
    match kind:
        case "int8":
            codes = codes.view(jnp.int8)
        case "e4m3":
            codes = codes.view(jnp.float8_e4m3fn)
        case "e2m1":  # XLA does not compile its own types for this and the next on a GPU
            bits = codes.astype(jnp.uint16)  # set in a float16, a code is too small by a power of two
            return ((bits & 8) << 12 | (bits & 7) << 9).view(jnp.float16).astype(jnp.float32) * 2.0**14
        case "e8m0":
            return (codes.astype(jnp.uint32) << 23).view(jnp.float32)
    return codes.astype(jnp.float32)


def encode(values: Array, kind: Element | Scale) -> Array:
    """The inverse of `decode`, for values that a code stands for."""
    match kind:
        case "int8":
            return values.astype(jnp.int8).view(jnp.uint8)
        case "e4m3":
            return values.astype(jnp.float8_e4m3fn).view(jnp.uint8)
        case "e2m1":
            size = jnp.abs(values)
            return (jnp.minimum(size + jnp.minimum(size, 2), 7) + 8 * (values < 0)).astype(jnp.uint8)
        case "e8m0":
            return (values.view(jnp.uint32) >> 23).astype(jnp.uint8)
    return values.astype(jnp.float16 if kind == "float16" else jnp.uint8)


def nearest(x: Array, kind: Element | Scale) -> Array:
    """The nearest float32 that a code stands for."""
    match kind:
        case "int8":
            return jnp.clip(jnp.rint(x), -127, 127)
        case "int4" | "uint8":
            return jnp.clip(jnp.rint(x), 0, 15 if kind == "int4" else 255)
        case "float16":
            return _nearest_float(x, mantissa_bits=10, smallest_normal=2**-14, largest=65504)
        case "e4m3":
            return _nearest_float(x, mantissa_bits=3, smallest_normal=2**-6, largest=448)
        case "e2m1":
            return _nearest_float(x, mantissa_bits=1, smallest_normal=1, largest=6)
        case "e8m0":
            return _nearest_float(x, mantissa_bits=0, smallest_normal=2**-126, largest=2.0**126)


def _nearest_float(x: Array, mantissa_bits: int, smallest_normal: float, largest: float) -> Array:
    """In arithmetic, since XLA may drop a conversion to a narrow type and back."""
    x = jnp.clip(x, -largest, largest)
    step = (jnp.maximum(jnp.abs(x), smallest_normal).view(jnp.int32) & 0x7F800000) - (mantissa_bits << 23)
    inverse = 0x7F000000 - step
    return jnp.rint(x * inverse.view(jnp.float32)) * step.view(jnp.float32)
