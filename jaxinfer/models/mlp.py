"""The second half of a layer, where each token is alone: an MLP, or a mixture of experts."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.models.config import Block, Experts
from jaxinfer.models.layer import LayerPass, plus
from jaxinfer.ops.experts import Picks
from jaxinfer.ops.rows import SIGMOID, Gate, Rows


@jax.named_scope("mlp")
def feed_forward(run: LayerPass, block: Block, x: Array) -> Array:
    normed, experts = run.normed(x, run.weights.mlp_norm), block.experts

    def activations() -> Rows:
        if run.route.gates_outputs:
            return Rows(run.project("gate_up", normed._replace(output_gate=block.gate)), run.live)
        return Rows(run.project("gate_up", normed), run.live, gate=block.gate)

    if experts is None:
        return run.project_back(x, "down", activations(), gain=run.weights.mlp_out_norm)

    logits = plus(run.project("router", normed), run.weights.router_bias)
    picks = run.route.pick_experts(logits[:, : experts.total], experts.picks, experts.normalized, run.live)
    alone = run.placement.shares == 1
    y = x if alone else jnp.zeros_like(x)
    if block.mlp_size:
        shared = run.project("down", activations())
        gated = jnp.concatenate([jnp.broadcast_to(logits[:, -1:], shared.shape), shared], axis=1)
        y += run.route.prepare(Rows(gated, run.live, gate=SIGMOID))
    picks = _on_this_device(run, picks)
    y = run.route.mix_experts(_through_experts(run, experts, block.gate, normed, picks), picks, y)
    return y if alone else x + run.placement.total(y)


def _on_this_device(run: LayerPass, picks: Picks) -> Picks:
    """Each device has a run of the experts."""
    if run.placement.shares == 1:
        return picks
    count = picks.total // run.placement.shares
    own = picks.experts // count == run.placement.index()
    return Picks(jnp.where(own, picks.experts % count, -1), picks.weights, count)


def _through_experts(run: LayerPass, experts: Experts, gate: Gate, normed: Rows, picks: Picks) -> Array:
    def project(name: str, rows: Rows, biases: Array | None) -> Array:
        y = run.project(name, rows, picks)
        return y if biases is None else y + biases.reshape(picks.total, -1)[picks.experts.ravel()]

    gate_up = project("experts_gate_up", normed, run.weights.experts_gate_up_bias)
    if experts.interleaved:
        gate_up = jnp.concatenate([gate_up[:, ::2], gate_up[:, 1::2]], axis=1)
    activations = Rows(gate_up, picks.experts.ravel() >= 0, gate=gate)
    return project("experts_down", activations, run.weights.experts_down_bias)
