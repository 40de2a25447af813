"""The one forward pass. Prefill is a chain, plain decoding a tree of one node, and speculation a larger tree."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.cache.layers import Cache, Held
from jaxinfer.models.config import Attention, Block
from jaxinfer.models.layer import LayerPass
from jaxinfer.models.mixers import attend, recall
from jaxinfer.models.mlp import feed_forward
from jaxinfer.models.model import Model
from jaxinfer.models.weights import Layer
from jaxinfer.ops.experts import Picks
from jaxinfer.ops.rows import Rows
from jaxinfer.quant.weight import matmul, take_rows


def forward(
    model: Model, tokens: Array, mask: Array, cache: Cache, held: Held | None = None
) -> tuple[Array, list[Any]]:
    """Runs new tokens after the cached ones. A model on a mesh needs `Model.on_each_device` around it.

    Args:
        tokens: [batch, nodes].
        mask: bool [batch, nodes, nodes]. A node sees itself and its ancestors, which gives it its
            position. A node that sees nothing is padding.
        held: nodes of earlier passes. The new ones join them, and the mask and the entries span them all.

    Returns:
        Hidden states, [batch, nodes, hidden], and each layer's entry for `cache.commit`.
    """
    config, kinds = model.config, cache.layout.kinds

    @functools.partial(jax.jit, static_argnums=0)  # traced once for each sort of block, and not for each layer
    def run(block: Block, layer: Layer, x: Array, index: Array, earlier: Any) -> tuple[Array, Any]:
        def project(name: str, rows: Rows, picks: Picks | None = None) -> Array:
            return matmul(model.route, rows, getattr(layer, name), model.dtype, picks)

        shared = config.norm_epsilon, model.route, model.placement, mask, cache
        return run_layer(LayerPass(*shared, layer, project, index, earlier), block, x)

    x, entries = _embed(model, tokens.ravel()), []  # [batch * nodes, hidden]
    for at, (block, layer) in enumerate(zip(config.blocks, model.params.layers, strict=True)):
        x, entry = run(block, layer, x, jnp.int32(kinds[:at].count(kinds[at])), held and (held.entries[at], held.size))
        entries.append(entry)
    return x.reshape(*tokens.shape, -1), entries


def run_layer(run: LayerPass, block: Block, x: Array) -> tuple[Array, Any]:
    mixer = block.mixer.share(run.placement.shares)
    x, entry = attend(run, mixer, x) if isinstance(mixer, Attention) else recall(run, mixer, x)
    return feed_forward(run, block, x), entry


def output_logits(model: Model, hidden: Array, live: Array) -> Array:
    """[batch, nodes, hidden] -> float32 [batch, nodes, vocab]."""
    with jax.named_scope("head"):
        config, gain = model.config, _scaled(model.params.final_norm, model.config.logit_scale)
        rows = Rows(hidden.reshape(live.size, -1), live.ravel(), gain, config.norm_epsilon)
        logits = matmul(model.route, rows, model.head, model.dtype).reshape(*live.shape, -1)
        return logits if logits.shape[-1] == config.vocab_size else model.placement.joined(logits)


def _embed(model: Model, tokens: Array) -> Array:
    table, placement = model.params.embedding, model.placement
    if (size := table.shape[0]) == model.config.vocab_size:
        x = take_rows(model.route, table, tokens)
    else:  # each device has a run of the vocabulary
        own = (tokens // size == placement.index())[:, None]
        x = placement.total(jnp.where(own, take_rows(model.route, table, tokens % size), 0))
    return _scaled(x, model.config.embedding_scale)


def _scaled(x: Array, factor: float) -> Array:
    return x if factor == 1 else x * factor
