"""Calls every C++ kernel on random shapes, and again with one argument spoilt. It runs under the sanitizers.

Nothing is jitted, so that each buffer is an allocation of its own, with a guard around it.
"""

import sys
from collections import Counter
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.backends.cpu.build import kernel_names
from jaxinfer.backends.cpu.route import NativeRoute
from jaxinfer.backends.reference.attention import AttentionOptions
from jaxinfer.backends.reference.layers import ACTIVATIONS, SILU, LayerNorm, MatmulInput, RopeInputs
from jaxinfer.backends.reference.lora import PackedFactors
from jaxinfer.backends.reference.sampling import SamplingRule
from jaxinfer.backends.reference.sparse import Selection
from jaxinfer.backends.weights import matmul, place
from jaxinfer.bench.kernel_cases import attention_inputs, delta_inputs, random_weight
from jaxinfer.models.mixers.delta_net import DeltaNet
from jaxinfer.quant.formats import LAYOUTS
from tests.backends.conftest import route_named

SANITIZE = "-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-D_GLIBCXX_ASSERTIONS"
SPOILT_PER_CALL = 6

rng = np.random.default_rng(0)
calls = Counter()
refused = Counter()


def size(most):
    return int(np.exp(rng.uniform(0, np.log(most + 1))))


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def maybe(value):
    return value if rng.random() < 0.5 else None


def pick(*options):
    return options[rng.integers(len(options))]


def spoilt(array):
    array = np.array(array)
    if array.size and rng.random() < 0.5:
        wild = [-1, -(2**31), 2**31 - 1, 99] if array.dtype == np.int32 else [np.nan, np.inf, -np.inf, -3, 0]
        with np.errstate(all="ignore"):
            return np.where(rng.random(array.shape) < pick(0.3, 1), np.array(pick(*wild)).astype(array.dtype), array)
    if not array.ndim or rng.random() < 0.2:
        return pick(array[None], array.ravel(), np.zeros(array.shape, np.int8))
    axis = rng.integers(array.ndim)
    return array.take(np.arange(pick(0, array.shape[axis] - 1)), axis)


class Spoiling(NativeRoute):
    """A spoilt call may fail, or give anything. It may not touch memory that is not its own."""

    def _kernel(self, name, results, **options):
        kernel = super()._kernel(name, results, **options)

        def call(*arguments, **attributes):
            calls[name] += 1
            for index in rng.integers(len(arguments), size=SPOILT_PER_CALL) if arguments else ():
                try:
                    changed = *arguments[:index], jnp.array(spoilt(arguments[index])), *arguments[index + 1 :]
                    jax.block_until_ready(kernel(*changed, **attributes))
                except (jax.errors.JaxRuntimeError, ValueError):
                    refused[name] += 1
            return jax.block_until_ready(kernel(*map(jnp.array, arguments), **attributes))

        return call


def matmuls(route, kind):
    count = size(70)
    inputs = size(400)
    outputs = size(100)
    total = pick(1, size(6))
    fused = pick({}, {"gain": normal(inputs)}, {"gate": SILU})
    rows = MatmulInput(normal(count, inputs * (1 + ("gate" in fused))), rng.random(count) < 0.8, **fused)
    shape = total * outputs, inputs
    weight = place(random_weight(LAYOUTS[kind], *shape), route) if kind in LAYOUTS else normal(*shape).astype(kind)
    route.prepare(rows)
    if total == 1:
        matmul(route, rows._replace(residual=maybe(normal(count, outputs))), weight, "float32")
    else:
        picks = route.pick_experts(normal(count, total), size(total), pick(True, False), rows.live)
        route.mix_experts(matmul(route, rows, weight, "float32", picks), picks, normal(count, outputs))


def adapters(route, dtype):
    count = size(70)
    inputs = size(400)
    width = size(40)
    total = size(4)
    segment_ends = np.cumsum([size(600) for _ in range(size(3))], dtype=np.int32)
    spans = np.sort(rng.integers(0, width + 1, (total, len(segment_ends), 2), np.int32))
    a, b = (normal(total, width, columns).astype(dtype) for columns in (inputs, segment_ends[-1]))
    rows = MatmulInput(normal(count, inputs), rng.random(count) < 0.8, gain=maybe(normal(inputs)))
    indices = rng.integers(-1, total, count, np.int32)
    route.add_lora(normal(count, segment_ends[-1]), rows, PackedFactors(a, b, spans, segment_ends), indices)


