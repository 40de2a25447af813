"""Where tokens sit in the passes of a draft model.

A pass has `width` columns, and their keys are held in that many slots after those of the pass before.
The lag is the row's tokens that come before the root and are not yet cached. It goes just before the root:

    pass 1: [lag, lag, root, node, node, -]    pass 2: [node, node, -, -, -, -]
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Slots(NamedTuple):
    of_nodes: Array  # [batch, room]; -1 for a node that the model has not read
    lag: Array  # [batch]

    def of_lag(self, capacity: int) -> Array:
        """bool [batch, capacity]."""
        root, index = self.of_nodes[:, :1], jnp.arange(capacity)
        return (index < root) & (index >= root - self.lag[:, None])

    def of_paths(self, paths: Array, capacity: int) -> Array:
        """bool [batch, n, room] -> [batch, n, capacity]: the lag, and those nodes of each path that were read."""
        on_path = paths[..., None] & (self.of_nodes[:, None, :, None] == jnp.arange(capacity))
        return on_path.any(axis=2) | self.of_lag(capacity)[:, None]


class Seating(NamedTuple):
    """One pass."""

    slots: Slots  # with this pass's nodes
    columns: Array  # [batch, room]; -1 for a node that is not in this pass
    nodes: Array  # [batch, width], where `is_node`
    is_node: Array
    mask: Array  # [batch, width, capacity]

    @classmethod
    def of(
        cls, wanted: Array, ancestry: Array, slots: Slots, first_slot: Array, width: int, capacity: int
    ) -> "Seating":
        """Seats the wanted nodes in order, as far as they fit. So a node never gets in without its parent."""
        lag = jnp.where(wanted[:, 0], slots.lag, 0)[:, None]
        columns = lag + jnp.cumsum(wanted, axis=1, dtype=jnp.int32) - 1
        columns = jnp.where(wanted & (columns < width), columns, -1)
        slots = slots._replace(of_nodes=jnp.where(columns >= 0, first_slot + columns, slots.of_nodes))
        occupants = columns[:, None, :] == jnp.arange(width)[:, None]
        nodes, is_node = occupants.argmax(axis=-1), occupants.any(axis=-1)

        node_mask = slots.of_paths(jnp.take_along_axis(ancestry, nodes[..., None], axis=1), capacity)
        causal = jnp.arange(capacity) <= first_slot + jnp.arange(width)[:, None]
        lag_mask = (jnp.arange(width) < lag)[..., None] & causal & slots.of_lag(capacity)[:, None]
        return cls(slots, columns, nodes, is_node, jnp.where(is_node[..., None], node_mask, lag_mask))

    def update(self, by_node: Array, by_column: Array) -> Array:
        """Puts the pass's results, [batch, width, ...], in their nodes' places in [batch, room, ...]."""
        columns = self.columns.reshape(*self.columns.shape, *[1] * (by_node.ndim - 2))
        return jnp.where(columns >= 0, jnp.take_along_axis(by_column, columns, axis=1), by_node)
