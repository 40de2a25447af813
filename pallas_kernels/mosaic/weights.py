"""How each kind of weight gets from its stored bytes to the tensor cores. The matmul's pipeline knows none of this.

A weight works on slabs of 64 outputs by up to 128 inputs. `fetch` loads whatever small arrays a slab needs, one
slab ahead. `multiply` then adds the slab's product. A new format needs a class with those methods, or a line in
`_DECODERS`.

Codes are unpacked two at a time, one from each half of a 32-bit word. Word after word, that yields every second or
fourth input, which is called a plane. The activations are put in the same order, so no weight is repacked.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import BLOCK, CODES_PER_BYTE, ExtraFactors
from pallas_kernels.mosaic.registers import (
    ACCUMULATOR,
    Layout,
    Ref,
    and_or,
    by_rows,
    fragment,
    full,
    iota,
    load,
    load_spread,
    reinterpret,
    spread,
    store,
)
from pallas_kernels.mosaic.target import Target
from pallas_kernels.mosaic.tensor_cores import dot, operand_type, split_into_terms

OUTPUTS = 64  # of a slab

_BFLOAT16_128 = 0x43004300  # in both halves of a word. Its 7 bits of mantissa count ones
_SCALE_BITS = 16  # no scale is over 2**16, but for e8m0


class Slab(NamedTuple):
    """One tile of a weight in shared memory, with its scales and the activations that multiply it."""

    stored: Ref  # [64, the slab's part of a stored row]
    factors: Ref  # shared memory that holds what `stage` stored
    x: Sequence[Ref]  # the terms of [rows, inputs], plane after plane
    x_scales: Ref  # float32 [rows], if x is in FP8


def _static(default: Any = None) -> Any:
    return field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FloatWeight:
    """An unquantized matrix, with the kernel code that multiplies by a slab of it."""

    stored: Any  # [outputs, inputs]

    planes = 1
    inputs_per_element = 1
    result_factor = 1.0

    @property
    def name(self) -> str:
        return self.stored.dtype.name

    @property
    def x_type(self) -> tuple[Any, int]:
        """The activations' type, and their number of terms."""
        return operand_type(self.stored.dtype)

    def factors_type(self, inputs: int) -> Any:
        return None

    def fetch(self, first_output: Array, index: Array, inputs: int) -> tuple[Array, ...]:
        return ()

    def stage(self, factors: Ref, fetched: tuple[Array, ...], index: Array, inputs: int) -> None:
        pass

    def multiply(self, target: Target, total: Array, slab: Slab) -> Array:
        terms = split_into_terms(load(slab.stored, ACCUMULATOR), *self.x_type)
        return dot(target, total, terms, [term.T for term in slab.x])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QuantizedWeight:
    """A quantized matrix, with the kernel code that dequantizes a slab in registers and multiplies by it."""

    stored: Any  # uint8 [outputs, bytes]
    scales: Any  # [groups, outputs]
    zeros: Any  # uint8 [groups / 2, outputs], or None
    extra: ExtraFactors
    element: str = _static()
    scale: str = _static()
    group: int = _static()
    dtype: str = _static()

    @property
    def name(self) -> str:
        return self.element

    @property
    def inputs_per_element(self) -> int:
        return CODES_PER_BYTE[self.element]

    @property
    def planes(self) -> int:
        return 2 * self.inputs_per_element

    @property
    def x_type(self) -> tuple[Any, int]:
        return operand_type(jnp.dtype(self.dtype))

    @property
    def in_pairs(self) -> bool:
        """Whether scales are applied in bfloat16, two weights to an instruction, and not in float32."""
        return self.dtype == "bfloat16"

    @property
    def boost(self) -> int:
        """The exponent-bias correction for FP4 or FP8 bits read as bfloat16, which is folded into the scales."""
        return 0 if self.scale == "e8m0" else max(_DECODERS[self.element].shortfall - _SCALE_BITS, 0)

    @property
    def result_factor(self) -> float:
        """The rest of the shortfall, which would make a scale overflow."""
        return 2.0**_SCALE_BITS if self.boost else 1.0

    @property
    def middle_code(self) -> int:
        """Is taken off four-bit codes that have a minimum, so that no two large terms cancel in bfloat16."""
        return 8 if self.element == "int4" and self.extra.minimums is not None else 0

    def factors_type(self, inputs: int) -> Any:
        """The scales, and then any zero points or minimums, of a slab's groups."""
        parts = 1 + (self.zeros is not None or self.extra.minimums is not None)
        return plgpu.SMEM((parts, inputs // self.group, OUTPUTS), jnp.uint32)

    def fetch(self, first_output: Array, index: Array, inputs: int) -> Any:
        """Loads the scales, the zeros and the extra factors of slab number `index`."""
        groups, outputs = inputs // self.group, pl.ds(first_output, OUTPUTS)

        def rows(array: Ref, first: Array, count: int) -> Array | None:
            layout = _one_to_a_lane((count, OUTPUTS))
            return None if array is None else load(array.at[pl.ds(first, count), outputs], layout)

        def of_block(array: Ref) -> Array | None:
            layout = _one_to_a_lane((groups, OUTPUTS)).reduce(0)
            return (
                None if array is None else load(array.at[index >> (BLOCK // inputs).bit_length() - 1, outputs], layout)
            )

        extra = ExtraFactors(rows(self.extra.minimums, index * groups, groups), *map(of_block, self.extra[1:]))
        return (
            rows(self.scales, index * groups, groups),
            rows(self.zeros, index * groups >> 1, pl.cdiv(groups, 2)),
            extra,
        )

    def stage(self, factors: Ref, fetched: Any, index: Array, inputs: int) -> None:
        """Decodes each scale once, for the four lanes that use it."""
        groups, extra = inputs // self.group, fetched[2]

        def decoded(codes: Array, of_block: Array | None) -> Array:
            values = _decode_scale(codes, self.scale)
            if of_block is None:
                return values
            return values * spread(of_block.astype(jnp.float32), codes.shape, 1, _one_to_a_lane(codes.shape))

        def as_words(values: Array) -> Array:
            return _as_pair(values) if self.in_pairs else lax.bitcast_convert_type(values, jnp.uint32)

        scales = decoded(fetched[0], extra.block_scales) * 2.0**self.boost
        store(factors.at[0], as_words(scales))
        if extra.minimums is not None:
            store(factors.at[1], as_words(decoded(extra.minimums, extra.block_minimums) + scales * self.middle_code))
        if self.zeros is not None:
            # The even groups' come first, and then the odd ones'.
            packed = fetched[1].astype(jnp.uint32)
            shifts: list[Any] = [0, 4] if groups > 1 else [((index & 1) * 4).astype(jnp.uint32)]
            for half, shift in enumerate(shifts):
                pairs = (packed >> shift & 15) * 0x00010001 | _BFLOAT16_128
                store(factors.at[1, pl.ds(half * len(packed), len(packed))], pairs)

    def multiply(self, target: Target, total: Array, slab: Slab) -> Array:
        words = reinterpret(target, load(slab.stored, fragment(slab.stored.dtype)), jnp.uint32)
        groups, word_layout = slab.factors.shape[1], fragment(words.dtype)

        def pairs(rows: list[Ref]) -> Array:
            return reinterpret(target, _for_each_column(rows, words.shape[1], 4, word_layout), jnp.bfloat16)

        decode, shortfall = _DECODERS[self.element]
        planes = [decode(target, words, plane) for plane in range(self.planes)]
        if shortfall and not self.boost:
            planes, shortfall = [_times(target, plane, jnp.bfloat16(2.0**shortfall), shortfall) for plane in planes], 0
        if self.element == "int4":
            places = [group // 2 + group % 2 * (groups // 2) for group in range(groups)]
            offset = (
                128 + self.middle_code if self.zeros is None else pairs([slab.factors.at[1, place] for place in places])
            )
            planes = [plane - offset for plane in planes]

        def for_each_weight(part: int) -> Array:
            rows = [slab.factors.at[part, group] for group in range(groups)]
            if self.in_pairs:
                return pairs(rows)
            return lax.bitcast_convert_type(_for_each_column(rows, 2 * words.shape[1], 8, ACCUMULATOR), jnp.float32)

        scales = for_each_weight(0)
        planes = [_times(target, plane, scales, shortfall) for plane in planes]
        if self.extra.minimums is not None:
            minimums = for_each_weight(1)
            planes = [plane + minimums for plane in planes]
        weight = jnp.concatenate(planes, axis=1)
        return dot(target, total, split_into_terms(weight, *self.x_type), [term.T for term in slab.x])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Float8Weight(QuantizedWeight):
    """An FP8 matrix that the tensor cores multiply by FP8 activations. Scales are applied to the sums."""

    terms: int = _static()  # of the activations

    @property
    def name(self) -> str:
        return "e4m3_by_e4m3"

    @property
    def planes(self) -> int:
        return 1

    @property
    def x_type(self) -> tuple[Any, int]:
        return jnp.float8_e4m3fn, self.terms

    @property
    def in_pairs(self) -> bool:
        return False

    @property
    def boost(self) -> int:
        return 0

    def multiply(self, target: Target, total: Array, slab: Slab) -> Array:
        x_scales = load_spread(slab.x_scales, total.shape, 1, ACCUMULATOR)
        for group in range(slab.factors.shape[1]):
            columns = pl.ds(group * self.group, self.group)
            codes = load(slab.stored.at[:, columns], fragment(slab.stored.dtype))
            weight, x = reinterpret(target, codes, jnp.float8_e4m3fn), [term.at[:, columns].T for term in slab.x]
            # Adding each group in float32 also limits the error of Hopper's FP8 sums, which keep fewer bits.
            sums = dot(target, full(total.shape, 0, ACCUMULATOR), [weight], x)
            scales = load_spread(slab.factors.at[0, group], total.shape, 0, ACCUMULATOR)
            total += sums * (lax.bitcast_convert_type(scales, jnp.float32) * x_scales)
        return total


Weight = FloatWeight | QuantizedWeight


def _one_to_a_lane(shape: tuple[int, ...]) -> Layout:
    """A row of scales may start at any address, so it is not read in vectors."""
    return by_rows(*shape, vector=1)


def _for_each_column(groups: list[Ref], columns: int, tile: int, layout: Layout) -> Array:
    """[64, columns], from each group's vector of 64. The layout's tiles are `tile` wide, and hold up to two groups."""
    width = columns // len(groups)
    pieces = [load_spread(group, (OUTPUTS, max(width, tile)), 0, layout) for group in groups]
    if width < tile:
        is_first = iota((OUTPUTS, tile), 1, layout) < width
        pieces = [jnp.where(is_first, first, second) for first, second in zip(pieces[::2], pieces[1::2], strict=True)]
    return jnp.concatenate(pieces, axis=1)


def _as_pair(x: Array) -> Array:
    """float32 -> a word with the nearest bfloat16 in both halves."""
    return lax.bitcast_convert_type(x.astype(jnp.bfloat16), jnp.uint16).astype(jnp.uint32) * 0x00010001


def decode_e4m3(codes: Array) -> Array:
    """Converts to float32, also on cards with no such instruction. Read as a float16, a code is 256 times too small."""
    bits = codes.astype(jnp.uint16)
    return lax.bitcast_convert_type((bits & 128) << 8 | (bits & 127) << 7, jnp.float16).astype(jnp.float32) * 256


def _decode_scale(codes: Array, kind: str) -> Array:
    if kind == "e8m0":
        return lax.bitcast_convert_type(codes.astype(jnp.uint32) << 23, jnp.float32)
    if kind == "e4m3":
        return decode_e4m3(codes)
    if kind == "int8":
        return ((codes.astype(jnp.int32) ^ 128) - 128).astype(jnp.float32)
    return (codes if kind == "float16" else codes.astype(jnp.int32)).astype(jnp.float32)


def _biased(target: Target, words: Array, mask: int) -> Array:
    """128 plus the bits under the mask."""
    return reinterpret(target, and_or(target, words, mask, _BFLOAT16_128), jnp.bfloat16)


def _int4(target: Target, words: Array, plane: int) -> Array:
    """128 more than the code."""
    return _biased(target, words >> 4 * plane, 0x000F000F)


def _int8(target: Target, words: Array, plane: int) -> Array:
    """(128 + the low seven bits) - (128, or 256 with the sign bit)."""
    words >>= 8 * plane
    return _biased(target, words, 0x007F007F) - _biased(target, words, 0x00800080)


def _e4m3(target: Target, words: Array, plane: int) -> Array:
    sign, rest = (words, words >> 4) if plane else (words << 8, words << 4)
    return reinterpret(target, sign & jnp.uint32(0x80008000) | rest & 0x07F007F0, jnp.bfloat16)


def _e2m1(target: Target, words: Array, plane: int) -> Array:
    """One multiplication makes two shifted copies of a code: one for its sign, and one for the rest."""
    shift = 4 * (plane % 2)
    codes = words >> 8 * (plane // 2) & 0x000F000F << shift
    return reinterpret(target, codes * (0x1040 >> shift) & jnp.uint32(0x81C081C0), jnp.bfloat16)


class _Decoder(NamedTuple):
    plane: Callable[[Target, Array, int], Array]  # from uint32 [64, n] to bfloat16 [64, 2 * n], with no rounding
    shortfall: int = 0  # a narrow float, set in the bits of bfloat16, is too small by this power of two


_DECODERS = {
    "int4": _Decoder(_int4),
    "int8": _Decoder(_int8),
    "e4m3": _Decoder(_e4m3, 120),
    "e2m1": _Decoder(_e2m1, 126),
}


def _times(target: Target, plane: Array, factor: Array, shortfall: int) -> Array:
    """plane * factor. A narrow float's smallest values are subnormal, which XLA takes for zero on a CPU."""
    if not (target.interpret and shortfall):
        return plane.astype(factor.dtype) * factor
    bits = plane.view(jnp.uint16).astype(jnp.int32)
    exponent, mantissa = bits >> 7 & 0xFF, bits & 0x7F
    size = jnp.where(exponent > 0, (mantissa + 128) << exponent >> 1, mantissa) * 2.0 ** (shortfall - 133)
    return (jnp.where(bits >> 15, -size, size) * (factor.astype(jnp.float32) * 2.0**-shortfall)).astype(factor.dtype)
