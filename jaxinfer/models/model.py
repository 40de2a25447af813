"""A model: its weights, and everything static that a program needs to run them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax import Array

from jaxinfer.backends.route import Route
from jaxinfer.hub import CopiedSource
from jaxinfer.kv_cache.cache import Cache, CacheLayout
from jaxinfer.models.config import Config
from jaxinfer.models.lora import Adapters
from jaxinfer.models.weights import Params, build_params, count_weights
from jaxinfer.quant.arrays import Weight, formats_in
from jaxinfer.sharding import REPLICATED, Placement


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Model:
    """A loaded model: a pytree whose leaves are its weights, with its config, route and placement."""

    params: Params
    config: Config = field(metadata={"static": True})
    route: Route = field(metadata={"static": True})
    dtype: str = field(metadata={"static": True})  # of the cache, and of matrices that are not quantized
    end_tokens: tuple[int, ...] = field(metadata={"static": True})
    unpadded_vocab_size: int = field(metadata={"static": True})  # ids >= this only pad the vocabulary
    kv_dtype: str | None = field(default=None, metadata={"static": True})  # of the cache, if it has 8 bits
    placement: Placement = field(default=Placement(), metadata={"static": True})
    files: CopiedSource | None = field(default=None, metadata={"static": True})  # its config and its tokenizer
    adapters: Adapters | None = None  # set only inside a program; see `with_adapters`

    def __repr__(self) -> str:
        name = self.files.original if self.files else "no name"
        devices = self.placement.shards
        size = f"{count_weights(self.config):,} weights in {self.precision}"
        where = f", on {devices} devices" if devices > 1 else ""
        return f"Model({name}, {size}, route {self.route.name}{where})"

    @property
    def quant(self) -> str | None:
        """The format of the layers' matrices. Several are joined by a plus."""
        return "+".join(sorted({kind.name for kind in formats_in(self.params.layers)})) or None

    @property
    def precision(self) -> str:
        """The formats of the weights and the cache, in words."""
        return (self.quant or self.dtype) + (f" with an {self.kv_dtype} cache" if self.kv_dtype else "")

    @property
    def head(self) -> Weight:
        return self.params.embedding if self.params.head is None else self.params.head

    @property
    def cache_layout(self) -> CacheLayout:
        """The cache's layout on one device."""
        return cache_layout(self.config, self.kv_dtype or self.route.pool_dtype(self.dtype), self.placement.shards)

    @property
    def expert_bytes(self) -> int:
        return bytes_of([(layer.experts_gate_up, layer.experts_down) for layer in self.params.layers])

    @property
    def dense_bytes(self) -> int:
        """The bytes of weights that every pass reads whole: not experts, nor an embedding that is not the head."""
        params = self.params
        outside_layers = params.layer_projection, params.final_norm, params.final_streams_down, params.final_streams_up
        return bytes_of((params.layers, outside_layers, self.head)) - self.expert_bytes

    def bytes_read(self, nodes: int) -> int:
        """The bytes of weights that a pass over `nodes` tokens reads, if each token picks its experts at random."""
        experts = self.config.experts
        return self.dense_bytes + (round(self.expert_bytes * experts.fraction_read(nodes)) if experts else 0)

    def empty_cache(self, batch: int, capacity: int) -> Cache:
        return Cache.empty(self.cache_layout, self.route, batch, capacity)

    @property
    def param_specs(self) -> Params:
        """The `PartitionSpec` of each weight: split over the mesh, or replicated."""
        split = self.placement.sharded
        shards = self.placement.shards
        return build_params(self.config, lambda spec: split if spec.is_split(shards) else REPLICATED)

    def with_adapters(self, adapters: Adapters | None) -> "Model":
        """Inside `on_each_device`: returns the model with this device's shard of `adapters`, which come replicated."""
        return replace(self, adapters=adapters and adapters.shard(self.config, self.placement))

    def with_adapter_indices(self, indices: Array) -> "Model":
        """Returns the model with an adapter chosen for each row; see `Adapters.indices`."""
        return replace(self, adapters=self.adapters and self.adapters._replace(indices=indices))

    def on_each_device(
        self, program: Callable[..., Any], *inputs: Any, outputs: Any = REPLICATED
    ) -> Callable[..., Any]:
        """Binds program(model, ...) to the model. The rest is as in `Placement.shard_map`."""
        specs = replace(self, params=self.param_specs)
        return functools.partial(self.placement.shard_map(program, (specs, *inputs), outputs), self)


def bytes_of(weights: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(weights))


@functools.cache
def cache_layout(config: Config, dtype: str, shards: int = 1) -> CacheLayout:
    mixers = [block.mixer.shard(shards) for block in config.blocks]
    storing = [mixer.pool_layout(dtype) for mixer in mixers if not mixer.shares_cache]
    sharing = [mixer.pool_layout(dtype) for mixer in mixers if mixer.shares_cache]
    return CacheLayout.of(storing, sharing, [block.histories for block in config.blocks])


def cache_bytes_of(models: Sequence[Model], tokens: int = 0, slots: int = 0) -> int:
    """The memory that those models' caches take on each device."""
    layouts = [model.cache_layout for model in models]
    return sum(tokens * layout.bytes_per_token + slots * layout.bytes_per_slot for layout in layouts)
