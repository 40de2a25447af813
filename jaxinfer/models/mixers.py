"""The first half of a layer, where tokens meet: attention, or Gated DeltaNet. x is [batch * nodes, hidden]."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.cache.paged import Entry, Pages
from jaxinfer.cache.recurrent import DeltaWeights, StateEntry
from jaxinfer.models.config import Attention, DeltaNet
from jaxinfer.models.layer import LayerPass, plus
from jaxinfer.ops.attention import Scoring, elements_of
from jaxinfer.ops.heads import Turn
from jaxinfer.ops.rows import SIGMOID, SILU, Gate, Rows


@jax.named_scope("attention")
def attend(run: LayerPass, shape: Attention, x: Array, inputs: Rows | None = None) -> tuple[Array, Entry]:
    """`inputs` take the place of x's norm."""
    weights = run.weights
    heads, gates = project_heads(run, shape, inputs or run.normed(x, weights.attention_norm))
    scoring = Scoring(shape.scale, shape.window, weights.sinks)
    mixed, entry = _pages(run, shape).attend(run.route, run.index, heads, run.mask, scoring, run.earlier)
    rows = Rows(mixed.reshape(len(x), -1), run.live) if gates is None else _gated(run, SIGMOID, gates, mixed)
    return run.project_back(x, "attention_out", rows, weights.attention_out_bias, weights.attention_out_norm), entry


def project_heads(run: LayerPass, shape: Attention, inputs: Rows) -> tuple[list[Array], Array | None]:
    """Queries, keys and values, each [batch, nodes, heads, head_size], and any gates."""
    weights, gates = run.weights, None
    qkv = plus(run.project("qkv", inputs), weights.qkv_bias).reshape(len(inputs.x), -1, shape.head_size)
    if shape.gated:
        pairs, rest = jnp.split(qkv, [2 * shape.heads], axis=1)
        qkv, gates = jnp.concatenate([pairs[:, ::2], rest], axis=1), pairs[:, 1::2]

    frequencies = jnp.array(shape.rope.frequencies, jnp.float32)
    turn = Turn(run.positions, frequencies, shape.rope.magnitude, weights.query_norm, weights.key_norm, run.epsilon)
    heads = run.route.split_heads(qkv, shape.kv_heads, turn, run.live, elements_of(_pages(run, shape).pool).dtype.name)
    return list(map(run.by_node, heads)), gates


def _pages(run: LayerPass, shape: Attention) -> Pages:
    return run.cache.rings if shape.window else run.cache.pages


@jax.named_scope("delta")
def recall(run: LayerPass, shape: DeltaNet, x: Array) -> tuple[Array, StateEntry]:
    weights, states = run.weights, run.cache.states
    assert weights.convolution is not None and weights.log_speeds is not None and weights.rate_bias is not None
    normed = run.normed(x, weights.attention_norm)
    inputs, gates = jnp.split(run.project("delta_in", normed), [states.layout.channels], axis=1)
    rates = run.by_node(run.project("delta_rates", normed))

    own = DeltaWeights(weights.convolution, weights.log_speeds, weights.rate_bias)
    outputs, entry = states.recall(run.route, run.index, run.by_node(inputs), rates, own, run.mask, run.earlier)
    by_head = Rows(outputs.reshape(-1, shape.value_size), run.live.repeat(shape.heads), weights.delta_norm, run.epsilon)
    return run.project_back(x, "delta_out", _gated(run, SILU, gates, run.route.prepare(by_head))), entry


def _gated(run: LayerPass, gate: Gate, gates: Array, values: Array) -> Rows:
    halves = [half.reshape(run.live.size, -1) for half in (gates, values)]
    return Rows(jnp.concatenate(halves, axis=1), run.live, gate=gate)
