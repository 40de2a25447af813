"""What the parts of a layer work with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxinfer.cache.layers import Cache
from jaxinfer.models.weights import Layer
from jaxinfer.ops.placement import Placement
from jaxinfer.ops.route import Route
from jaxinfer.ops.rows import Rows


@dataclass(frozen=True)
class LayerPass:
    epsilon: float
    route: Route
    placement: Placement
    mask: Array
    cache: Cache
    weights: Layer
    project: Callable[..., Array]  # (a field's name, rows, any picks); calibration steps in here
    index: Array  # among the layers of its kind
    earlier: Any = None  # its entry of earlier passes, and where this pass goes in it
    stated_positions: Array | None = None  # [batch, nodes], for a mask that is no tree

    @property
    def live(self) -> Array:
        return self.mask.any(axis=-1).ravel()

    @property
    def positions(self) -> Array:
        if self.stated_positions is not None:
            return self.stated_positions.ravel()
        return (self.cache.lengths[:, None] + self.mask.sum(axis=-1, dtype=jnp.int32) - 1).ravel()

    def normed(self, x: Array, gain: Array | None) -> Rows:
        return Rows(x, self.live, gain, self.epsilon)

    def by_node(self, x: Array) -> Array:
        """[batch * nodes, ...] -> [batch, nodes, ...]."""
        return x.reshape(*self.mask.shape[:2], *x.shape[1:])

    def project_back(
        self, x: Array, name: str, rows: Rows, bias: Array | None = None, gain: Array | None = None
    ) -> Array:
        """The last matmul of half a layer, and the sum with x."""
        if self.placement.shares == 1 and bias is None and gain is None:
            return self.project(name, rows._replace(residual=x))
        y = plus(self.placement.total(self.project(name, rows)), bias)
        return x + (y if gain is None else self.route.prepare(self.normed(y, gain)))


def plus(x: Array, bias: Array | None) -> Array:
    return x if bias is None else x + bias
