"""Softmax attention, with grouped queries, RoPE, and optionally a sliding window."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.attention import (
    AttentionOptions,
    PagedInputs,
    TreeInputs,
    element_type,
    paged_tree_attention,
)
from jaxinfer.backends.reference.layers import SIGMOID, MatmulInput, RopeInputs
from jaxinfer.backends.route import Route
from jaxinfer.kv_cache.cache import Entry
from jaxinfer.kv_cache.paged import CODE_TYPES, KVEntry, PagedLayout, RingLayout, pages_for
from jaxinfer.kv_cache.pool import Past
from jaxinfer.models.layer import Layer, LayerContext, add_bias, layer_record
from jaxinfer.models.mixers.base import Mixer, head_obstacles
from jaxinfer.models.weight_spec import Segment, WeightSpec
from jaxinfer.quant.arrays import QuantizedKV, Weight


@layer_record
class AttentionLayer(Layer):
    """The weights of a layer whose mixer is attention."""

    qkv: Weight  # the query, key and value projections, stacked
    qkv_bias: Array | None = None
    query_norm: Array | None = None
    key_norm: Array | None = None
    sinks: Array | None = None
    attention_out: Weight
    attention_out_bias: Array | None = None


@dataclass(frozen=True)
class Rope:
    """The frequencies of a layer's rotary position embedding."""

    frequencies: tuple[float, ...]  # radians per position, for each rotated pair of dimensions
    magnitude: float = 1.0


class QueryGrowth(NamedTuple):
    """Llama 4's scaling of queries with their position, which keeps attention sharp in a long context."""

    beta: float
    span: int  # the factor is 1 + beta * log(1 + position // span)


@dataclass(frozen=True)
class Attention(Mixer):
    """The shape and options of an attention layer."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float  # of the scores
    rope: Rope
    window: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    normed: bool = False  # each query and key has an RMS norm
    gated: bool = False  # each query is followed by a gate for its head's output
    sinks: bool = False
    normed_across_heads: bool = False  # a token's queries share one RMS norm, and its keys another
    normed_values: bool = False  # each value has an RMS norm with no gain
    # With "qk", the values are the keys before their norm and RoPE. For "q", see `shares_cache`.
    projections: Literal["qkv", "qk", "q"] = "qkv"
    query_growth: QueryGrowth | None = None

    weights_type = AttentionLayer

    def __str__(self) -> str:
        window = f", window {self.window}" if self.window else ""
        return f"attention ({self.heads} heads of {self.head_size}, {self.kv_heads} for keys{window})"

    @property
    def shares_cache(self) -> bool:
        return self.projections == "q"

    def weight_specs(self, layer: int, hidden_size: int) -> Iterator[WeightSpec]:
        queries = Segment(self.heads, 2 * self.head_size if self.gated else self.head_size)
        keys = Segment(self.kv_heads, self.head_size)
        segments = tuple(queries if part == "q" else keys for part in self.projections)
        yield WeightSpec("qkv", layer, segments, hidden_size, "segments")
        yield WeightSpec("attention_out", layer, (Segment(hidden_size),), self.heads * self.head_size, "inputs")
        if self.qkv_bias:
            yield WeightSpec("qkv_bias", layer, segments, split="segments")
        if self.out_bias:
            yield WeightSpec("attention_out_bias", layer, (Segment(hidden_size),))
        for field, segment in zip(("query_norm", "key_norm"), segments, strict=False):
            if self.normed_across_heads:
                yield WeightSpec(field, layer, (segment,), split="segments")
            elif self.normed:
                yield WeightSpec(field, layer, (Segment(self.head_size),))
        if self.sinks:
            yield WeightSpec("sinks", layer, (Segment(self.heads),), split="segments")

    def pool_layout(self, dtype: str) -> PagedLayout:
        if self.window:
            return RingLayout(1, self.kv_heads, self.head_size, dtype, ring_pages=pages_for(self.window))
        return PagedLayout(1, self.kv_heads, self.head_size, dtype)

    def shard(self, shards: int) -> "Attention":
        return replace(self, heads=self.heads // shards, kv_heads=max(1, self.kv_heads // shards))

    def obstacles_to_sharding(self, shards: int) -> Iterator[str]:
        return head_obstacles(self.heads, self.kv_heads, shards)

    def fingerprint_numbers(self) -> Iterator[float]:
        """Yields the settings that go into the model's fingerprint.

        Existing snapshots are named by that fingerprint, so a new setting must yield a number only when it is enabled.
        """
        yield from (self.heads, self.scale, self.window or 0, self.rope.magnitude, *self.rope.frequencies)
        if self.normed_values:
            yield 1
        yield from self.query_growth or ()

    @jax.named_scope("attention")
    def apply(
        self, context: LayerContext[AttentionLayer], x: Array, inputs: MatmulInput | None = None
    ) -> tuple[Array, Entry]:
        """As `Mixer.apply`. If `inputs` is given, the QKV projection reads it in place of the normed x."""
        weights = context.weights
        inputs = inputs or context.normed(x, weights.attention_norm, weights.attention_norm_bias)
        heads, gates = self.project_heads(context, inputs)
        options = AttentionOptions(self.scale, self.window, weights.sinks)
        two_way = context.nodes.two_way
        is_two_way = two_way is not None and (two_way.in_full_layers or self.window is not None)
        mixed, entry = context.read_cache(
            heads,
            functools.partial(attend_after_past, _TwoWayRoute() if is_two_way else context.route, options),
            functools.partial(attend_over_sequences, context.route, context.dtype, options),
        )
        if gates is None:
            rows = MatmulInput(mixed.reshape(len(x), -1), context.live)
        else:
            rows = context.gated(SIGMOID, gates, mixed)
        y = context.project_back(x, "attention_out", rows, weights.attention_out_bias, weights.attention_out_norm)
        return y, entry

    def project_heads(
        self, context: LayerContext[AttentionLayer], inputs: MatmulInput
    ) -> tuple[list[Array], Array | None]:
        """Returns the queries, keys and values, each [batch, nodes, heads, head_size], and any gates."""
        weights = context.weights
        qkv = add_bias(context.project("qkv", inputs), weights.qkv_bias).reshape(len(inputs.x), -1, self.head_size)
        gates = None
        if self.gated:
            pairs, keys_and_values = jnp.split(qkv, [2 * self.heads], axis=1)
            qkv = jnp.concatenate([pairs[:, ::2], keys_and_values], axis=1)
            gates = pairs[:, 1::2]

        kv_heads = self.kv_heads
        gains = weights.query_norm, weights.key_norm
        if self.projections == "q":  # the kernels take a key and a value too, so pad with two zero heads
            qkv = jnp.pad(qkv, [(0, 0), (0, 2), (0, 0)])
            kv_heads = 1
            gains = weights.query_norm, weights.query_norm
        elif self.projections == "qk" or self.normed_values or self.normed_across_heads:
            queries = qkv[:, : self.heads]
            keys = qkv[:, self.heads : self.heads + kv_heads]
            values = qkv[:, -kv_heads:]
            if self.normed_across_heads:
                queries = _norm_across_heads(context, queries, weights.query_norm)
                keys = _norm_across_heads(context, keys, weights.key_norm)
                gains = None, None
            if self.normed_values:
                values = context.norm(values)
            qkv = jnp.concatenate([queries, keys, values], axis=1)

        frequencies = jnp.array(self.rope.frequencies, jnp.float32)
        positions = jax.lax.collapse(context.nodes.positions, 0, 2)
        rope = RopeInputs(positions, frequencies, self.rope.magnitude, *gains, context.epsilon)
        layout: Any = context.cache.layout.pools[context.pool]
        queries, keys, values = context.route.split_heads(qkv, kv_heads, rope, context.live, layout.dtype)
        if growth := self.query_growth:
            spans = (jnp.maximum(positions, 0) // growth.span).astype(jnp.float32)
            queries *= 1 + growth.beta * jnp.log1p(spans)[:, None, None]
        return [context.by_node(part) for part in (queries, keys, values)], gates


class _TwoWayRoute(Route):
    """The kernels assume that a node sees no later node. So XLA does the attention of a picture's own pass."""

    def attention(self, tree: TreeInputs, past: PagedInputs, scoring: AttentionOptions) -> Array:
        return paged_tree_attention(tree, past, scoring, two_way=True)


