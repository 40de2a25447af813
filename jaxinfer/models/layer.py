"""What the parts of a decoder layer share: the record of its weights, and the pass that is running it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Generic, NamedTuple, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.layers import GatedActivation, LayerNorm, MatmulInput
from jaxinfer.backends.route import Route
from jaxinfer.kv_cache.cache import CacheLayout, Entry, LayerRead, PassCache, PendingEntries
from jaxinfer.kv_cache.pool import Pending
from jaxinfer.models.pictures import TwoWayAttention
from jaxinfer.quant.arrays import Weight
from jaxinfer.sharding import Placement


@dataclass(frozen=True, kw_only=True)
class Layer:
    """The weights that a layer may have around any mixer; None where it has none. Each mixer's subclass adds more."""

    attention_norm: Array | None = None  # before the mixer
    attention_norm_bias: Array | None = None  # a norm that has a bias is a layer norm
    attention_out_norm: Array | None = None  # after the mixer

    mlp_norm: Array | None = None
    mlp_norm_bias: Array | None = None
    gate_up: Weight | None = None  # only the up projection, if the activation has no gate
    gate_up_bias: Array | None = None
    down: Weight | None = None
    down_bias: Array | None = None
    mlp_out_norm: Array | None = None

    router: Weight | None = None  # a row for each expert, and then any row for the shared expert
    router_bias: Array | None = None
    choice_bias: Array | None = None  # added to the experts' scores to pick them, and not to weigh them
    experts_in: Weight | None = None  # these two surround experts that work on a latent
    experts_out: Weight | None = None
    experts_gate_up: Weight | None = None  # each expert's matrix in turn
    experts_gate_up_bias: Array | None = None
    experts_down: Weight | None = None
    experts_down_bias: Array | None = None
    router_norm: Array | None = None
    expert_scales: Array | None = None
    experts_norm: Array | None = None
    experts_out_norm: Array | None = None
    shared_out_norm: Array | None = None

    input_gate: Weight | None = None  # gates the token's per-layer embedding
    input_out: Weight | None = None
    input_out_norm: Array | None = None
    output_scale: Array | None = None

    attention_streams_norm: Array | None = None  # see `hyper_connections`
    attention_streams_down: Weight | None = None
    attention_streams_up: Weight | None = None
    mlp_streams_norm: Array | None = None
    mlp_streams_down: Weight | None = None
    mlp_streams_up: Weight | None = None

    ngram_kv: Weight | None = None  # a key for each stream, and then one value; see `ngrams`
    ngram_query_norm: Array | None = None
    ngram_key_norm: Array | None = None
    ngram_convolution_norm: Array | None = None
    ngram_convolution: Array | None = None  # [channels, taps]


Weights = TypeVar("Weights", bound=Layer)


@dataclass_transform(frozen_default=True, kw_only_default=True)
def layer_record(cls: type[Weights]) -> type[Weights]:
    """Makes a subclass of `Layer` a dataclass and a pytree.

    The mixer's weights come right after `attention_norm` among the leaves. Fingerprints depend on that order.
    """
    cls = dataclass(frozen=True, kw_only=True)(cls)
    first, *rest = (weight.name for weight in fields(Layer))
    mixer_fields = [weight.name for weight in fields(cls) if weight.name not in (first, *rest)]
    return jax.tree_util.register_dataclass(cls, data_fields=[first, *mixer_fields, *rest], meta_fields=[])


class Nodes(NamedTuple):
    """The positions of a pass's new tokens, and which of the new tokens each token attends to."""

    positions: Array  # int32 [batch, nodes], for RoPE; with M-RoPE, it may be [batch, nodes, pairs]
    live: Array  # bool [batch, nodes]; False for padding
    # bool [batch, nodes, nodes], and wider if there are pending nodes. Padding sees nothing. It is None for
    # `PackedCache` and `NoCache`, which know where each of their sequences starts.
    mask: Array | None = None
    two_way: TwoWayAttention | None = None  # set if the live nodes are one picture, and attend to each other

    @classmethod
    def chain(cls, lengths: Array, live: Array) -> "Nodes":
        """The live nodes follow one another, after each row's `lengths` tokens."""
        mask = jnp.tri(live.shape[1], dtype=bool) & live[:, :, None] & live[:, None, :]
        return cls(lengths[:, None] + jnp.cumsum(live, axis=1, dtype=jnp.int32) - 1, live, mask)

    @classmethod
    def tree(cls, lengths: Array, depths: Array, ancestry: Array) -> "Nodes":
        """Each node sees itself and its ancestors. A root's depth is 0, and that of padding is negative."""
        return cls(lengths[:, None] + depths, depths >= 0, ancestry)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class History:
    """Where one of a layer's histories is cached. The fields are as in `LayerContext`."""

    pool: int = field(metadata={"static": True})
    index: Array
    pending: Pending | None


