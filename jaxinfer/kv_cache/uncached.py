"""Stands in for the cache in a pass over whole sequences, as training makes. Memory grows only as their length does."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinfer.kv_cache.cache import CacheLayout, Entry, LayerRead


class NoCache(NamedTuple):
    """A `PassCache` for rows that each hold some sequences one after another, and then padding."""

    layout: CacheLayout
    positions: Array  # [batch, length]: from 0 in each sequence, and negative for padding

    def read(self, read: LayerRead, inputs: Any, mask: Array | None) -> tuple[Array, Entry]:
        outputs, content = read.over_sequences(self.layout.pools[read.pool], inputs, self.positions, read.shared)
        return outputs, Entry(content, jnp.float32(0))
