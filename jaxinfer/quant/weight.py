"""What a model does with a weight, plain or quantized."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxinfer.formats import Format
from jaxinfer.ops.experts import Picks
from jaxinfer.ops.memory import host_buffer, to_device
from jaxinfer.ops.quantized import Quantized, join_nibbles, split_nibbles
from jaxinfer.ops.route import Route
from jaxinfer.ops.rows import Rows

# [outputs, inputs]. A tuple is the runs of rows of a matrix whose parts are stored in different ways.
Weight = Array | Quantized | tuple[Array | Quantized, ...]


def matmul(route: Route, rows: Rows, weight: Weight, dtype: DTypeLike, picks: Picks | None = None) -> Array:
    """[rows, inputs] -> float32 [rows, outputs]. With `picks`, it is `Route.grouped_linear`."""
    if picks is not None:
        assert not isinstance(weight, tuple), "loading refuses such experts"
        return route.grouped_linear(rows, picks, weight, dtype)
    if isinstance(weight, tuple):
        parts = [matmul(route, rows._replace(residual=None, output_gate=None), part, dtype) for part in weight]
        return rows.finish(jnp.concatenate(parts, axis=1))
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


def cut_outputs(weight: Any, rows: np.ndarray) -> Any:
    """Some rows of a weight on the host, in rising order."""
    if isinstance(weight, Quantized):
        return Route().select_rows(weight, rows)  # type: ignore[arg-type]
    if not isinstance(weight, tuple):
        return weight[rows]
    edges = np.cumsum([0, *(part.shape[0] for part in weight)])
    owns = (rows[(rows >= first) & (rows < end)] - first for first, end in itertools.pairwise(edges))
    return stack([cut_outputs(part, own) for part, own in zip(weight, owns, strict=True) if len(own)])


def cut_inputs(weight: Any, first: int, count: int) -> Any:
    """Consecutive columns of a weight on the host. They are whole groups, if it is quantized."""
    if not isinstance(weight, Quantized):
        return weight[:, first : first + count]
    kind = weight.format

    def cut(array: np.ndarray, inputs_each: int) -> np.ndarray:
        own = array[:, first // inputs_each : (first + count) // inputs_each]
        return np.pad(own, [(0, 0), (0, (kind.padded(count) - count) // inputs_each)])

    zeros = None
    if kind.has_zeros:
        nibbles = cut(np.asarray(split_nibbles(weight.zeros.T)), kind.group)
        zeros = join_nibbles(np.pad(nibbles, [(0, 0), (0, nibbles.shape[1] % 2)])).T
    codes, scales = cut(weight.codes, 8 // kind.bits), cut(weight.scales.T, kind.group).T
    return replace(weight, codes=codes, scales=scales, zeros=zeros, shape=(weight.shape[0], count))


def pack(weight: Any, route: Route) -> Any:
    """Lays a weight on the host out for the route."""
    if isinstance(weight, tuple):
        return tuple(pack(part, route) for part in weight)
    return route.pack(weight) if isinstance(weight, Quantized) else weight


def place(weight: Any, route: Route) -> Any:
    """Hands a weight on the host to the default device."""
    return jax.tree.map(to_device, pack(weight, route))


def _alike(one: Any, other: Any) -> bool:
    if isinstance(one, Quantized) and isinstance(other, Quantized):
        return one.format == other.format and np.array_equal(one.order, other.order)
    return not isinstance(one, Quantized) and not isinstance(other, Quantized)


def _concatenate(arrays: Sequence[Any], axis: int) -> np.ndarray:
    shape = list(arrays[0].shape)
    shape[axis] = sum(array.shape[axis] for array in arrays)
    return np.concatenate(arrays, axis, out=host_buffer(tuple(shape), arrays[0].dtype))
