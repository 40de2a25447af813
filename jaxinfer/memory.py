"""Free device memory, and copy-free transfers to the device."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxinfer.host import available_memory

_ALIGNMENT = 64  # bytes; the CPU backend adopts a host array with this alignment instead of copying it


def free_memory(devices: Sequence[Any] = ()) -> int:
    """The free bytes on the fullest of `devices`, or on the default device. CPU devices share the host's memory."""
    by_device = [device.memory_stats() or {} for device in devices or jax.local_devices()[:1]]
    if "bytes_limit" not in by_device[0]:
        return available_memory() // len(by_device)
    return min(stats["bytes_limit"] - stats["bytes_in_use"] for stats in by_device)


def host_buffer(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An empty array that `to_device` need not copy on a CPU. NumPy backs a large one with huge pages."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def to_device(array: np.ndarray, device: Any = None) -> Array:
    """Puts an array on the device. The result may alias `array`, so the caller must not change `array` afterwards."""
    if array.ctypes.data % _ALIGNMENT or not array.flags.c_contiguous:
        aligned = host_buffer(array.shape, array.dtype)
        aligned[...] = array
        array = aligned
    return jax.device_put(array, device, may_alias=True).block_until_ready()
