"""What a model does with a weight, plain or quantized."""

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxinfer.ops.route import Route
from jaxinfer.ops.rows import Rows
from jaxinfer.quant.int8 import Int8Weight

Weight = Array | Int8Weight  # [outputs, inputs]


def matmul(route: Route, rows: Rows, weight: Weight, dtype: DTypeLike) -> Array:
    """[rows, inputs] -> float32 [rows, outputs]."""
    if isinstance(weight, Int8Weight):
        return route.int8_linear(rows, weight.values, weight.scales, weight.shape, dtype)
    return route.linear(rows, weight)


def take_rows(route: Route, weight: Weight, rows: Array) -> Array:
    """[rows] -> float32 [rows, inputs]."""
    if isinstance(weight, Int8Weight):
        return route.int8_rows(weight.values, weight.scales, rows)[:, : weight.shape[1]]
    return weight[rows].astype(jnp.float32)
