"""The one forward pass. Prefill is a chain, plain decoding a tree of one node, and speculation a larger tree."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.cache.paged import Entry, Held, PagedCache, PoolLayout
from jaxinfer.models.config import Config
from jaxinfer.ops.formats import INT8, Format
from jaxinfer.ops.quantized import Quantized
from jaxinfer.ops.route import Route
from jaxinfer.ops.rows import Rows
from jaxinfer.quant.weight import Weight, formats_in, matmul, take_rows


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
    embedding: Array | Quantized
    layers: tuple[Layer, ...]  # not stacked: XLA would copy each slice before handing it to a kernel
    final_norm: Array
    head: Weight | None = None  # None when it is the embedding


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
    kv_dtype: str | None = field(default=None, metadata={"static": True})  # of the cache, if it has 8 bits

    @property
    def quant(self) -> str | None:
        """The format of the layers' matrices. Several are joined by a plus."""
        return "+".join(sorted({kind.name for kind in formats_in(self.params.layers)})) or None

    @property
    def precision(self) -> str:
        """For people to read."""
        return (self.quant or self.dtype) + (f" with an {self.kv_dtype} cache" if self.kv_dtype else "")

    @property
    def head(self) -> Weight:
        return self.params.embedding if self.params.head is None else self.params.head

    @property
    def pool_layout(self) -> PoolLayout:
        return pool_layout(self.config, self.kv_dtype or self.route.pool_dtype(self.dtype))


def pool_layout(config: Config, dtype: str) -> PoolLayout:
    return PoolLayout(config.layers, config.kv_heads, config.head_size, dtype)


def build_params(config: Config, make: Callable[[str, int | None, tuple[int, ...]], Any]) -> Params:
    """Calls make(field, layer, shape) for each weight: the largest first, while memory is still empty."""
    return Params(
        **{name: make(name, None, shape) for name, shape in config.outer_shapes.items()},
        layers=tuple(
            Layer(**{name: make(name, layer, shape) for name, shape in config.layer_shapes.items()})
            for layer in range(config.layers)
        ),
    )


def count_weights(config: Config) -> int:
    return sum(jax.tree.leaves(build_params(config, lambda field, layer, shape: math.prod(shape))))


def format_of(layer: int | None, kind: Format | None) -> Format | None:
    """The embedding and the head, which are in no layer, are sensitive: if quantized at all, they are int8."""
    return INT8 if kind and layer is None else kind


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
    (batch, nodes), route = tokens.shape, model.route

    @jax.jit  # traced once, and not once for each layer
    def block(x: Array, layer: Layer, index: Array, earlier: tuple[Entry, Array] | None) -> tuple[Array, Entry]:
        def project(name: str, rows: Rows) -> Array:
            return matmul(route, rows, getattr(layer, name), model.dtype)

        return run_layer(model.config, route, layer, project, x, mask, cache, index, earlier)

    x = take_rows(route, model.params.embedding, tokens.ravel())  # [batch * nodes, hidden]
    entries = []
    for index, layer in enumerate(model.params.layers):
        x, entry = block(x, layer, jnp.int32(index), (held.entries[index], held.size) if held else None)
        entries.append(entry)
    return x.reshape(batch, nodes, -1), entries


def run_layer(
    config: Config,
    route: Route,
    layer: Layer,
    project: Callable[[str, Rows], Array],
    x: Array,
    mask: Array,
    cache: PagedCache,
    index: Array,
    earlier: tuple[Entry, Array] | None = None,
) -> tuple[Array, Entry]:
    """`project` multiplies by the layer's matrix of that name, so that calibration can step in there."""
    live = mask.any(axis=-1).ravel()
    positions = (cache.lengths[:, None] + mask.sum(axis=-1, dtype=jnp.int32) - 1).ravel()
    frequencies = jnp.array(config.rope_frequencies, jnp.float32)

    with jax.named_scope("attention"):
        qkv = project("qkv", Rows(x, live, layer.attention_norm, config.norm_epsilon))
        heads = route.split_heads(
            qkv.reshape(len(x), -1, config.head_size), config.kv_heads, positions, frequencies, live
        )
        queries, keys, values = (part.reshape(*mask.shape[:2], -1, config.head_size) for part in heads)
        mixed, entry = cache.attend(route, index, queries, keys, values, mask, earlier)
        x = project("attention_out", Rows(mixed.reshape(len(x), -1), live, residual=x))
    with jax.named_scope("mlp"):
        gate_up = project("gate_up", Rows(x, live, layer.mlp_norm, config.norm_epsilon))
        return project("down", Rows(gate_up, live, gated=True, residual=x)), entry


def output_logits(model: Model, hidden: Array, live: Array) -> Array:
    """[batch, nodes, hidden] -> float32 [batch, nodes, vocab]."""
    with jax.named_scope("head"):
        rows = Rows(hidden.reshape(live.size, -1), live.ravel(), model.params.final_norm, model.config.norm_epsilon)
        return matmul(model.route, rows, model.head, model.dtype).reshape(*live.shape, -1)
