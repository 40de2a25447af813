"""The one forward pass. Prefill is a chain, plain decoding a tree of one node, and speculation a larger tree."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.layers import ExpertPicks, MatmulInput
from jaxinfer.backends.weights import matmul, take_rows
from jaxinfer.kv_cache.cache import Cache, PendingEntries
from jaxinfer.models.config import Attention, Block
from jaxinfer.models.layers import LayerContext, attend, feed_forward, gated_delta_net
from jaxinfer.models.model import Model
from jaxinfer.models.weights import Layer


def forward(
    model: Model, tokens: Array, mask: Array, cache: Cache, pending: PendingEntries | None = None
) -> tuple[Array, list[Any]]:
    """Runs new tokens after the cached ones. A model on a mesh needs `Model.on_each_device` around it.

    Args:
        tokens: [batch, nodes].
        mask: bool [batch, nodes, nodes]. A node sees itself and its ancestors, which gives it its
            position. A node that sees nothing is padding.
        pending: nodes of earlier passes. The new ones join them, and the mask and the entries span them all.

    Returns:
        Hidden states, [batch, nodes, hidden], and each layer's entry for `cache.commit`.
    """
    states, entries = run_layers(model, _embed(model, tokens), mask, cache, pending)
    return states[-1], entries


def forward_tapped(
    model: Model, tokens: Array, mask: Array, cache: Cache, taps: Sequence[int]
) -> tuple[Array, list[Any], Array | None]:
    """`forward`, and the states after each of those numbers of layers, side by side.

    They are transformers' `hidden_states`: the one after all the layers has been through the final norm.
    """
    states, entries = run_layers(model, _embed(model, tokens), mask, cache)
    live, last = mask.any(axis=-1).ravel(), states[-1]
    if len(entries) in taps:
        rows = MatmulInput(last.reshape(live.size, -1), live, model.params.final_norm, model.config.norm_epsilon)
        states[-1] = model.route.prepare(rows).reshape(last.shape)
    return last, entries, jnp.concatenate([states[tap] for tap in taps], axis=-1) if taps else None


def run_layers(
    model: Model,
    x: Array,
    mask: Array,
    cache: Cache,
    pending: PendingEntries | None = None,
    positions: Array | None = None,
) -> tuple[list[Array], list[Any]]:
    """Returns x, [batch, nodes, hidden], with the hidden states after each layer; and the layers' cache entries."""

    @functools.partial(jax.jit, static_argnums=0)  # traced once for each sort of block, and not for each layer
    def run(block: Block, layer: Layer, x: Array, index: Array, earlier: Any) -> tuple[Array, Any]:
        return run_layer(layer_pass(model, layer, index, mask, cache, earlier, positions), block, x)

    kinds, states, entries = cache.layout.kinds, [x.reshape(-1, x.shape[-1])], []
    for at, (block, layer) in enumerate(zip(model.config.blocks, model.params.layers, strict=True)):
        index = jnp.int32(kinds[:at].count(kinds[at]))
        state, entry = run(block, layer, states[-1], index, pending and (pending.entries[at], pending.size))
        states.append(state)
        entries.append(entry)
    return [state.reshape(x.shape) for state in states], entries


def layer_pass(
    model: Model,
    layer: Layer,
    index: Array,
    mask: Array,
    cache: Cache,
    earlier: Any = None,
    positions: Array | None = None,
) -> LayerContext:
    def project(name: str, rows: MatmulInput, picks: ExpertPicks | None = None) -> Array:
        return matmul(model.route, rows, getattr(layer, name), model.dtype, picks)

    shared = model.config.norm_epsilon, model.route, model.placement, mask, cache
    return LayerContext(*shared, layer, project, index, earlier, positions)


def run_layer(run: LayerContext, block: Block, x: Array) -> tuple[Array, Any]:
    mixer = block.mixer.shard(run.placement.shards)
    x, entry = attend(run, mixer, x) if isinstance(mixer, Attention) else gated_delta_net(run, mixer, x)
    return feed_forward(run, block, x), entry


def output_logits(model: Model, hidden: Array, live: Array) -> Array:
    """[batch, nodes, hidden] -> float32 [batch, nodes, vocab]."""
    with jax.named_scope("head"):
        config, gain = model.config, _scaled(model.params.final_norm, model.config.logit_scale)
        rows = MatmulInput(hidden.reshape(live.size, -1), live.ravel(), gain, config.norm_epsilon)
        logits = matmul(model.route, rows, model.head, model.dtype).reshape(*live.shape, -1)
        return logits if logits.shape[-1] == config.vocab_size else model.placement.all_gather(logits)


def embedding_rows(model: Model, tokens: Array, *, of_head: bool = False) -> Array:
    """[...] -> [..., hidden], before any scaling."""
    table, placement, flat = model.head if of_head else model.params.embedding, model.placement, tokens.ravel()
    assert not isinstance(table, tuple), "only stacked matrices can differ in format"
    if (size := table.shape[0]) == model.config.vocab_size:
        x = take_rows(model.route, table, flat)
    else:  # each device has a run of the vocabulary
        own = (flat // size == placement.index())[:, None]
        x = placement.all_reduce(jnp.where(own, take_rows(model.route, table, flat % size), 0))
    return x.reshape(*tokens.shape, -1)


def _embed(model: Model, tokens: Array) -> Array:
    return _scaled(embedding_rows(model, tokens), model.config.embedding_scale)


def _scaled(x: Array, factor: float) -> Array:
    return x if factor == 1 else x * factor