def attention(route, dtype):
    kv_heads = size(3)
    group = size(9)
    head_size = 32 * size(4)
    nodes = size(40)
    lengths = [size(200) - 1 for _ in range(size(3))]
    heads = kv_heads * group
    tree, past = attention_inputs(lengths, nodes, heads, kv_heads, head_size, dtype, chain=pick(True, False))
    route.attention(tree, past, AttentionOptions(0.2, maybe(size(64)), maybe(normal(heads))))
    pool = jax.tree.leaves(past.pool)[0]
    most_keys = size(80)
    sources = rng.integers(-nodes, pool.shape[3] * pool.shape[4], (len(lengths), nodes, most_keys), np.int32)
    route.sparse_attention(
        tree, past, Selection(sources, rng.integers(0, most_keys + 1, sources.shape[:2], np.int32)), 0.2
    )
    addresses = rng.integers(-1, pool.shape[3] * pool.shape[4], nodes, np.int32)
    route.write_pages(pool, np.ones((2, 2, nodes, kv_heads, head_size), pool.dtype), addresses)
    width = 2 * size(64)
    rope_inputs = RopeInputs(addresses, normal(size(width // 2)), 1.0, maybe(normal(width)), maybe(normal(width)))
    route.split_heads(
        normal(nodes, heads + 2 * kv_heads, width), kv_heads, rope_inputs, addresses > 0, pick("float32", "uint16")
    )


def recurrence(route):
    key_heads = size(3)
    batch = size(3)
    nodes = size(20)
    channels = size(99)
    taps = size(4)
    shape = DeltaNet(key_heads, key_heads * size(3), size(70), size(140), 4)
    tree, states = delta_inputs([size(3) - 1 for _ in range(batch)], nodes, shape, chain=pick(True, False))
    _, steps = route.delta_rule(tree, states, np.int32(1), mamba=pick(True, False))
    route.advance_states(states, jax.tree.map(lambda x: np.stack([x, x], axis=1), steps), np.asarray(tree.mask)[:, 0])
    indices = rng.integers(0, nodes + 3, (batch, nodes, taps), np.int32)
    route.convolve(normal(batch, nodes + 3, channels), indices, normal(taps, channels), indices[..., 0] > 0)


def tokens(route):
    batch = size(3)
    nodes = size(9)
    vocab = size(3000)
    logits = normal(batch, nodes, vocab)
    live = rng.random((batch, nodes)) < 0.8
    temperature, top_p, min_p = rng.random((3, batch), np.float32)
    top_k = rng.integers(0, vocab + 2, batch, np.int32)
    seeds = np.ones((batch, 2), np.uint32)
    arguments = logits, SamplingRule(temperature, top_k, top_p, min_p, seeds), np.ones(live.shape, np.int32), live
    route.sample(*arguments)
    route.sample(*arguments, masks=np.full((*live.shape, -(-logits.shape[-1] // 32)), 0x0F0F0F0E, np.uint32))
    route.summarize(logits[0], size(min(vocab, 20)), live[0])
    route.take_rows(logits[0].astype(jnp.bfloat16), rng.integers(-2, nodes + 2, size(9)))
    route.zeros((size(10**8),), np.uint8)


def encoders(route):
    rows = size(70)
    width = size(200)
    live = rng.random(rows) < 0.8
    route.layer_norm(normal(rows, width), normal(width), LayerNorm(*normal(2, width)), 1e-5, live)
    route.activate(normal(rows, width), normal(width), pick(*ACTIVATIONS), live)
    outputs = size(150)
    inputs = MatmulInput(normal(rows, width), live, residual=maybe(normal(rows, outputs)), in_encoder=True)
    route.linear(inputs, normal(outputs, width).astype(pick("float32", "bfloat16", "float16")))
    route.segment_sum(normal(rows, width), rng.integers(-1, 3, rows, np.int32), 3)

    positions = np.concatenate([np.arange(size(80), dtype=np.int32) - pick(0, 2) for _ in range(size(4))])[None]
    kv_heads = size(3)
    heads = kv_heads * size(3)
    head_size = size(80)
    keys, values = normal(2, *positions.shape, kv_heads, head_size)
    options = AttentionOptions(0.1, maybe(size(50)), maybe(normal(heads)))
    queries = normal(*positions.shape, heads, head_size)
    route.sequence_attention(queries, keys, values, positions, options, causal=pick(True, False), dtype="float32")


def main(name, rounds):
    isa = route_named(name).isa
    route = Spoiling(replace(isa, name=f"{isa.name}-sanitized", flags=(*isa.flags, *SANITIZE)))
    for _ in range(int(rounds)):
        for kind in (*LAYOUTS, "float32", "bfloat16", "float16"):
            matmuls(route, kind)
        for dtype in ("float32", "bfloat16", "float16"):
            adapters(route, dtype)
        for dtype in ("float32", "bfloat16", "float16", "int8", "fp8"):
            attention(route, dtype)
            recurrence(route)
            tokens(route)
            encoders(route)
        jax.clear_caches()
    assert calls.keys() == {*kernel_names(), "planes_linear"} == {*refused, "zeros"}
    print(f"{calls.total()} calls; of {SPOILT_PER_CALL} spoilt copies of each, {refused.total()} were refused")


if __name__ == "__main__":
    main(*sys.argv[1:])