def _norm_across_heads(context: LayerContext[AttentionLayer], heads: Array, gain: Any) -> Array:
    """[rows, heads, head_size] -> the same. The norm spans the heads of all devices, and `gain` is this device's."""
    local = heads.reshape(len(heads), -1)
    shards = context.placement.shards
    if shards == 1:
        return context.norm(local, gain).reshape(heads.shape)
    # Replicated KV heads do not change the mean, since every head has the same number of copies.
    return (context.norm_in_groups(local, shards * local.shape[1]) * gain).reshape(heads.shape)


def attend_after_past(
    route: Route, options: AttentionOptions, past: Past[PagedLayout], heads: Sequence[Array], mask: Array
) -> tuple[Array, KVEntry]:
    queries, keys, values = heads
    pages = past.layout.view(past.pool, past.rows)
    if past.shared is not None:
        entry = past.shared
    elif past.pending is None:
        entry = pages.entry(keys, values)
    else:
        entry = past.pending.joined(pages.entry(keys, values))
    return pages.attend(route, past.layer, queries, entry, mask, options), entry


def attend_over_sequences(
    route: Route,
    dtype: str,
    options: AttentionOptions,
    layout: PagedLayout,
    heads: Sequence[Array],
    positions: Array,
    shared: Any,
) -> tuple[Array, Any]:
    queries, keys, values = heads
    keys, values = shared or (round_as_cached(keys, layout.dtype), round_as_cached(values, layout.dtype))
    mixed = route.sequence_attention(
        queries.astype(keys.dtype), keys, values, positions, options, causal=True, dtype=dtype
    )
    return mixed, (keys, values)


def round_as_cached(x: Array, dtype: str) -> Array:
    """Rounds keys or values as a cache of that dtype would, so that an uncached pass matches generation."""
    if dtype not in CODE_TYPES:
        return x.astype(element_type(dtype))
    fixed = jax.lax.stop_gradient(x)  # the gradient passes straight through the rounding
    return x - fixed + QuantizedKV.of(fixed, CODE_TYPES[dtype]).dequantize()