def histories_of(layout: CacheLayout, layer: int, pending: PendingEntries | None = None) -> dict[str, History]:
    return {
        name: History(place.pool, jnp.int32(place.layer), pending.of_layer(place) if pending else None)
        for name, place in layout.history_places(layer).items()
    }


@dataclass(frozen=True)
class LayerContext(Generic[Weights]):
    """One layer's weights, with the nodes, cache and route of the forward pass that is running it.

    Its methods take activations of [batch * nodes, ...].
    """

    epsilon: float
    route: Route
    dtype: str  # the model's
    placement: Placement
    nodes: Nodes
    cache: PassCache
    weights: Weights
    project: Callable[..., Array]  # (a field's name, rows, optional picks); calibration hooks in here
    pool: int  # an index into `CacheLayout.pools`
    index: Array  # among that pool's layers
    pending: Pending | None = None
    shared: Any = None  # see `Past.shared`
    layer_input: Array | None = None  # [batch * nodes, input_size]: the tokens' embeddings for this layer
    histories: Mapping[str, History] = field(default_factory=dict)
    tokens: Array | None = None  # [batch * nodes]
    look_up_ngrams: Callable[[Array], Array] | None = None  # rows of `Params.ngram_embeddings`
    adds_residual: bool = True  # False between hyper-connections, which add the outputs to the streams themselves

    @property
    def live(self) -> Array:
        return self.nodes.live.ravel()

    def with_epsilon(self, epsilon: float) -> Self:
        return replace(self, epsilon=epsilon)

    def for_history(self, name: str) -> Self:
        """The context in which `read_cache` reads that history."""
        history = self.histories[name]
        return replace(self, pool=history.pool, index=history.index, pending=history.pending, shared=None)

    def residual(self, x: Array) -> Array:
        """What the output of a mixer or an MLP is added to, if its input was x."""
        return x if self.adds_residual else jnp.zeros_like(x)

    def normed(self, x: Array, gain: Array | None, bias: Array | None = None) -> MatmulInput:
        return normed_input(self.route, MatmulInput(x, self.live, gain, self.epsilon), bias)

    def gated(self, gate: GatedActivation, gates: Array, values: Array) -> MatmulInput:
        """Returns a matmul input that stands for `values` gated by `gates`. The gate is not applied yet."""
        halves = [half.reshape(self.live.size, -1) for half in (gates, values)]
        return MatmulInput(jnp.concatenate(halves, axis=1), self.live, gate=gate)

    def norm(self, x: Array, gain: Array | None = None) -> Array:
        """An RMS norm over the last axis. The gain is 1 by default."""
        rows = x.reshape(-1, x.shape[-1])
        gain = jnp.ones(x.shape[-1], jnp.float32) if gain is None else gain
        live = self.live if len(rows) == len(x) else self.live.repeat(len(rows) // len(x))
        return self.route.prepare(MatmulInput(rows, live, gain, self.epsilon)).reshape(x.shape)

    def norm_in_groups(self, x: Array, size: int) -> Array:
        """An RMS norm with no gain over each `size` columns of x. A group may span the columns of several devices."""
        rows, width = x.shape
        if width % size == 0:
            return self.norm(x.reshape(rows, -1, size)).reshape(x.shape)
        normed = self.norm(self.placement.all_gather(x).reshape(rows, -1, size))
        return normed.reshape(rows, self.placement.shards, width)[:, self.placement.index()]

    def by_node(self, x: Array) -> Array:
        """[batch * nodes, ...] -> [batch, nodes, ...]."""
        return x.reshape(*self.nodes.live.shape, *x.shape[1:])

    def read_cache(
        self, inputs: Any, after_past: Callable[..., Any], over_sequences: Callable[..., Any]
    ) -> tuple[Array, Entry]:
        """Mixes `inputs`, a pytree of [batch, nodes, ...], with the earlier tokens. See `LayerRead`."""
        read = LayerRead(self.pool, self.index, after_past, over_sequences, self.pending, self.shared)
        return self.cache.read(read, inputs, self.nodes.mask)

    def project_back(
        self, x: Array, name: str, rows: MatmulInput, bias: Array | None = None, gain: Array | None = None
    ) -> Array:
        """Applies the output projection of a mixer or an MLP, and adds the residual x."""
        x = self.residual(x)
        if self.placement.shards == 1 and bias is None and gain is None:
            return self.project(name, rows._replace(residual=x))
        y = add_bias(self.placement.all_reduce(self.project(name, rows)), bias)
        return x + (y if gain is None else self.norm(y, gain))


def normed_input(route: Route, rows: MatmulInput, bias: Array | None) -> MatmulInput:
    """With a `bias`, the norm that `rows` asks for is a layer norm, and is applied now. A matmul fuses an RMS norm."""
    if bias is None or rows.gain is None:
        return rows
    normed = route.layer_norm(rows.x, jnp.zeros_like(bias), LayerNorm(rows.gain, bias), rows.epsilon, rows.live)
    return MatmulInput(normed, rows.live)


def add_bias(x: Array, bias: Array | None) -> Array:
    return x if bias is None else x + bias
