"""The block formats of GGUF files. Their codes and scales are moved into our layouts, and never rounded again."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxinfer.quant.arrays import Quantized, join_nibbles
from jaxinfer.quant.formats import LAYOUTS, MXFP4, Q4_1, Q4_K, Q5_1, Q5_K, Q6_K, Format

FLOATS: dict[str, np.dtype] = {"F32": np.dtype("float32"), "F16": np.dtype("float16"), "BF16": np.dtype(jnp.bfloat16)}

Arrays = dict[str, np.ndarray]  # by the fields of `Quantized`, each [blocks, ...], with a byte for every code


def _cut(blocks: np.ndarray, *sizes: int) -> list[np.ndarray]:
    """Splits each block into fields of `sizes` bytes, followed by a field with the remaining bytes."""
    return np.split(blocks, np.cumsum(sizes), axis=1)


def _as_float16(field: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(field).view(np.float16)


def _unpack_bits(field: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Unpacks `bits`-bit values. Each `run` bytes give the lowest bits of every byte first, and the highest last."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (field.reshape(len(field), -1, 1, run) >> shifts & (1 << bits) - 1).reshape(len(field), -1)


def _q8_0(blocks: np.ndarray) -> Arrays:
    scale, codes = _cut(blocks, 2)
    return {"codes": codes, "scales": _as_float16(scale)}


def _q4_0(blocks: np.ndarray) -> Arrays:
    scale, codes = _cut(blocks, 2)
    return {"codes": _unpack_bits(codes, 4, 16), "scales": _as_float16(scale)}


def _q4_1(blocks: np.ndarray) -> Arrays:
    scale, minimum, codes = _cut(blocks, 2, 2)
    return {"codes": _unpack_bits(codes, 4, 16), "scales": _as_float16(scale), "minimums": _as_float16(minimum)}


def _five_bits(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    return _unpack_bits(low, 4, 16) | np.unpackbits(high, axis=1, bitorder="little") << 4


def _q5_0(blocks: np.ndarray) -> Arrays:
    scale, high, low = _cut(blocks, 2, 4)
    return {"codes": _five_bits(high, low) - 16, "scales": _as_float16(scale)}


def _q5_1(blocks: np.ndarray) -> Arrays:
    scale, minimum, high, low = _cut(blocks, 2, 2, 4)
    return {"codes": _five_bits(high, low), "scales": _as_float16(scale), "minimums": _as_float16(minimum)}


def _k_factors(blocks: np.ndarray) -> tuple[Arrays, np.ndarray]:
    """Unpacks the scales and minimums of Q4_K or Q5_K blocks. Also returns the rest of each block.

    A block has eight 6-bit scales and eight 6-bit minimums, and a float16 factor for each of the two sets.
    The last four scales and the last four minimums are each stored in two pieces, of 2 and 4 bits.
    """
    block_scale, block_minimum, scales, minimums, lows, rest = _cut(blocks, 2, 2, 4, 4, 4)
    factors = {
        "scales": np.hstack([scales & 63, scales >> 6 << 4 | lows & 15]),
        "minimums": np.hstack([minimums & 63, minimums >> 6 << 4 | lows >> 4]),
    }
    # These two types subtract their minimums, and `Quantized` adds its minimums, so the factor is negated.
    return factors | {"block_scales": _as_float16(block_scale), "block_minimums": -_as_float16(block_minimum)}, rest


def _q4_k(blocks: np.ndarray) -> Arrays:
    factors, codes = _k_factors(blocks)
    return factors | {"codes": _unpack_bits(codes, 4, 32)}


def _q5_k(blocks: np.ndarray) -> Arrays:
    factors, codes = _k_factors(blocks)
    high, low = _cut(codes, 32)
    return factors | {"codes": _unpack_bits(low, 4, 32) | _unpack_bits(high, 1, 32) << 4}


def _q6_k(blocks: np.ndarray) -> Arrays:
    low, high, scales, scale = _cut(blocks, 128, 64, 16)
    return {
        "codes": (_unpack_bits(low, 4, 64) | _unpack_bits(high, 2, 32) << 4) - 32,
        "scales": scales,
        "block_scales": _as_float16(scale),
    }


def _mxfp4(blocks: np.ndarray) -> Arrays:
    scale, codes = _cut(blocks, 1)
    return {"codes": _unpack_bits(codes, 4, 16), "scales": scale}


_BYTES_BY_32 = LAYOUTS["int8/32/float16"]
_NIBBLES_BY_32 = LAYOUTS["int4/32/float16"]
_TYPES: dict[str, tuple[Format, Callable[[np.ndarray], Arrays]]] = {
    "Q8_0": (_BYTES_BY_32, _q8_0),
    "Q4_0": (_NIBBLES_BY_32, _q4_0),
    "Q4_1": (Q4_1, _q4_1),
    "Q5_0": (_BYTES_BY_32, _q5_0),
    "Q5_1": (Q5_1, _q5_1),
    "Q4_K": (Q4_K, _q4_k),
    "Q5_K": (Q5_K, _q5_k),
    "Q6_K": (Q6_K, _q6_k),
    "MXFP4": (MXFP4, _mxfp4),
}
FORMATS_BY_TYPE = {name: kind for name, (kind, _) in _TYPES.items()}


def read_blocks(rows: np.ndarray, type_name: str, inputs: int) -> Quantized:
    """Converts raw GGUF blocks, uint8 [outputs, bytes of a row's blocks], to a `Quantized`."""
    kind, unpack = _TYPES[type_name]
    outputs = len(rows)
    found = unpack(rows.reshape(outputs * inputs // kind.unit, -1))
    found["codes"] = join_nibbles(found["codes"]) if kind.bits == 4 else found["codes"]
    arrays: dict[str, Any] = {"row_scales": np.ones(outputs, np.float32)}
    for name, (shape, _) in kind.arrays(outputs, inputs).items():
        if name == "zeros":
            arrays[name] = np.full(shape, 0x88, np.uint8)
        elif name in found:
            values = found[name].reshape(outputs, -1)
            values = np.pad(values, [(0, 0), (0, shape[name == "codes"] - values.shape[1])])
            arrays[name] = values if name == "codes" else values.T
    return Quantized(**arrays, shape=(outputs, inputs), format=kind)
