"""Between a register's bits and the numbers that a PTX type reads in them."""

import functools

import ml_dtypes
import numpy as np

from tests.gpu.ptx.machine import as_dtype

FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "e4m3": ml_dtypes.float8_e4m3fn}


def _packed_element(ptx_type):
    """The type of the floats in a register that holds them as bits, as it does all but a single float32."""
    return None if ptx_type == "f32" else FLOATS.get(ptx_type.removesuffix("x2"))


@functools.cache
def storage(ptx_type):
    """The dtype in which a register holds that type."""
    if ptx_type == "pred":
        return np.dtype(bool)
    if ptx_type == "f32":
        return np.dtype(np.float32)
    if element := _packed_element(ptx_type):
        return np.dtype(f"u{np.dtype(element).itemsize * (2 if ptx_type.endswith('x2') else 1)}")
    return np.dtype(f"{'i' if ptx_type[0] == 's' else 'u'}{int(ptx_type[1:]) // 8}")


def read_numbers(warpgroup, operand, ptx_type):
    """Packed floats come as float32, with one more axis for the elements of a register, the lowest first."""
    bits = warpgroup.read(operand, storage(ptx_type))
    if element := _packed_element(ptx_type):
        return bits[..., None].view(element).astype(np.float32)
    return bits


def write_numbers(warpgroup, name, numbers, ptx_type):
    """Rounds floats to nearest even, and wraps integers."""
    if element := _packed_element(ptx_type):
        bits = np.ascontiguousarray(numbers.astype(element)).view(storage(ptx_type))[..., 0]
    elif ptx_type == "f32":
        bits = numbers.astype(np.float32, copy=False)
    else:
        bits = as_dtype(numbers, storage(ptx_type))
    warpgroup.write(name, bits)
