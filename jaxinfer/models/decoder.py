"""The one forward pass. Prefill is a chain, plain decoding a tree of one node, and speculation a larger tree."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.layers import ExpertPicks, MatmulInput, soft_capped
from jaxinfer.backends.reference.lora import Factors, PackedFactors
from jaxinfer.backends.weights import matmul, take_rows
from jaxinfer.kv_cache.cache import Cache, PendingEntries
from jaxinfer.kv_cache.packed import PackedCache
from jaxinfer.models.config import Attention, Block
from jaxinfer.models.layers import LayerContext, add_layer_input, attend, feed_forward, gated_delta_net
from jaxinfer.models.model import Model, kind_of
from jaxinfer.models.weights import Layer
from jaxinfer.quant.arrays import Weight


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
    states, entries = _run_tokens(model, tokens, mask, cache, pending)
    return states[-1], entries


def forward_tapped(
    model: Model, tokens: Array, mask: Array, cache: Cache, taps: Sequence[int], positions: Array | None = None
) -> tuple[Array, list[Any], Array | None]:
    """`forward`, and the states after each of those numbers of layers, side by side.

    They are transformers' `hidden_states`: the one after all the layers has been through the final norm.
    """
    states, entries = _run_tokens(model, tokens, mask, cache, positions=positions)
    tapped = jnp.concatenate(tapped_states(model, states, mask.any(axis=-1), taps), axis=-1) if taps else None
    return states[-1], entries, tapped


def tapped_states(model: Model, states: Sequence[Array], live: Array, taps: Sequence[int]) -> list[Array]:
    *others, last = states
    if len(others) in taps:
        rows = MatmulInput(
            last.reshape(live.size, -1), live.ravel(), model.params.final_norm, model.config.norm_epsilon
        )
        last = model.route.prepare(rows).reshape(last.shape)
    return [[*others, last][tap] for tap in taps]


def forward_packed(
    model: Model, tokens: Array, cache: PackedCache, taps: Sequence[int]
) -> tuple[Array, list[Any], Array | None]:
    """`forward_tapped` for [1, tokens] of many sequences. The cache has the masks; this one only marks padding."""
    return forward_tapped(model, tokens, cache.live[None, :, None], cast(Cache, cache), taps, cache.positions)


def _run_tokens(
    model: Model,
    tokens: Array,
    mask: Array,
    cache: Cache,
    pending: PendingEntries | None = None,
    positions: Array | None = None,
) -> tuple[list[Array], list[Any]]:
    x, layer_inputs = embed(model, tokens, mask.any(axis=-1))
    return run_layers(model, x, mask, cache, pending, positions, layer_inputs)


def run_layers(
    model: Model,
    x: Array,
    mask: Array,
    cache: Cache,
    pending: PendingEntries | None = None,
    positions: Array | None = None,
    layer_inputs: Array | None = None,
    *,
    remat: bool = False,
) -> tuple[list[Array], list[Any]]:
    """Returns x, [batch, nodes, hidden], with the hidden states after each layer; and the layers' cache entries.

    With `remat`, a gradient keeps only those states, and computes each layer again.
    """

    @functools.partial(jax.jit, static_argnums=0)  # traced once for each sort of block, and not for each layer
    def run(block: Block, weights: Any, x: Array, index: Array, earlier: Any, own: Array | None) -> tuple[Array, Any]:
        context = layer_pass(model, weights[0], index, mask, cache, earlier, positions, factors=weights[1])
        return run_layer(replace(context, layer_input=own), block, x)

    layer_step = functools.partial(_rematerialized, run, mask.any()) if remat else run
    layers = zip(model.params.layers, model.adapters.layers if model.adapters else itertools.repeat(None), strict=False)
    kinds = cache.layout.kinds
    states = [x.reshape(-1, x.shape[-1])]
    entries = list[Any]()
    for at, (block, layer) in enumerate(zip(model.config.blocks, layers, strict=True)):
        kind = kind_of(block.mixer)
        own = None if layer_inputs is None else layer_inputs[:, at]
        if block.shares_kv:
            # The new entry has the same keys and values, and shows that they were read again; see `after_reading`.
            index = kinds.count(kind) - 1
            owner = max(one for one, its in enumerate(kinds) if its == kind)
            state, entries[owner] = layer_step(block, layer, states[-1], jnp.int32(index), entries[owner], own)
        else:
            earlier = pending and (pending.entries[at], pending.size)
            state, entry = layer_step(block, layer, states[-1], cache.layout.index_of(at), earlier, own)
            entries.append(entry)
        states.append(state)
    return [state.reshape(x.shape) for state in states], entries


def _rematerialized(run: Callable[..., Any], has_tokens: Array, block: Block, *arguments: Any) -> Any:
    """The branch is there for XLA's CPU scheduler, which would otherwise compute all the layers again at once."""
    layer = functools.partial(run, block)

    def zeros(*_: Any) -> Any:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(layer, *arguments))

    return jax.lax.cond(has_tokens, jax.checkpoint(layer), zeros, *arguments)


