"""The formats of quantized weights: what a code stands for, and how many share a scale."""

from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
from jax import Array

Element = Literal["int8", "int4", "e4m3", "e2m1"]
Scale = Literal["float16", "uint8", "e4m3", "e8m0"]

_SPAN = 64  # inputs that a kernel takes at a time
_E2M1_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@dataclass(frozen=True)
class Format:
    name: str
    element: Element
    group: int  # consecutive inputs that share a scale
    scale: Scale

    @property
    def layout(self) -> str:
        """What tells formats of one name apart, in a checkpoint and to the CPU kernels."""
        return f"{self.element}/{self.group}/{self.scale}"

    @property
    def bits(self) -> int:
        return 4 if self.element in ("int4", "e2m1") else 8

    @property
    def has_zeros(self) -> bool:
        return self.element == "int4"

    def padded(self, inputs: int) -> int:
        return inputs + -inputs % max(self.group, _SPAN)

    def arrays(self, outputs: int, inputs: int) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and dtype of each array of a `Quantized`."""
        groups = self.padded(inputs) // self.group
        return {
            "codes": ((outputs, self.padded(inputs) * self.bits // 8), "uint8"),
            "scales": ((groups, outputs), "float16" if self.scale == "float16" else "uint8"),
            "row_scales": ((outputs,), "float32"),
            **({"zeros": ((-(-groups // 2), outputs), "uint8")} if self.has_zeros else {}),
        }


INT8 = Format("int8", "int8", 64, "float16")
INT4 = Format("int4", "int4", 32, "uint8")
FP8 = Format("fp8", "e4m3", 64, "float16")
MXFP4 = Format("mxfp4", "e2m1", 32, "e8m0")
NVFP4 = Format("nvfp4", "e2m1", 16, "e4m3")

FORMATS = {one.name: one for one in (INT8, INT4, FP8, MXFP4, NVFP4)} | {"fp4": NVFP4}  # by the value of `quant`
_OF_OTHER_TOOLS = Format("int8", "int8", 32, "float16"), *(Format("int4", "int4", n, "float16") for n in (32, 64, 128))
LAYOUTS = {one.layout: one for one in (*FORMATS.values(), *_OF_OTHER_TOOLS)}  # all that have kernels


def decode(codes: Array, kind: Element | Scale) -> Array:
    """What each code stands for, in float32. Four-bit codes come one to a byte."""
    match kind:
        case "int8":
            codes = codes.view(jnp.int8)
        case "e4m3":
            codes = codes.view(jnp.float8_e4m3fn)
        case "e2m1":  # XLA does not compile its own types for this and the next on a GPU
            return jnp.array(_E2M1_MAGNITUDES, jnp.float32)[codes & 7] * jnp.where(codes & 8, -1, 1)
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
