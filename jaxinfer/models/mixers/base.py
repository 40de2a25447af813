"""The interface of mixers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from jax import Array

from jaxinfer.kv_cache.cache import Entry
from jaxinfer.kv_cache.pool import PoolLayout
from jaxinfer.models.layer import Layer, LayerContext
from jaxinfer.models.weight_spec import WeightSpec


class Mixer(ABC):
    """A kind of layer that mixes tokens, such as attention. A subclass is a frozen dataclass of its shape."""

    weights_type: ClassVar[type[Layer]]  # made with `layer_record`

    @property
    def shares_cache(self) -> bool:
        """Whether this layer stores nothing, and reads the cache of the last layer with the same `pool_layout`.

        Layers that share a cache come after all the layers that store one.
        """
        return False

    @property
    def histories(self) -> Mapping[str, PoolLayout]:
        """What the layer caches beside its `pool_layout`, by name; see `LayerContext.for_history`."""
        return {}

    @abstractmethod
    def weight_specs(self, layer: int, hidden_size: int) -> Iterator[WeightSpec]:
        """A spec for each field that `weights_type` adds, and that this mixer uses."""

    @abstractmethod
    def pool_layout(self, dtype: str) -> PoolLayout:
        """How one such layer is cached. `dtype` is the type that the model stores keys and values in."""

    @abstractmethod
    def shard(self, shards: int) -> Self:
        """The part of this mixer that runs on one of that many devices."""

    @abstractmethod
    def obstacles_to_sharding(self, shards: int) -> Iterator[str]:
        """Yields a phrase, such as "9 heads", for each count that does not divide among `shards` devices."""

    @abstractmethod
    def apply(self, context: LayerContext[Any], x: Array) -> tuple[Array, Entry]:
        """Returns x, [batch * nodes, hidden], plus the mixer's output; and the entry from `context.read_cache`."""

    def fingerprint_numbers(self) -> Iterator[float]:
        """Yields the settings that change the mixer's output and that its weights' shapes do not show.

        By default every setting is included.
        """
        yield from repr(self).encode()


def head_obstacles(heads: int, key_heads: int, shards: int) -> Iterator[str]:
    """Yields a phrase for each head count that does not divide among `shards` devices.

    With more devices than key heads, several devices hold a copy of the same key head.
    """
    if heads % shards:
        yield f"{heads} heads"
    if key_heads % shards and shards % key_heads:
        yield f"{key_heads} key heads"