def layer_pass(
    model: Model,
    layer: Layer,
    index: Array,
    mask: Array,
    cache: Cache,
    earlier: Any = None,
    positions: Array | None = None,
    factors: Mapping[str, Factors | PackedFactors] | None = None,
) -> LayerContext:
    """`factors` are this layer's of `model.adapters`."""

    def project(name: str, rows: MatmulInput, picks: ExpertPicks | None = None) -> Array:
        y = matmul(model.route, rows, getattr(layer, name), model.dtype, picks)
        return _with_lora(model, y, rows, factors.get(name) if factors else None, mask.shape[:2])

    shared = model.config.norm_epsilon, model.route, model.placement, mask, cache
    return LayerContext(*shared, layer, project, index, earlier, positions)


def _with_lora(
    model: Model, y: Array, rows: MatmulInput, factors: Factors | PackedFactors | None, shape: Sequence[int]
) -> Array:
    """Adds the adapters' part to a matmul's result. `shape` is the rows' [batch, nodes]."""
    if model.adapters is None or factors is None:
        return y
    assert rows.output_gate is None, "a gate would have to come after the sum; see `Route.for_adapters`"
    slots = model.adapters.slots
    slots = None if slots is None else jnp.broadcast_to(slots, shape).ravel()
    return model.route.add_lora(y, rows._replace(residual=None), factors, slots)


def _outer_matmul(model: Model, rows: MatmulInput, name: str, weight: Weight, shape: Sequence[int]) -> Array:
    """With a matrix that is in no layer."""
    factors = model.adapters.outer.get(name) if model.adapters else None
    return _with_lora(model, matmul(model.route, rows, weight, model.dtype), rows, factors, shape)


def run_layer(run: LayerContext, block: Block, x: Array) -> tuple[Array, Any]:
    mixer = block.mixer.shard(run.placement.shards)
    x, entry = attend(run, mixer, x) if isinstance(mixer, Attention) else gated_delta_net(run, mixer, x)
    x = feed_forward(run, block, x)
    if block.input_size:
        x = add_layer_input(run, block, x)
    return x if run.weights.output_scale is None else x * run.weights.output_scale, entry


def output_logits(model: Model, hidden: Array, live: Array) -> Array:
    """[batch, nodes, hidden] -> float32 [batch, nodes, vocab]."""
    with jax.named_scope("head"):
        config = model.config
        gain = _scaled(model.params.final_norm, model.config.logit_scale)
        rows = MatmulInput(hidden.reshape(live.size, -1), live.ravel(), gain, config.norm_epsilon)
        logits = _outer_matmul(model, rows, "head", model.head, live.shape).reshape(*live.shape, -1)
        logits = soft_capped(logits, config.logit_cap)
        return logits if logits.shape[-1] == config.vocab_size else model.placement.all_gather(logits)


def embed(model: Model, tokens: Array, live: Array) -> tuple[Array, Array | None]:
    """[batch, nodes] -> [batch, nodes, hidden], and any per-layer embeddings, [batch * nodes, layers, input_size]."""
    config = model.config
    params = model.params
    x = _scaled(embedding_rows(model, tokens), config.embedding_scale)
    if params.layer_embeddings is None or params.layer_projection is None:
        return x, None
    layers = len(config.blocks)
    size = config.blocks[0].input_size
    live = live.ravel()
    embedded = MatmulInput(x.reshape(len(live), -1), live)
    projected = _outer_matmul(model, embedded, "layer_projection", params.layer_projection, tokens.shape)
    projected = projected.reshape(-1, size) * config.hidden_size**-0.5
    rows = MatmulInput(projected, live.repeat(layers), params.layer_projection_norm, config.norm_epsilon)
    looked_up = embedding_rows(model, tokens, params.layer_embeddings).reshape(-1, size) * size**0.5
    return x, ((model.route.prepare(rows) + looked_up) * 0.5**0.5).reshape(len(live), layers, size)


def embedding_rows(model: Model, tokens: Array, table: Weight | None = None) -> Array:
    """[...] -> [..., width], before any scaling. The table is the embedding by default."""
    table = model.params.embedding if table is None else table
    placement = model.placement
    flat = tokens.ravel()
    assert not isinstance(table, tuple), "only stacked matrices can differ in format"
    if (size := table.shape[0]) == model.config.vocab_size:
        x = take_rows(model.route, table, flat)
    else:  # each device has a run of the vocabulary
        own = (flat // size == placement.index())[:, None]
        x = placement.all_reduce(jnp.where(own, take_rows(model.route, table, flat % size), 0))
    return x.reshape(*tokens.shape, -1)


def _scaled(x: Array, factor: float) -> Array:
    return x if factor == 1 else x * factor
