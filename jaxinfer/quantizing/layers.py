"""Calibrated quantization, a layer at a time.

The calibration text goes through the model once. Each matrix is quantized at the moment when its inputs
are known, and then used, so later ones see the errors of those before. One layer is in memory unquantized.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.cache.paged import PagedCache
from jaxinfer.models.config import Config
from jaxinfer.models.decoder import Layer, pool_layout, run_layer
from jaxinfer.ops.formats import Format
from jaxinfer.ops.quantized import Quantized
from jaxinfer.ops.route import Route
from jaxinfer.ops.rows import Rows
from jaxinfer.quant.balancing import awq_factors, energies, smoothing_factors
from jaxinfer.quant.gptq import round_with_feedback
from jaxinfer.quant.rounding import round_to_nearest
from jaxinfer.quant.weight import matmul, place, take_rows

_BALANCING = {"awq": awq_factors, "awq+gptq": awq_factors, "smoothquant": smoothing_factors}

# What scales each matrix's inputs, and so can take its balancing factors: a norm, or a matrix's last rows.
_FEEDERS = {"qkv": "attention_norm", "attention_out": "qkv", "gate_up": "mlp_norm", "down": "gate_up"}


@dataclass
class Calibration:
    config: Config
    route: Route
    dtype: str
    kind: Format
    method: str
    hidden: Array  # [windows, width, hidden]: the inputs of the next layer

    @staticmethod
    def embed(embedding: Quantized, windows: np.ndarray) -> Array:
        rows = take_rows(Route(), jax.tree.map(jnp.asarray, embedding), jnp.asarray(windows.ravel()))
        return rows.reshape(*windows.shape, -1)

    def quantize_layer(self, plain: Mapping[str, Any]) -> dict[str, Any]:
        """Takes and returns the fields of a `Layer`, on the host."""
        (windows, width, _), fields = self.hidden.shape, dict(plain)

        def project(name: str, rows: Rows) -> Array:
            weight, inputs = jnp.asarray(plain[name]), _inputs(rows.x, rows.gain, rows.epsilon, rows.gated)
            evidence = _without_giants(inputs)
            if self.method in _BALANCING:
                ties = self._ties(name)
                factors = _BALANCING[self.method](weight, self.kind, evidence, ties)
                weight, inputs, evidence = weight * factors, inputs / factors, evidence / factors
                feeder, firsts = _FEEDERS[name], np.unique(ties, return_index=True)[1]
                fields[feeder] = _divided(fields[feeder], np.asarray(factors)[firsts])
            if self.method.endswith("gptq"):
                fields[name] = jax.device_get(round_with_feedback(weight, self.kind, evidence))
            else:
                fields[name] = jax.device_get(round_to_nearest(weight, self.kind, energies(evidence)))
            by_window = inputs.reshape(windows, width, -1)
            return rows.plus_residual(_multiply(self.route, by_window, place(fields[name], self.route), self.dtype))

        layout = pool_layout(replace(self.config, layers=1), self.route.pool_dtype(self.dtype))
        x, mask = self.hidden.reshape(windows * width, -1), jnp.tile(jnp.tri(width, dtype=bool), (windows, 1, 1))
        cache = PagedCache.empty(layout, windows, 0)
        x, _ = run_layer(self.config, self.route, Layer(**plain), project, x, mask, cache, jnp.int32(0))
        self.hidden = x.reshape(self.hidden.shape)
        return fields

    def _ties(self, name: str) -> np.ndarray:
        """Which of its feeder's values scales each input. The heads of a group share their values."""
        config, inputs = self.config, np.arange(self.config.layer_shapes[name][1])
        if name != "attention_out":
            return inputs
        head, dimension = np.divmod(inputs, config.head_size)
        return head // (config.heads // config.kv_heads) * config.head_size + dimension


def _divided(feeder: Any, factors: np.ndarray) -> Any:
    if not isinstance(feeder, Quantized):
        return feeder / factors
    divisors = np.pad(factors, (feeder.shape[0] - len(factors), 0), constant_values=1)
    return replace(feeder, row_scales=feeder.row_scales / divisors)


@functools.partial(jax.jit, static_argnames=["epsilon", "gated"])
def _inputs(x: Array, gain: Array | None, epsilon: float, gated: bool) -> Array:
    return Rows(x, jnp.ones(len(x), bool), gain, epsilon, gated).inputs()


@jax.jit
def _without_giants(inputs: Array) -> Array:
    """A text's first token can be a thousand times the size of the rest, and would be all that is fitted."""
    sizes = jnp.linalg.norm(inputs, axis=1, keepdims=True)
    return inputs * jnp.minimum(1, 3 * jnp.median(sizes) / (sizes + 1e-20))


@functools.partial(jax.jit, static_argnames=["route", "dtype"])
def _multiply(route: Route, windows: Array, weight: Quantized, dtype: str) -> Array:
    """A window at a time, the size that the kernels are made for."""
    live = jnp.ones(windows.shape[1], bool)
    return jax.lax.map(lambda x: matmul(route, Rows(x, live), weight, dtype), windows).reshape(-1, weight.shape[0])
