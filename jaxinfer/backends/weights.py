"""Applies a route's operations to a weight of any kind: plain, quantized, or a stack of both."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxinfer.backends.reference.layers import ExpertPicks, MatmulInput
from jaxinfer.backends.route import Route
from jaxinfer.memory import to_device
from jaxinfer.quant.arrays import Quantized, Weight


def matmul(
    route: Route, rows: MatmulInput, weight: Weight, dtype: DTypeLike, picks: ExpertPicks | None = None
) -> Array:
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


def pack(weight: Any, route: Route) -> Any:
    """Converts a weight on the host to the route's layout."""
    if isinstance(weight, tuple):
        return tuple(pack(part, route) for part in weight)
    return route.pack(weight) if isinstance(weight, Quantized) else weight


def unpack_for_xla(weights: Any, route: Route) -> Any:
    """Inside a program: takes a pytree's quantized weights out of the route's packing, for the `xla` route to read."""

    def unpack(weight: Any) -> Any:
        if not isinstance(weight, Quantized):
            return weight
        weight = jax.lax.optimization_barrier(weight)  # or XLA would constant-fold a weight closed over by a jit
        return route.select_rows(weight, jnp.arange(weight.shape[0]))

    return jax.tree.map(unpack, weights, is_leaf=lambda node: isinstance(node, Quantized))


def place(weight: Any, route: Route) -> Any:
    """Packs a weight on the host for the route, and transfers it to the default device."""
    return jax.tree.map(to_device, pack(weight, route))
