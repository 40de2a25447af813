"""The one forward pass. Prefill is a chain, plain decoding a tree of one node, and speculation a larger tree."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.layers import ExpertPicks, MatmulInput, apply_soft_cap
from jaxinfer.backends.reference.lora import Factors, PackedFactors
from jaxinfer.backends.weights import matmul, take_rows
from jaxinfer.kv_cache.cache import Entries, Entry, PassCache, PendingEntries
from jaxinfer.kv_cache.pool import Pending
from jaxinfer.models.config import Block
from jaxinfer.models.feed_forward import add_layer_input, feed_forward
from jaxinfer.models.hyper_connections import read_for_layer, read_streams, write_streams
from jaxinfer.models.latent_up import HALVES, JOINED, add_lora_to_half
from jaxinfer.models.layer import History, Layer, LayerContext, Nodes, Weights, histories_of, normed_input
from jaxinfer.models.model import Model
from jaxinfer.models.ngrams import add_ngram_embeddings
from jaxinfer.models.pictures import PictureRows
from jaxinfer.quant.arrays import Weight

BEFORE_FINAL_NORM = -1  # a tap: the state after the last layer as it is, with all its streams

# Takes a number of layers and the states after them, [batch * nodes, state_size], and returns the states to go on with.
Hook = Callable[[int, Array], Array]


class Embedded(NamedTuple):
    """The inputs of the layers."""

    x: Array  # [batch, nodes, state_size]
    tokens: Array  # [batch * nodes]
    layer_inputs: Array | None = None  # [batch * nodes, layers, input_size], if tokens have per-layer embeddings
    additions: Sequence[Array] = ()  # each [batch * nodes, hidden], to the states after the first layers


def forward(
    model: Model, tokens: Array, nodes: Nodes, cache: PassCache, pending: PendingEntries | None = None
) -> tuple[Array, Entries]:
    """Runs new tokens, [batch, nodes], after the cached tokens. On a mesh it needs `Model.on_each_device` around it.

    With `pending`, the new nodes join those of earlier passes, and the mask and the entries span them all.

    Returns:
        The hidden states, [batch, nodes, hidden], and each layer's entry for `Cache.commit`.
    """
    states, entries = run_layers(model, embed(model, tokens, nodes), nodes, cache, pending)
    return states[-1], entries


def forward_tapped(
    model: Model,
    tokens: Array,
    nodes: Nodes,
    cache: PassCache,
    taps: Sequence[int],
    pictures: PictureRows | None = None,
    hook: Hook | None = None,
) -> tuple[Array, Entries, Array | None]:
    """As `forward`, and also returns the hidden states at `taps`, concatenated along the last axis.

    A tap is a number of layers, and indexes transformers' `hidden_states`. As there, the state after the last layer has
    been through the final norm. Of several streams, an earlier tap gives the mean.
    """
    if pictures is not None:
        positions = nodes.positions if pictures.positions is None else pictures.positions
        nodes = nodes._replace(positions=positions, two_way=pictures.layout.two_way)
    states, entries = run_layers(model, embed(model, tokens, nodes, pictures), nodes, cache, hook=hook)
    if not taps:
        return states[-1], entries, None
    tapped = tapped_states(model, states, nodes.live, taps)
    if model.config.streams and BEFORE_FINAL_NORM not in taps:
        tapped = [state.reshape(*tokens.shape, -1, model.config.hidden_size).mean(axis=2) for state in tapped]
    return states[-1], entries, jnp.concatenate(tapped, axis=-1)


def tapped_states(model: Model, states: Sequence[Array], live: Array, taps: Sequence[int]) -> list[Array]:
    """Picks the hidden states at `taps`, with the final norm applied to the state after the last layer."""
    return [final_state(model, states[-1], live) if tap == len(states) - 1 else states[tap] for tap in taps]


def final_state(model: Model, hidden: Array, live: Array) -> Array:
    return model.route.prepare(final_normed(model, hidden, live)).reshape(*live.shape, -1)


def final_normed(model: Model, hidden: Array, live: Array, scale: float = 1) -> MatmulInput:
    """The hidden states, [..., hidden], as rows that go through the final norm, whose gain is multiplied by `scale`."""
    params = model.params
    rows = MatmulInput(hidden.reshape(live.size, -1), live.ravel(), params.final_norm, model.config.norm_epsilon)
    if (streams := model.config.streams) is None:
        return normed_input(model.route, rows._replace(gain=_scale(params.final_norm, scale)), params.final_norm_bias)

    def project(name: str, rows: MatmulInput) -> Array:
        return _outer_matmul(model, rows, name, getattr(params, name), live.shape)

    return MatmulInput(_scale(read_streams(model.route, streams, rows, project, "final").inputs, scale), rows.live)


def run_layers(
    model: Model,
    embedded: Embedded,
    nodes: Nodes,
    cache: PassCache,
    pending: PendingEntries | None = None,
    *,
    remat: bool = False,
    hook: Hook | None = None,
) -> tuple[list[Array], Entries]:
    """Returns the embeddings and the hidden states after each layer, [batch, nodes, hidden]; and the cache entries.

    With `remat`, a gradient keeps only those states, and computes each layer again.
    """

    @functools.partial(jax.jit, static_argnums=0)  # traced once per distinct (block, pool), and not per layer
    def run(sort: tuple[Block, int], x: Array, arguments: _LayerArguments) -> tuple[Array, Entry]:
        block, pool = sort
        index = arguments.index_in_pool
        context = layer_context(model, arguments.weights, nodes, cache, pool, index, arguments.factors)
        context = replace(
            context,
            pending=arguments.pending,
            shared=arguments.shared,
            layer_input=arguments.layer_input,
            histories=arguments.histories,
            tokens=tokens,
        )
        return run_layer(context, block, x)

    layer_step = functools.partial(_run_with_remat, run, nodes.live.any()) if remat else run
    x, tokens, layer_inputs, additions = embedded
    hook = hook or (lambda layer, state: state)
    states = [hook(0, x.reshape(-1, x.shape[-1]))]
    entries: Entries = {}
    for layer, (block, place) in enumerate(zip(model.config.blocks, cache.layout.places, strict=True)):
        shares_cache = block.mixer.shares_cache
        arguments = _LayerArguments(
            weights=model.params.layers[layer],
            factors=model.adapters.layers[layer] if model.adapters else None,
            index_in_pool=jnp.int32(place.layer),
            pending=pending.of_layer(place) if pending and not shares_cache else None,
            shared=entries[place].content if shares_cache else None,
            layer_input=None if layer_inputs is None else layer_inputs[:, layer],
            histories=histories_of(cache.layout, layer, pending),
        )
        # A layer that shares a cache hands back the same content. Its entry shows that the pool was read again.
        state, entry = layer_step((block, place.pool), states[-1], arguments)
        entries |= cache.layout.entries_of(layer, entry)
        states.append(hook(layer + 1, state + additions[layer] if layer < len(additions) else state))
    return [state.reshape(x.shape) for state in states], entries


class _LayerArguments(NamedTuple):
    """The values that differ between layers with the same block and pool; see `LayerContext`."""

    weights: Layer
    factors: Mapping[str, Factors | PackedFactors] | None
    index_in_pool: Array
    pending: Pending | None
    shared: Any
    layer_input: Array | None
    histories: Mapping[str, History]


def _run_with_remat(run: Callable[..., Any], has_tokens: Array, sort: object, *arguments: Any) -> Any:
    """Runs one layer under `jax.checkpoint`.

    The `cond` is there for XLA's CPU scheduler, which would otherwise recompute all the layers at once.
    """
    layer = functools.partial(run, sort)

    def zeros(*_: Any) -> Any:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(layer, *arguments))

    return jax.lax.cond(has_tokens, jax.checkpoint(layer), zeros, *arguments)


def layer_context(
    model: Model,
    weights: Weights,
    nodes: Nodes,
    cache: PassCache,
    pool: int,
    index: Array,
    factors: Mapping[str, Factors | PackedFactors] | None = None,
) -> LayerContext[Weights]:
    """Builds the `LayerContext` of one layer. `factors` are this layer's part of `model.adapters`."""

    def project(name: str, rows: MatmulInput, picks: ExpertPicks | None = None) -> Array:
        y = matmul(model.route, rows, getattr(weights, name), model.dtype, picks)
        if name in HALVES and factors and isinstance(joined := factors.get(JOINED), Factors):
            indices = _adapter_indices(model, nodes.live.shape)
            indices = jnp.zeros(nodes.live.size, jnp.int32) if indices is None else indices
            return add_lora_to_half(model.route, name, y, rows, len(y) // nodes.live.size, joined, indices)
        return _with_lora(model, y, rows, factors.get(name) if factors else None, nodes.live.shape)

    epsilon = model.config.norm_epsilon
    context = LayerContext(
        epsilon, model.route, model.dtype, model.placement, nodes, cache, weights, project, pool, index
    )
    return replace(context, look_up_ngrams=functools.partial(ngram_rows, model))


def _with_lora(
    model: Model, y: Array, rows: MatmulInput, factors: Factors | PackedFactors | None, shape: Sequence[int]
) -> Array:
    """Adds the adapters' part to a matmul's result. `shape` is the rows' [batch, nodes]."""
    if model.adapters is None or factors is None:
        return y
    assert rows.output_gate is None, "a gate would have to come after the sum; see `Route.for_adapters`"
    return model.route.add_lora(y, rows._replace(residual=None), factors, _adapter_indices(model, shape))


def _adapter_indices(model: Model, shape: Sequence[int]) -> Array | None:
    """`Adapters.indices`, for each row of [batch * nodes]."""
    assert model.adapters is not None
    indices = model.adapters.indices
    return None if indices is None else jnp.broadcast_to(indices, shape).ravel()


def _outer_matmul(model: Model, rows: MatmulInput, name: str, weight: Weight, shape: Sequence[int]) -> Array:
    """Multiplies by a matrix that is in no layer, such as the head, and applies any LoRA for that matrix."""
    factors = model.adapters.outer.get(name) if model.adapters else None
    return _with_lora(model, matmul(model.route, rows, weight, model.dtype), rows, factors, shape)


def run_layer(context: LayerContext[Any], block: Block, x: Array) -> tuple[Array, Entry]:
    if block.streams:
        return _run_layer_on_streams(context, block, x)
    x, entry = block.mixer.shard(context.placement.shards).apply(context, x)
    if block.has_feed_forward:
        x = feed_forward(context, block, x)
    if block.input_size:
        x = add_layer_input(context, block, x)
    if block.scaled:
        x *= context.weights.output_scale
    return x, entry


def _run_layer_on_streams(context: LayerContext[Any], block: Block, x: Array) -> tuple[Array, Entry]:
    assert block.streams is not None
    histories: dict[str, Entry] = {}
    if block.ngrams:
        x, histories = add_ngram_embeddings(context, block.ngrams, x)
    context = replace(context, adds_residual=False)

    reading = read_for_layer(context, block.streams, "attention", x)
    y, entry = block.mixer.shard(context.placement.shards).apply(context, reading.inputs)
    x = write_streams(context, reading, x, y)

    reading = read_for_layer(context, block.streams, "mlp", x)
    x = write_streams(context, reading, x, feed_forward(context, block, reading.inputs))
    return x, entry.with_histories(histories)


def output_logits(model: Model, hidden: Array, live: Array) -> Array:
    """[batch, nodes, hidden] -> float32 [batch, nodes, vocab]."""
    with jax.named_scope("head"):
        config = model.config
        rows = final_normed(model, hidden, live, config.logit_scale)
        logits = _outer_matmul(model, rows, "head", model.head, live.shape).reshape(*live.shape, -1)
        logits = apply_soft_cap(logits, config.logit_cap)
        return logits if logits.shape[-1] == config.vocab_size else model.placement.all_gather(logits)


def embed(
    model: Model, tokens: Array, nodes: Nodes, pictures: PictureRows | None = None, embeddings: Array | None = None
) -> Embedded:
    """Looks up tokens of [batch, nodes]. Any `embeddings` take the place of their `input_embeddings`."""
    config = model.config
    params = model.params
    live = nodes.live
    if pictures is not None:
        tokens = jnp.where(pictures.is_picture, pictures.layout.stand_in_token, tokens)
    x = input_embeddings(model, tokens) if embeddings is None else embeddings
    if config.scales_input_embeddings:
        x = _scale(x, config.embedding_scale)
    if params.position_embedding is not None:
        x += jnp.take(params.position_embedding, nodes.positions, axis=0, mode="clip")
    additions = []
    if pictures is not None:
        rows_of_embedding, *further_rows = jnp.unstack(pictures.rows, axis=2)
        x = jnp.where(pictures.is_picture[..., None], rows_of_embedding, x)
        additions = [addition.reshape(live.size, -1) for addition in further_rows]
    if config.streams:
        x = jnp.tile(x, config.streams.count)
    if params.layer_embeddings is None or params.layer_projection is None:
        return Embedded(x, tokens.ravel(), additions=additions)
    layers = len(config.blocks)
    size = config.blocks[0].input_size
    live = live.ravel()
    embedded = MatmulInput(x.reshape(len(live), -1), live)
    projected = _outer_matmul(model, embedded, "layer_projection", params.layer_projection, tokens.shape)
    projected = projected.reshape(-1, size) * config.hidden_size**-0.5
    rows = MatmulInput(projected, live.repeat(layers), params.layer_projection_norm, config.norm_epsilon)
    looked_up = embedding_rows(model, tokens, params.layer_embeddings).reshape(-1, size) * size**0.5
    layer_inputs = (model.route.prepare(rows) + looked_up) * 0.5**0.5
    return Embedded(x, tokens.ravel(), layer_inputs.reshape(len(live), layers, size), additions)


def input_embeddings(model: Model, tokens: Array) -> Array:
    """[...] -> [..., hidden]: what transformers takes as `inputs_embeds`."""
    config = model.config
    return _scale(embedding_rows(model, tokens), 1 if config.scales_input_embeddings else config.embedding_scale)


def embedding_rows(model: Model, tokens: Array, table: Weight | None = None) -> Array:
    """[...] -> [..., width], before any scaling. The table is the embedding by default."""
    return _table_rows(model, model.params.embedding if table is None else table, model.config.vocab_size, tokens)


def ngram_rows(model: Model, indices: Array) -> Array:
    """[...] -> [..., head_size]."""
    assert model.params.ngram_embeddings is not None
    total_rows = sum(ngrams.rows for ngrams in model.config.ngrams.values())
    return _table_rows(model, model.params.ngram_embeddings, total_rows, indices)


def _table_rows(model: Model, table: Weight, total_rows: int, indices: Array) -> Array:
    placement = model.placement
    flat = indices.ravel()
    assert not isinstance(table, tuple), "only stacked matrices can differ in format"
    if (size := table.shape[0]) == total_rows:
        x = take_rows(model.route, table, flat)
    else:  # each device has some of the rows
        is_local = (flat // size == placement.index())[:, None]
        x = placement.all_reduce(jnp.where(is_local, take_rows(model.route, table, flat % size), 0))
    return x.reshape(*indices.shape, -1)


def _scale(x: Array, factor: float) -> Array:
    return x if factor == 1 else x * factor
