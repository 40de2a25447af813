"""What a model does with a weight, plain or quantized."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxinfer.ops.formats import Format
from jaxinfer.ops.memory import host_buffer, to_device
from jaxinfer.ops.quantized import Quantized
from jaxinfer.ops.route import Route
from jaxinfer.ops.rows import Rows

# [outputs, inputs]. A tuple is the runs of rows of a matrix whose parts are stored in different ways.
Weight = Array | Quantized | tuple[Array | Quantized, ...]


def matmul(route: Route, rows: Rows, weight: Weight, dtype: DTypeLike) -> Array:
    """[rows, inputs] -> float32 [rows, outputs]."""
    if isinstance(weight, tuple):
        parts = [matmul(route, rows._replace(residual=None), part, dtype) for part in weight]
        return rows.plus_residual(jnp.concatenate(parts, axis=1))
    if isinstance(weight, Quantized):
        return route.quantized_linear(rows if weight.order is None else rows.reordered(weight.order), weight, dtype)
    return route.linear(rows, weight)


def take_rows(route: Route, weight: Array | Quantized, rows: Array) -> Array:
    """[rows] -> float32 [rows, inputs]."""
    if not isinstance(weight, Quantized):
        return route.take_rows(weight, rows).astype(jnp.float32)
    values = route.select_rows(weight, rows).dequantize()
    return values if weight.order is None else values[:, jnp.argsort(weight.order)]


def formats_in(weights: Any) -> set[Format]:
    """Those of a pytree's quantized matrices."""
    parts = jax.tree.leaves(weights, is_leaf=lambda node: isinstance(node, Quantized))
    return {part.format for part in parts if isinstance(part, Quantized)}


def quantized_bytes(kind: Format, outputs: int, inputs: int) -> int:
    return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in kind.arrays(outputs, inputs).values())


def stack(parts: Sequence[Any]) -> Any:
    """One matrix on the host from runs of its rows, or a tuple of them if they are not stored alike."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if (end := next((i for i, part in enumerate(parts) if not _alike(first, part)), None)) is not None:
        rest = stack(parts[end:])
        return stack(parts[:end]), *(rest if isinstance(rest, tuple) else [rest])
    if not isinstance(first, Quantized):
        return _concatenate(parts, axis=0)
    axes = {"codes": 0, "row_scales": 0, "scales": 1} | ({"zeros": 1} if first.format.has_zeros else {})
    arrays: dict[str, Any] = {name: _concatenate([getattr(one, name) for one in parts], axes[name]) for name in axes}
    return replace(first, **arrays, shape=(len(arrays["codes"]), first.shape[1]))


def place(weight: Any, route: Route) -> Any:
    """Hands a weight on the host to the device, laid out for the route."""
    if isinstance(weight, tuple):
        return tuple(place(part, route) for part in weight)
    return jax.tree.map(to_device, route.pack(weight) if isinstance(weight, Quantized) else weight)


def _alike(one: Any, other: Any) -> bool:
    if isinstance(one, Quantized) and isinstance(other, Quantized):
        return one.format == other.format and np.array_equal(one.order, other.order)
    return not isinstance(one, Quantized) and not isinstance(other, Quantized)


def _concatenate(arrays: Sequence[Any], axis: int) -> np.ndarray:
    shape = list(arrays[0].shape)
    shape[axis] = sum(array.shape[axis] for array in arrays)
    return np.concatenate(arrays, axis, out=host_buffer(tuple(shape), arrays[0].dtype))
