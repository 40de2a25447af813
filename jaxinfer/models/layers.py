"""The parts of a decoder layer: attention or Gated DeltaNet, and an MLP or experts. x is [batch * nodes, hidden]."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.attention import AttentionOptions, elements_of
from jaxinfer.backends.reference.layers import SIGMOID, SILU, ExpertPicks, GatedActivation, MatmulInput, RopeInputs
from jaxinfer.backends.route import Route
from jaxinfer.kv_cache.cache import Cache
from jaxinfer.kv_cache.paged import KVEntry, PagedKV
from jaxinfer.kv_cache.recurrent import DeltaWeights, StateEntry
from jaxinfer.models.config import Attention, Block, DeltaNet, Experts
from jaxinfer.models.weights import Layer
from jaxinfer.sharding import Placement


@dataclass(frozen=True)
class LayerContext:
    """One layer's weights, with the mask, cache and route of the forward pass that is running it."""

    epsilon: float
    route: Route
    placement: Placement
    mask: Array
    cache: Cache
    weights: Layer
    project: Callable[..., Array]  # (a field's name, rows, any picks); calibration steps in here
    index: Array  # among the layers of its kind
    earlier: Any = None  # its entry of earlier passes and where this pass goes in it; or the entry that it shares
    stated_positions: Array | None = None  # [batch, nodes], for a mask that is no tree
    layer_input: Array | None = None  # [batch * nodes, input_size]: the tokens' embeddings for this layer

    @property
    def live(self) -> Array:
        return self.mask.any(axis=-1).ravel()

    @property
    def positions(self) -> Array:
        if self.stated_positions is not None:
            return self.stated_positions.ravel()
        return (self.cache.lengths[:, None] + self.mask.sum(axis=-1, dtype=jnp.int32) - 1).ravel()

    def normed(self, x: Array, gain: Array | None) -> MatmulInput:
        return MatmulInput(x, self.live, gain, self.epsilon)

    def norm(self, x: Array, gain: Array | None = None) -> Array:
        """An RMS norm over the last axis of [batch * nodes, ..., width]. The gain is 1 by default."""
        rows = x.reshape(-1, x.shape[-1])
        gain = jnp.ones(x.shape[-1], jnp.float32) if gain is None else gain
        live = self.live if len(rows) == len(x) else self.live.repeat(len(rows) // len(x))
        return self.route.prepare(MatmulInput(rows, live, gain, self.epsilon)).reshape(x.shape)

    def by_node(self, x: Array) -> Array:
        """[batch * nodes, ...] -> [batch, nodes, ...]."""
        return x.reshape(*self.mask.shape[:2], *x.shape[1:])

    def project_back(
        self, x: Array, name: str, rows: MatmulInput, bias: Array | None = None, gain: Array | None = None
    ) -> Array:
        """Applies the output projection of attention or an MLP, and adds the residual x."""
        if self.placement.shards == 1 and bias is None and gain is None:
            return self.project(name, rows._replace(residual=x))
        y = plus(self.placement.all_reduce(self.project(name, rows)), bias)
        return x + (y if gain is None else self.norm(y, gain))


def plus(x: Array, bias: Array | None) -> Array:
    return x if bias is None else x + bias


@jax.named_scope("attention")
def attend(run: LayerContext, shape: Attention, x: Array, inputs: MatmulInput | None = None) -> tuple[Array, KVEntry]:
    """`inputs` take the place of x's norm."""
    weights = run.weights
    heads, gates = project_heads(run, shape, inputs or run.normed(x, weights.attention_norm))
    scoring = AttentionOptions(shape.scale, shape.window, weights.sinks)
    if shape.projections == "q":
        mixed, entry = _pages(run, shape).attend_to(run.route, run.index, heads[0], run.earlier[:2], run.mask, scoring)
    else:
        mixed, entry = _pages(run, shape).attend(run.route, run.index, heads, run.mask, scoring, run.earlier)
    rows = MatmulInput(mixed.reshape(len(x), -1), run.live) if gates is None else _gated(run, SIGMOID, gates, mixed)
    return run.project_back(x, "attention_out", rows, weights.attention_out_bias, weights.attention_out_norm), entry


def project_heads(run: LayerContext, shape: Attention, inputs: MatmulInput) -> tuple[list[Array], Array | None]:
    """Queries, keys and values, each [batch, nodes, heads, head_size], and any gates."""
    weights = run.weights
    gates = None
    qkv = plus(run.project("qkv", inputs), weights.qkv_bias).reshape(len(inputs.x), -1, shape.head_size)
    if shape.gated:
        pairs, rest = jnp.split(qkv, [2 * shape.heads], axis=1)
        qkv = jnp.concatenate([pairs[:, ::2], rest], axis=1)
        gates = pairs[:, 1::2]

    kv_heads = shape.kv_heads
    gains = (weights.query_norm, weights.key_norm)
    if shape.projections == "q":  # the kernels take a key and a value too, so they get blank ones
        qkv = jnp.pad(qkv, [(0, 0), (0, 2), (0, 0)])
        kv_heads = 1
        gains = (weights.query_norm,) * 2
    elif shape.projections == "qk" or shape.normed_values or shape.normed_across_heads:
        queries = qkv[:, : shape.heads]
        keys = qkv[:, shape.heads :][:, :kv_heads]
        values = qkv[:, -kv_heads:]
        if shape.normed_across_heads:
            queries = _norm_across_heads(run, queries, gains[0])
            keys = _norm_across_heads(run, keys, gains[1])
            gains = None, None
        qkv = jnp.concatenate([queries, keys, run.norm(values) if shape.normed_values else values], axis=1)

    frequencies = jnp.array(shape.rope.frequencies, jnp.float32)
    rope_inputs = RopeInputs(run.positions, frequencies, shape.rope.magnitude, *gains, run.epsilon)
    pool_dtype = elements_of(_pages(run, shape).pool).dtype.name
    heads = run.route.split_heads(qkv, kv_heads, rope_inputs, run.live, pool_dtype)
    return list(map(run.by_node, heads)), gates


def _norm_across_heads(run: LayerContext, heads: Array, gain: Any) -> Array:
    """[rows, heads, head_size] -> the same. The norm spans the heads of all devices, and `gain` is this one's."""
    own = heads.reshape(len(heads), -1)
    placement = run.placement
    if placement.shards == 1:
        return run.norm(own, gain).reshape(heads.shape)
    # Copies of KV heads leave the mean as it is, since every head has as many.
    by_device = run.norm(placement.all_gather(own)).reshape(len(own), placement.shards, -1)
    return (by_device[:, placement.index()] * gain).reshape(heads.shape)


def _pages(run: LayerContext, shape: Attention) -> PagedKV:
    return run.cache.rings if shape.window else run.cache.pages


@jax.named_scope("delta")
def gated_delta_net(run: LayerContext, shape: DeltaNet, x: Array) -> tuple[Array, StateEntry]:
    weights = run.weights
    states = run.cache.states
    assert weights.convolution is not None and weights.log_speeds is not None and weights.rate_bias is not None
    normed = run.normed(x, weights.attention_norm)
    inputs, gates = jnp.split(run.project("delta_in", normed), [states.layout.channels], axis=1)
    rates = run.by_node(run.project("delta_rates", normed))

    own = DeltaWeights(weights.convolution, weights.log_speeds, weights.rate_bias)
    inputs = run.by_node(inputs)
    outputs, entry = states.gated_delta_net(run.route, run.index, inputs, rates, own, run.mask, run.earlier)
    outputs = run.norm(outputs.reshape(len(x), shape.heads, shape.value_size), weights.delta_norm)
    return run.project_back(x, "delta_out", _gated(run, SILU, gates, outputs)), entry


def _gated(run: LayerContext, gate: GatedActivation, gates: Array, values: Array) -> MatmulInput:
    halves = [half.reshape(run.live.size, -1) for half in (gates, values)]
    return MatmulInput(jnp.concatenate(halves, axis=1), run.live, gate=gate)


@jax.named_scope("mlp")
def feed_forward(run: LayerContext, block: Block, x: Array) -> Array:
    normed = run.normed(x, run.weights.mlp_norm)
    experts = block.experts

    def activations() -> MatmulInput:
        if run.route.gates_outputs:
            return MatmulInput(run.project("gate_up", normed._replace(output_gate=block.gate)), run.live)
        return MatmulInput(run.project("gate_up", normed), run.live, gate=block.gate)

    if experts is None:
        return run.project_back(x, "down", activations(), gain=run.weights.mlp_out_norm)
    if experts.sandwiched:
        shared = run.norm(run.placement.all_reduce(run.project("down", activations())), run.weights.shared_out_norm)
        return x + run.norm(shared + _sandwiched_experts(run, experts, block.gate, x), run.weights.mlp_out_norm)

    logits = plus(run.project("router", normed), run.weights.router_bias)
    picks = run.route.pick_experts(logits[:, : experts.total], experts.picks, experts.normalized, run.live)
    alone = run.placement.shards == 1
    y = x if alone else jnp.zeros_like(x)
    if block.mlp_size:
        shared = run.project("down", activations())
        gated = jnp.concatenate([jnp.broadcast_to(logits[:, -1:], shared.shape), shared], axis=1)
        y += run.route.prepare(MatmulInput(gated, run.live, gate=SIGMOID))
    picks = _on_this_device(run, picks)
    y = run.route.mix_experts(_through_experts(run, experts, block.gate, normed, picks), picks, y)
    return y if alone else x + run.placement.all_reduce(y)


def _sandwiched_experts(run: LayerContext, experts: Experts, gate: GatedActivation, x: Array) -> Array:
    weights = run.weights
    assert weights.router_norm is not None and weights.expert_scales is not None
    logits = run.project("router", run.normed(x, weights.router_norm * x.shape[-1] ** -0.5))
    picks = run.route.pick_experts(logits, experts.picks, experts.normalized, run.live)
    picks = _on_this_device(run, picks._replace(weights=picks.weights * weights.expert_scales[picks.experts]))
    outputs = _through_experts(run, experts, gate, run.normed(x, weights.experts_norm), picks)
    mixed = run.placement.all_reduce(run.route.mix_experts(outputs, picks, jnp.zeros_like(x)))
    return run.norm(mixed, weights.experts_out_norm)


def _on_this_device(run: LayerContext, picks: ExpertPicks) -> ExpertPicks:
    """Keeps the picks of the experts that are on this device."""
    if run.placement.shards == 1:
        return picks
    count = picks.total // run.placement.shards
    own = picks.experts // count == run.placement.index()
    return ExpertPicks(jnp.where(own, picks.experts % count, -1), picks.weights, count)


def _through_experts(
    run: LayerContext, experts: Experts, gate: GatedActivation, normed: MatmulInput, picks: ExpertPicks
) -> Array:
    def project(name: str, rows: MatmulInput, biases: Array | None) -> Array:
        y = run.project(name, rows, picks)
        return y if biases is None else y + biases.reshape(picks.total, -1)[picks.experts.ravel()]

    gate_up = project("experts_gate_up", normed, run.weights.experts_gate_up_bias)
    if experts.interleaved:
        gate_up = jnp.concatenate([gate_up[:, ::2], gate_up[:, 1::2]], axis=1)
    activations = MatmulInput(gate_up, picks.experts.ravel() >= 0, gate=gate)
    return project("experts_down", activations, run.weights.experts_down_bias)


@jax.named_scope("layer_input")
def add_layer_input(run: LayerContext, block: Block, x: Array) -> Array:
    """Adds the tokens' per-layer embeddings, gated by x. Every device has these small matrices whole."""
    assert run.layer_input is not None
    gates = run.project("input_gate", MatmulInput(x, run.live))
    y = run.project("input_out", _gated(run, block.gate, gates, run.layer_input))
    return x + run.norm(y, run.weights.input_out_norm)
