"""The second half of a decoder layer: an MLP, experts, or both. x is [batch * nodes, hidden]."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.layers import SIGMOID, ExpertPicks, MatmulInput
from jaxinfer.models.config import Block, Experts
from jaxinfer.models.layer import LayerContext, add_bias
from jaxinfer.models.routing import pick_experts


@jax.named_scope("mlp")
def feed_forward(context: LayerContext[Any], block: Block, x: Array) -> Array:
    weights = context.weights
    normed = context.normed(x, weights.mlp_norm, weights.mlp_norm_bias)
    experts = block.experts
    if experts is None:
        activations = _mlp_activations(context, block, normed)
        return context.project_back(x, "down", activations, weights.down_bias, weights.mlp_out_norm)
    if experts.sandwiched:
        shared = context.placement.all_reduce(context.project("down", _mlp_activations(context, block, normed)))
        shared = context.norm(shared, weights.shared_out_norm)
        return x + context.norm(shared + _sandwiched_experts(context, block, experts, x), weights.mlp_out_norm)

    logits = add_bias(context.project("router", normed), weights.router_bias)
    picks = _local_picks(context, pick_experts(context, experts, logits[:, : experts.total]))
    is_unsharded = context.placement.shards == 1
    residual = context.residual(x)
    y = residual if is_unsharded else jnp.zeros_like(x)
    if block.mlp_size:
        shared = context.project("down", _mlp_activations(context, block, normed))
        if experts.gates_shared:
            shared = context.route.prepare(context.gated(SIGMOID, jnp.broadcast_to(logits[:, -1:], x.shape), shared))
        y += shared
    if experts.latent_size:
        latent = context.project("experts_in", normed)
        outputs = _run_experts(context, block, experts, MatmulInput(latent, context.live), picks)
        mixed = context.route.mix_experts(outputs, picks, jnp.zeros_like(latent))
        y += context.project("experts_out", MatmulInput(mixed, context.live))
    else:
        y = context.route.mix_experts(_run_experts(context, block, experts, normed, picks), picks, y)
    return y if is_unsharded else residual + context.placement.all_reduce(y)


def _mlp_activations(context: LayerContext[Any], block: Block, normed: MatmulInput) -> MatmulInput:
    """The input of the MLP's down projection."""
    if context.route.gates_outputs and not block.activation:
        return MatmulInput(context.project("gate_up", normed._replace(output_gate=block.gate)), context.live)
    return _activated(context, block, context.project("gate_up", normed), context.live, context.weights.gate_up_bias)


def _activated(context: LayerContext[Any], block: Block, x: Array, live: Array, bias: Array | None) -> MatmulInput:
    if block.activation is None:
        return MatmulInput(add_bias(x, bias), live, gate=block.gate)
    bias = jnp.zeros(x.shape[1], jnp.float32) if bias is None else bias
    return MatmulInput(context.route.activate(x, bias, block.activation, live), live)


def _sandwiched_experts(context: LayerContext[Any], block: Block, experts: Experts, x: Array) -> Array:
    weights = context.weights
    assert weights.router_norm is not None and weights.expert_scales is not None
    logits = context.project("router", context.normed(x, weights.router_norm * x.shape[-1] ** -0.5))
    picks = pick_experts(context, experts, logits)
    picks = _local_picks(context, picks._replace(weights=picks.weights * weights.expert_scales[picks.experts]))
    outputs = _run_experts(context, block, experts, context.normed(x, weights.experts_norm), picks)
    mixed = context.placement.all_reduce(context.route.mix_experts(outputs, picks, jnp.zeros_like(x)))
    return context.norm(mixed, weights.experts_out_norm)


def _local_picks(context: LayerContext[Any], picks: ExpertPicks) -> ExpertPicks:
    """Keeps the picks of the experts that are on this device."""
    if context.placement.shards == 1:
        return picks
    count = picks.num_experts // context.placement.shards
    is_local = picks.experts // count == context.placement.index()
    return ExpertPicks(jnp.where(is_local, picks.experts % count, -1), picks.weights, count)


def _run_experts(
    context: LayerContext[Any], block: Block, experts: Experts, normed: MatmulInput, picks: ExpertPicks
) -> Array:
    """Runs each token through the MLPs of its picked experts. Returns an unweighted output row for each pick."""

    def project(name: str, rows: MatmulInput, biases: Array | None) -> Array:
        y = context.project(name, rows, picks)
        return y if biases is None else y + biases.reshape(picks.num_experts, -1)[picks.experts.ravel()]

    gate_up = project("experts_gate_up", normed, context.weights.experts_gate_up_bias)
    if experts.interleaved:
        gate_up = jnp.concatenate([gate_up[:, ::2], gate_up[:, 1::2]], axis=1)
    activations = _activated(context, block, gate_up, picks.experts.ravel() >= 0, None)
    return project("experts_down", activations, context.weights.experts_down_bias)


@jax.named_scope("layer_input")
def add_layer_input(context: LayerContext[Any], block: Block, x: Array) -> Array:
    """Adds the tokens' per-layer embeddings, gated by x. These small matrices are replicated on every device."""
    assert context.layer_input is not None
    gates = context.project("input_gate", MatmulInput(x, context.live))
    y = context.project("input_out", context.gated(block.gate, gates, context.layer_input))
    return x + context.norm(y, context.weights.input_out_norm)
