"""The one forward pass. Prefill is a chain, plain decoding a tree of one node, and speculation a larger tree."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.cache.paged import Entry, Held, PagedCache, PoolLayout
from jaxinfer.models.config import Config
from jaxinfer.ops.route import Route
from jaxinfer.ops.rows import Rows
from jaxinfer.quant.int8 import Int8Weight
from jaxinfer.quant.weight import Weight, matmul, take_rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Layer:
    attention_norm: Array
    qkv: Weight  # the query, key and value projections, stacked
    attention_out: Weight
    mlp_norm: Array
    gate_up: Weight
    down: Weight


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Params:
    embedding: Weight
    layers: tuple[Layer, ...]  # not stacked: XLA would copy each slice before handing it to a kernel
    final_norm: Array
    head: Weight | None  # None when it is the embedding


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Model:
    """A pytree whose leaves are the weights."""

    params: Params = field(repr=False)
    config: Config = field(metadata={"static": True}, repr=False)
    route: Route = field(metadata={"static": True})
    dtype: str = field(metadata={"static": True})  # of the cache, and of matrices that are not quantized
    end_tokens: tuple[int, ...] = field(metadata={"static": True})
    token_count: int = field(metadata={"static": True})  # ids from here up only pad the vocabulary

    @property
    def quant(self) -> str | None:
        return "int8" if isinstance(self.params.embedding, Int8Weight) else None

    @property
    def head(self) -> Weight:
        return self.params.embedding if self.params.head is None else self.params.head

    @property
    def pool_layout(self) -> PoolLayout:
        return pool_layout(self.config, self.route.pool_dtype(self.dtype))


def pool_layout(config: Config, dtype: str) -> PoolLayout:
    return PoolLayout(config.layers, config.kv_heads, config.head_size, dtype)


def build_params(config: Config, make: Callable[[str, int | None, tuple[int, ...]], Any]) -> Params:
    """Calls make(field, layer, shape) for each weight: the largest first, while memory is still empty."""
    table = (config.vocab_size, config.hidden_size)
    return Params(
        embedding=make("embedding", None, table),
        head=None if config.tied_head else make("head", None, table),
        final_norm=make("final_norm", None, (config.hidden_size,)),
        layers=tuple(
            Layer(**{name: make(name, layer, shape) for name, shape in config.layer_shapes.items()})
            for layer in range(config.layers)
        ),
    )


def forward(
    model: Model, tokens: Array, mask: Array, cache: PagedCache, held: Held | None = None
) -> tuple[Array, list[Entry]]:
    """Runs new tokens after the cached ones.

    Args:
        tokens: [batch, nodes].
        mask: bool [batch, nodes, nodes]. A node sees itself and its ancestors, which gives it its
            position. A node that sees nothing is padding.
        held: nodes of earlier passes. The new ones join them, and the mask and the entries span them all.

    Returns:
        Hidden states, [batch, nodes, hidden], and each layer's entry for `cache.commit`.
    """
    config, route = model.config, model.route
    batch, nodes = tokens.shape
    live = mask.any(axis=-1).ravel()
    positions = (cache.lengths[:, None] + mask.sum(axis=-1, dtype=jnp.int32) - 1).ravel()
    frequencies = jnp.array(config.rope_frequencies, jnp.float32)

    def project(weight: Weight, x: Array, **fused: Any) -> Array:
        return matmul(route, Rows(x, live, epsilon=config.norm_epsilon, **fused), weight, model.dtype)

    @jax.jit  # traced once, and not once for each layer
    def block(x: Array, layer: Layer, index: Array, earlier: tuple[Entry, Array] | None) -> tuple[Array, Entry]:
        with jax.named_scope("attention"):
            qkv = project(layer.qkv, x, gain=layer.attention_norm).reshape(len(x), -1, config.head_size)
            heads = route.split_heads(qkv, config.kv_heads, positions, frequencies, live)
            queries, keys, values = (part.reshape(batch, nodes, -1, config.head_size) for part in heads)
            mixed, entry = cache.attend(route, index, queries, keys, values, mask, earlier)
            x = project(layer.attention_out, mixed.reshape(len(x), -1), residual=x)
        with jax.named_scope("mlp"):
            gate_up = project(layer.gate_up, x, gain=layer.mlp_norm)
            return project(layer.down, gate_up, gated=True, residual=x), entry

    x = take_rows(route, model.params.embedding, tokens.ravel())  # [batch * nodes, hidden]
    entries = []
    for index, layer in enumerate(model.params.layers):
        x, entry = block(x, layer, jnp.int32(index), (held.entries[index], held.size) if held else None)
        entries.append(entry)
    return x.reshape(batch, nodes, -1), entries


def output_logits(model: Model, hidden: Array, live: Array) -> Array:
    """[batch, nodes, hidden] -> float32 [batch, nodes, vocab]."""
    with jax.named_scope("head"):
        rows = Rows(hidden.reshape(live.size, -1), live.ravel(), model.params.final_norm, model.config.norm_epsilon)
        return matmul(model.route, rows, model.head, model.dtype).reshape(*live.shape, -1)
