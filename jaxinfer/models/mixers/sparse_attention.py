"""Qwen4's sparse attention: gated attention over only the tokens that an `Indexer` picks."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.attention import MASKED, as_floats
from jaxinfer.backends.reference.layers import SIGMOID, MatmulInput, RopeInputs
from jaxinfer.backends.route import Route
from jaxinfer.kv_cache.cache import Entry
from jaxinfer.kv_cache.indexed import IndexedEntry, IndexedLayout
from jaxinfer.kv_cache.pool import Past, PoolLayout
from jaxinfer.models.layer import LayerContext, layer_record
from jaxinfer.models.mixers.attention import Attention, AttentionLayer, round_as_cached
from jaxinfer.models.mixers.base import Mixer
from jaxinfer.models.mixers.convolution import ConvolutionLayout, convolve
from jaxinfer.models.mixers.indexer import Indexer
from jaxinfer.models.weight_spec import Segment, WeightSpec
from jaxinfer.quant.arrays import Weight

_BLOCK_QUERIES = 128  # of a pass over whole sequences


@layer_record
class SparseAttentionLayer(AttentionLayer):
    """The weights of a layer whose mixer is sparse attention. Every device has the whole indexer."""

    index_qk: Weight  # the indexer's queries, and then its one key
    index_query_norm: Array
    index_key_norm: Array


@dataclass(frozen=True)
class SparseAttention(Mixer):
    """The shape of a layer of sparse attention."""

    attention: Attention
    indexer: Indexer

    weights_type = SparseAttentionLayer

    def __str__(self) -> str:
        return f"sparse {self.attention} over {self.indexer.picks * self.indexer.group_size} tokens"

    @property
    def histories(self) -> Mapping[str, PoolLayout]:
        channels = self.indexer.size + len(self.attention.rope.frequencies)
        return {"index_inputs": ConvolutionLayout(1, channels, self.indexer.group_size)}

    def weight_specs(self, layer: int, hidden_size: int) -> Iterator[WeightSpec]:
        size = self.indexer.size
        yield from self.attention.weight_specs(layer, hidden_size)
        yield WeightSpec("index_qk", layer, (Segment(self.indexer.heads, size), Segment(1, size)), hidden_size)
        yield WeightSpec("index_query_norm", layer, (Segment(size),))
        yield WeightSpec("index_key_norm", layer, (Segment(size),))

    def pool_layout(self, dtype: str) -> IndexedLayout:
        attention = self.attention
        return IndexedLayout(
            1, attention.kv_heads, attention.head_size, dtype, self.indexer.size, self.indexer.group_size
        )

    def shard(self, shards: int) -> "SparseAttention":
        return replace(self, attention=self.attention.shard(shards))

    def obstacles_to_sharding(self, shards: int) -> Iterator[str]:
        return self.attention.obstacles_to_sharding(shards)

    def fingerprint_numbers(self) -> Iterator[float]:
        yield from self.attention.fingerprint_numbers()
        yield from astuple(self.indexer)

    @jax.named_scope("attention")
    def apply(self, context: LayerContext[Any], x: Array) -> tuple[Array, Entry]:
        weights = context.weights
        inputs = context.normed(x, weights.attention_norm)
        heads, gates = self.attention.project_heads(context, inputs)
        assert gates is not None
        index_heads, history_entry = self._project_index_heads(context, inputs)
        mixed, entry = context.read_cache(
            [*heads, *index_heads],
            functools.partial(self._attend_after_past, context.route),
            functools.partial(self._attend_over_sequences, context.route),
        )
        y = context.project_back(x, "attention_out", context.gated(SIGMOID, gates, mixed), weights.attention_out_bias)
        # XLA repeats the convolution in each fusion that uses it, so the history is in use until attention has run.
        history_entry = history_entry._replace(read_token=history_entry.read_token + entry.read_token)
        return y, entry.with_histories({"index_inputs": history_entry})

    def _project_index_heads(self, context: LayerContext[Any], inputs: MatmulInput) -> tuple[list[Array], Entry]:
        """Returns the index queries, and the index key of the group that would end at each node.

        That key is the mean of the group's projections, and turns by the position of the group's first token. One
        convolution finds both. With M-RoPE, the first position does not follow from the last.
        """
        weights = context.weights
        size = self.indexer.size
        group_size = self.indexer.group_size
        rope = self.attention.rope
        pairs = len(rope.frequencies)
        rows = len(inputs.x)
        projected = context.project("index_qk", inputs).reshape(rows, -1, size)
        positions = jnp.broadcast_to(context.nodes.positions.reshape(rows, -1), (rows, pairs))

        mean_taps = jnp.full((size, group_size), 1 / group_size, jnp.float32)
        first_taps = jnp.zeros((pairs, group_size), jnp.float32).at[:, 0].set(1)
        channels = jnp.concatenate([projected[:, -1], positions.astype(jnp.float32)], axis=1)
        pooled, entry = convolve(context.for_history("index_inputs"), channels, jnp.vstack([mean_taps, first_taps]))
        means, first_positions = jnp.split(pooled, [size], axis=1)

        def normed_and_turned(heads: Array, gain: Array, positions: Array) -> Array:
            frequencies = jnp.array(rope.frequencies, jnp.float32)
            rope_inputs = RopeInputs(positions, frequencies, rope.magnitude, gain, gain, context.epsilon)
            padded = jnp.pad(heads, [(0, 0), (0, 2), (0, 0)])  # the kernels take a key and a value too
            return context.by_node(context.route.split_heads(padded, 1, rope_inputs, context.live)[0])

        queries = normed_and_turned(projected[:, :-1], weights.index_query_norm, positions)
        keys = normed_and_turned(means[:, None], weights.index_key_norm, first_positions.astype(jnp.int32))
        return [queries, keys[:, :, 0]], entry

    def _attend_after_past(
        self, route: Route, past: Past[IndexedLayout], heads: Sequence[Array], mask: Array
    ) -> tuple[Array, IndexedEntry]:
        queries, keys, values, index_queries, index_keys = heads
        layout = past.layout
        pages = layout.kv.view(past.pool.kv, past.rows)
        entry = IndexedEntry(pages.entry(keys, values), layout.to_index_dtype(index_keys))
        if past.pending:
            entry = past.pending.joined(entry)
        cached_index_keys = layout.read_index_keys(route, past.pool, past.layer, past.rows.page_table)
        all_index_keys = as_floats(jnp.concatenate([cached_index_keys, entry.index_keys], axis=1))
        selection = self.indexer.select(route, index_queries, all_index_keys, past.rows, mask)
        mixed = pages.attend_to_selection(route, past.layer, queries, entry.kv, mask, selection, self.attention.scale)
        return mixed, entry

    def _attend_over_sequences(
        self, route: Route, layout: IndexedLayout, heads: Sequence[Array], positions: Array, shared: None
    ) -> tuple[Array, None]:
        """Scores every key for one block of queries at a time, and masks those that the indexer leaves out."""
        queries, keys, values, *index_heads = heads
        index_queries, index_keys = jax.lax.stop_gradient(index_heads)
        index_keys = as_floats(layout.to_index_dtype(index_keys))
        keys = round_as_cached(keys, layout.dtype)
        values = round_as_cached(values, layout.dtype)
        batch, length, kv_heads, head_size = keys.shape
        by_kv_head = queries.astype(keys.dtype).reshape(batch, length, kv_heads, -1, head_size)
        precision = "highest" if keys.dtype == jnp.float32 else None
        product = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)

        @jax.checkpoint
        def attend(places: Array) -> Array:
            visible = self.indexer.visible_in_sequences(route, index_queries[:, places], index_keys, places, positions)
            scores = product("bqhgd,bkhd->bhgqk", by_kv_head[:, places], keys) * self.attention.scale
            weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, MASKED))
            return product("bhgqk,bkhd->qbhgd", weights.astype(values.dtype), values)

        block = min(length, _BLOCK_QUERIES)
        places = jnp.minimum(jnp.arange(length + -length % block), length - 1)
        mixed = jax.lax.collapse(jax.lax.map(attend, places.reshape(-1, block)), 0, 2)
        return mixed[:length].swapaxes(0, 1).reshape(queries.shape), None
