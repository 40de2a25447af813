"""Checks the Pallas route on this machine's GPU, and times it. It needs no network and no install.

JAX is enough, but for the last parts, which time transformers.

Each part runs in a process of its own, so that a compiler abort or a hang costs that part alone.
"""

import argparse
import functools
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer import Model, ModelError, functional
from jaxinfer.cache.paged import PAGE_SIZE, Pages, PoolLayout
from jaxinfer.draft.lookup import Lookup
from jaxinfer.engine.timing import time_passes
from jaxinfer.evals.kernels import attention_inputs, delta_inputs, random_weight
from jaxinfer.evals.steps import best_seconds, bytes_per_step, measure_bandwidth, time_drafted_steps, time_steps
from jaxinfer.evals.synthetic import SHAPES, random_model
from jaxinfer.evals.tuning import try_graphs
from jaxinfer.formats import FORMATS, INT8, LAYOUTS
from jaxinfer.models.config import DeltaNet
from jaxinfer.ops.attention import Scoring
from jaxinfer.ops.device import available_routes, choose_route, device_name
from jaxinfer.ops.experts import Picks
from jaxinfer.ops.heads import Turn
from jaxinfer.ops.pallas import PallasRoute
from jaxinfer.ops.plans import Tuning
from jaxinfer.ops.route import Route
from jaxinfer.ops.rows import Rows
from jaxinfer.quant.weight import matmul
from scripts.racing.static_cache import time_compiled_steps

PART_LIMIT_S = 240
TOLERANCES = {
    "float32": 1e-4,
    "bfloat16": 2e-2,
    "int8": 2e-2,
    "fp8": 2e-2,
}  # of the largest error, against the largest value

Findings = Iterator[tuple[bool, str]]  # whether it is as it should be, and what was seen


def compare(label: str, actual: jax.Array, expected: jax.Array, dtype: str) -> tuple[bool, str]:
    error = float(jnp.abs(actual - expected).max() / jnp.abs(expected).max())
    return error <= TOLERANCES[dtype], f"{label}, {dtype}: error {error:.1e}"


def check_matmul(route: Route, dry_run: bool) -> Findings:
    """Each layout takes three of the shapes."""
    shapes = [(1, 4096, 6144), (16, 14_336, 4096), (32, 576, 49_155), (512, 4096, 4096), (7, 960, 2560)]
    cases = zip([*LAYOUTS.values()] * (1 if dry_run else 3), itertools.cycle([(3, 192, 70)] if dry_run else shapes))
    for index, (kind, (rows, inputs, outputs)) in enumerate(cases):
        dtype = "float32" if index % 4 == 1 else "bfloat16"
        x, weight = (
            jax.random.normal(jax.random.key(0), (rows, inputs)),
            jax.device_put(random_weight(kind, outputs, inputs)),
        )
        actual, expected = (product(one, x, weight, dtype) for one in (route, Route()))
        yield compare(f"{kind.layout}, {rows} x {inputs} x {outputs}", actual, expected, dtype)


def check_int8_activations(route: Route, dry_run: bool) -> Findings:
    """What the route pallas-int8 changes: a matmul of prefill, on the integer tensor cores."""
    rows, inputs, outputs = (128, 128, 70) if dry_run else (512, 4096, 28_672)
    x, weight = (
        jax.random.normal(jax.random.key(0), (rows, inputs)),
        jax.device_put(random_weight(INT8, outputs, inputs)),
    )
    expected = product(Route(), x, weight, "float32")
    for one in (route, PallasRoute(interpret=dry_run, int8_activations=True)):
        multiply = functools.partial(product, one, x, weight, "bfloat16")
        yield compare(f"{one.name}, {rows} x {inputs} x {outputs}", multiply(), expected, "bfloat16")
        yield True, f"{one.name}: {1e3 * best_seconds(multiply):.3f} ms"


@functools.partial(jax.jit, static_argnames=["route", "dtype"])
def product(route: Route, x: jax.Array, weight: Any, dtype: str) -> jax.Array:
    return matmul(route, Rows(x, jnp.ones(len(x), bool)), weight, dtype)


def check_attention(route: Route, dry_run: bool) -> Findings:
    cases = [  # lengths, nodes, heads, KV heads, head size, dtype
        ([0, 70], 5, 3, 1, 32, "float32"),
        ([33], 40, 2, 2, 96, "bfloat16"),
        ([70], 3, 4, 2, 64, "int8"),
        ([70], 3, 4, 2, 64, "fp8"),
        ([4000, 9], 16, 32, 8, 128, "int8"),
        ([1000], 512, 32, 8, 128, "fp8"),
        ([4000], 1, 32, 8, 128, "bfloat16"),
        ([1, 517, 2048], 16, 32, 8, 64, "bfloat16"),
        ([300, 16], 8, 28, 4, 128, "float32"),
        ([1000], 512, 32, 8, 128, "bfloat16"),
        ([3000], 16, 24, 4, 256, "bfloat16"),
    ]
    for index, case in enumerate(cases[:4] if dry_run else cases):
        lengths, nodes, heads, kv_heads, size, dtype = case
        inputs = attention_inputs(*case, chain=nodes > 32)
        scoring = Scoring(size**-0.5, *((max(lengths) // 3, jnp.linspace(-2, 4, heads)) if index % 3 == 0 else ()))
        actual, expected = (
            jax.jit(functools.partial(one.attention, scoring=scoring))(*inputs) for one in (route, Route())
        )
        label = f"{nodes} nodes after {lengths}, {heads}/{kv_heads} heads of {size}"
        yield compare(label + ", a window and sinks" * bool(scoring.window), actual, expected, dtype)


def check_heads(route: Route, dry_run: bool) -> Findings:
    for rows, heads, kv_heads, size, half, normed in [(16, 32, 8, 128, 64, False), (5, 7, 1, 80, 20, True)]:
        qkv = jax.random.normal(jax.random.key(0), (rows, heads + 2 * kv_heads, size))
        turn = Turn(jnp.arange(rows), jnp.linspace(0, 1, half), 1.1, *(qkv[0, :2] if normed else ()))
        actual, expected = (
            jnp.concatenate(one.split_heads(qkv, kv_heads, turn, turn.positions >= 0), axis=1)
            for one in (route, Route())
        )
        yield compare(f"{heads}/{kv_heads} heads of {size}{', with norms' * normed}", actual, expected, "float32")


def check_experts(route: Route, dry_run: bool) -> Findings:
    cases = [  # rows, picks, experts, inputs, outputs, format
        (3, 2, 4, 72, 20, "mxfp4"),
        (1, 2, 8, 4096, 4096, "int4"),
        (16, 8, 128, 2048, 1536, "fp8"),
        (512, 4, 32, 2880, 2880, "mxfp4"),
        (16, 8, 32, 1000, 1000, None),
    ]
    for rows, count, total, inputs, outputs, quant in cases[:1] if dry_run else cases:
        x, logits = (jax.random.normal(jax.random.key(0), (rows, size)) for size in (inputs, total))
        shape = total * outputs, inputs
        weight = (
            random_weight(FORMATS[quant], *shape) if quant else jax.random.normal(jax.random.key(1), shape, "bfloat16")
        )
        experts, weight = jax.lax.top_k(logits, count)[1], jax.device_put(weight)
        actual, expected = (grouped_product(one, x, experts, weight, total) for one in (route, Route()))
        yield compare(f"{rows} rows, {count} of {total} experts, {quant}", actual, expected, "bfloat16")


@functools.partial(jax.jit, static_argnames=["route", "total"])
def grouped_product(route: Route, x: jax.Array, experts: jax.Array, weight: Any, total: int) -> jax.Array:
    return matmul(route, Rows(x, jnp.ones(len(x), bool)), weight, "bfloat16", Picks(experts, experts, total))


def check_delta(route: Route, dry_run: bool) -> Findings:
    """A whole chunk at once, against two of half its size with a commit between."""
    nodes, shape = (8, DeltaNet(1, 2, 16, 16, 4)) if dry_run else (512, DeltaNet(16, 48, 128, 128, 4))
    (tree, states), half = delta_inputs([5], nodes, shape, chain=True), nodes // 2
    first, second = (
        tree._replace(qkv=tree.qkv[:, run], rates=tree.rates[:, run], mask=tree.mask[:, run, run])
        for run in (slice(half), slice(half, None))
    )
    rule = functools.partial(jax.jit(route.delta_rule), layer=jnp.int32(1))
    steps = jax.tree.map(lambda part: jnp.stack([part, part], axis=1), rule(first, states)[1])
    later = states._replace(pool=route.advance_states(states, steps, first.mask[:, -1]))
    yield compare(f"{nodes} tokens", rule(tree, states)[0][:, half:], rule(second, later)[0], "float32")
    yield True, f"a layer's chunk: {1e3 * best_seconds(lambda: rule(tree, states)[0]):.3f} ms"


def check_large_pool(route: Route, dry_run: bool) -> Findings:
    """Past 4 GiB, kernels address memory in another way. This writes and reads the far end of such a pool."""
    for dtype in ["int8"] if dry_run else ["bfloat16", "int8"]:
        layout = PoolLayout(layers=32, kv_heads=8, head_size=128, dtype=dtype)
        yield _check_pool(route, layout, 4 if dry_run else layout.usable_pages(4096, route))


def _check_pool(route: Route, layout: PoolLayout, pages: int) -> tuple[bool, str]:
    last_layer = jnp.int32(layout.layers - 1)
    keys = jax.random.split(jax.random.key(0), 3)
    qkv = tuple(jax.random.normal(key, (1, 32, layout.kv_heads, layout.head_size)) for key in keys)
    mask = jnp.tri(32, dtype=bool)[None]

    @functools.partial(jax.jit, static_argnums=[0, 1])
    def attend_twice(route: Route, pages: int) -> jax.Array:
        cache, scoring = (
            Pages(layout.allocate(pages, route), jnp.array([[pages - 1, pages - 2]]), jnp.zeros(1, jnp.int32)),
            Scoring(0.1),
        )
        _, entry = cache.attend(route, last_layer, qkv, mask, scoring)
        cache = Pages(cache.commit(route, [entry] * layout.layers, mask[:, -1]), cache.table, cache.lengths + 32)
        return cache.attend(route, last_layer, qkv[::-1], mask, scoring)[0]

    label = f"the end of {pages * PAGE_SIZE * layout.bytes_per_token / 1e9:.1f} GB"
    return compare(label, attend_twice(route, pages), attend_twice(Route(), 2), layout.dtype)


def check_loop(route: Route, dry_run: bool) -> Findings:
    """In float32 the tokens must agree. In bfloat16, rounding may part them, and it reports how often."""
    prompts = np.tile(np.random.default_rng(0).integers(0, 131, (4, 10)), 4)
    for dtype in ["float32"] if dry_run else ["float32", "bfloat16"]:
        model = random_model(SHAPES["tiny"], route, dtype, "int8")
        run = functools.partial(
            functional.generate,
            tokens=prompts,
            lengths=np.array([40, 3, 17, 32]),
            key=jax.random.key(0),
            max_tokens=24 if dry_run else 64,
            temperature=np.array([0, 0, 0.3, 1]),
            top_p=0.9,
        )
        drafted = run(model, draft="lookup")
        yield bool(drafted.steps.sum() < (drafted.lengths - 1).sum()), f"{dtype}: {drafted.steps.tolist()} steps"
        others = {"plain decoding": model} | (
            {"the xla route": replace(model, route=Route())} if dtype == "float32" else {}
        )
        for name, other in others.items():
            same = int((run(other, draft="none").tokens == drafted.tokens).all(axis=1).sum())
            yield same == len(prompts) or dtype != "float32", f"{dtype}: {same} of {len(prompts)} rows equal {name}"


def check_draft_loop(shape: str, route: Route, dry_run: bool) -> Findings:
    """A model's int8 copy drafts for it. Sampled text leaves lookup nothing, so saved steps are the model's work."""

    def sure_model(quant: str | None) -> Model:
        model = random_model(SHAPES[shape], route, "float32", quant)
        return replace(model, params=replace(model.params, final_norm=model.params.final_norm * 30))

    target, small = sure_model(None), sure_model("int8")
    prompts, tokens = np.random.default_rng(0).integers(0, 131, (2, 20)), 24 if dry_run else 96
    options: dict[str, Any] = {"key": jax.random.key(0), "max_tokens": tokens, "temperature": 10.0}
    run = functools.partial(functional.generate, target, prompts, np.array([20, 3]), **options)
    plain, drafted = run(draft="none"), run(draft=small)
    same = int((plain.tokens == drafted.tokens).all(axis=1).sum())
    yield same == len(prompts), f"{same} of {len(prompts)} rows equal plain decoding"
    yield bool((drafted.steps <= tokens // 2).all()), f"{drafted.steps.tolist()} steps for {tokens} tokens"


def time_draft_model(route: Route, dry_run: bool) -> Findings:
    """Llama-3.2-1B at int8 drafting for Llama-3.1-8B in bfloat16. With random weights, only the times mean anything."""
    target = random_model(SHAPES["tiny" if dry_run else "Llama-3.1-8B"], route, "bfloat16", None)
    small = random_model(SHAPES["tiny" if dry_run else "Llama-3.2-1B"], route, "bfloat16", "int8")
    for name, model, nodes in (("the draft model", small, 8), ("the target", target, 16))[: 2 - dry_run]:
        times = time_passes(model, 1, nodes)
        yield True, f"a pass of {name}: {1e3 * times[1]:.2f} ms, and {1e3 * times[nodes]:.2f} with {nodes} nodes"
    seconds, passes = time_drafted_steps(target, small, context=20 if dry_run else 1024, steps=2 if dry_run else 8)
    yield passes >= 1, f"a step of the loop: {1e3 * seconds:.2f} ms, with {passes:.1f} passes of the draft model"


def time_shape(
    shape: str,
    quant: str | None,
    kv_dtype: str | None,
    sizes: tuple[int, ...],
    route: Route,
    dry_run: bool,
    context: int = 1024,
) -> Findings:
    stand_in = {"Qwen3.5-27B": "tiny-hybrid", "Mixtral-8x7B": "tiny-experts"}.get(shape, "tiny")
    model = random_model(SHAPES[stand_in if dry_run else shape], route, "bfloat16", quant, kv_dtype)
    size, context, steps = bytes_per_step(model), 20 if dry_run else context, 1 if dry_run else 32
    bandwidth = measure_bandwidth(route, size)
    yield True, f"{size / 1e9:.2f} GB a step, {context} tokens cached, memory reads at {bandwidth / 1e9:.0f} GB/s"
    single = None
    for nodes in (1, 8) if dry_run else sizes:
        seconds = time_steps(model, [nodes], context=context, steps=steps, rounds=1 if dry_run else 3)[nodes]
        single = single or seconds
        share = bytes_per_step(model, nodes) / seconds / bandwidth
        yield (
            True,
            f"{nodes:2} nodes: {1e3 * seconds:.2f} ms, {seconds / single:.2f} single steps, {share:.0%} of bandwidth",
        )
    if peak := (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"):
        yield True, f"memory peaked at {peak / 1e9:.1f} GB"


def check_hopper(route: Route, dry_run: bool) -> Findings:
    """What the route pallas-hopper changes, beside the usual kernels."""
    if "pallas-hopper" not in available_routes() and not (dry_run and jax.__version_info__ >= (0, 11)):
        yield True, "not run: it needs a Hopper card, or for a dry run JAX 0.11"
        return
    hopper, (inputs, outputs) = PallasRoute(interpret=dry_run, hopper=True), (128, 64) if dry_run else (4096, 28_672)
    for quant, rows in itertools.product(["fp8", "int8", None], [3] if dry_run else [16, 512]):
        x, plain = (jax.random.normal(jax.random.key(n), (n, inputs)) for n in (rows, outputs))
        weight = jax.device_put(random_weight(FORMATS[quant], outputs, inputs)) if quant else plain.astype("bfloat16")
        usual, mosaic = (functools.partial(product, one, x, weight, "bfloat16") for one in (route, hopper))
        yield compare(f"{quant or 'bf16'}, {rows} x {inputs} x {outputs}", mosaic(), usual(), "bfloat16")
        yield True, f"{1e3 * best_seconds(mosaic):.3f} ms, and {1e3 * best_seconds(usual):.3f} on {route.name}"


def check_one_graph(route: Route, dry_run: bool) -> Findings:
    assert isinstance(route, PallasRoute)
    model = random_model(SHAPES["tiny" if dry_run else "Llama-3.2-1B"], route, "bfloat16", "int8")
    for one_graph, seconds, fault in try_graphs(model, Lookup(), route, Tuning()):
        seen = fault or f"{1e3 * seconds:.2f} ms a step"
        yield not fault, f"{'one graph' if one_graph else 'several graphs'}: {seen}"


def time_transformers(shape: str, route: Route, dry_run: bool) -> Findings:
    config, device = (SHAPES["tiny"], "cpu") if dry_run else (SHAPES[shape], "cuda")
    seconds, error = time_compiled_steps(config, device, context=20 if dry_run else 1024, steps=2 if dry_run else 32)
    yield error < 0.2, f"bfloat16 on {device}: {1e3 * seconds:.2f} ms a step; logits within {error:.1e} of uncached"


PARTS: dict[str, Callable[[Route, bool], Findings]] = {
    "matmul": check_matmul,
    "int8-activations": check_int8_activations,
    "attention": check_attention,
    "heads": check_heads,
    "large-pool": check_large_pool,
    "loop": check_loop,
    "experts": check_experts,
    "delta": check_delta,
    "draft-loop": functools.partial(check_draft_loop, "tiny"),
    "hybrid-loop": functools.partial(check_draft_loop, "tiny-hybrid"),
    "experts-loop": functools.partial(check_draft_loop, "tiny-experts"),
    "Qwen3.5-27B-fp8-250k": functools.partial(time_shape, "Qwen3.5-27B", "fp8", None, (1, 16), context=250_000),
    "Mixtral-8x7B-int4": functools.partial(time_shape, "Mixtral-8x7B", "int4", None, (1, 16)),
    "1B-drafts-for-8B": time_draft_model,
    **{
        f"{shape}-{quant or 'bf16'}": functools.partial(time_shape, shape, quant, None, (1, 8, 16, 32))
        for shape in ("Llama-3.1-8B", "Llama-3.2-1B")
        for quant in ("int8", None)
    },
    **{
        f"Llama-3.1-8B-{quant}{f'-{kv_dtype}-cache' if kv_dtype else ''}": functools.partial(
            time_shape, "Llama-3.1-8B", quant, kv_dtype, (1, 16)
        )
        for quant, kv_dtype in (("int4", "int8"), ("fp8", "fp8"), ("nvfp4", None), ("mxfp4", None))
    },
    "hopper": check_hopper,
    "one-graph": check_one_graph,
    **{f"transformers-{one}": functools.partial(time_transformers, one) for one in ("Llama-3.1-8B", "Llama-3.2-1B")},
}


def run_part(name: str, dry_run: bool) -> bool:
    if name.startswith("transformers"):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # torch needs the card's memory
    try:
        route = choose_route("pallas-interpret" if dry_run else "pallas")
    except ModelError as error:
        sys.exit(f"{name}: {error}; try --dry-run")
    print(
        f"{name}{' at tiny shapes' * dry_run}: route {route.name}, {device_name()}, JAX {jax.__version__}", flush=True
    )
    passed = True
    for fine, seen in PARTS[name](route, dry_run):
        print(f"  {seen}{'' if fine else '  <- WRONG'}", flush=True)
        passed &= fine
    return passed


def run_all(names: list[str], dry_run: bool, minutes: float) -> bool:
    deadline, failures = time.monotonic() + 60 * minutes, {}
    for name in names:
        limit = min(PART_LIMIT_S, deadline - time.monotonic())
        command = [sys.executable, __file__, "--here", name, *["--dry-run"] * dry_run]
        try:
            if status := subprocess.run(command, timeout=max(limit, 0), check=False).returncode:
                failures[name] = f"exit status {status}"
        except subprocess.TimeoutExpired:
            failures[name] = "out of time"
    for name, reason in failures.items():
        print(f"FAILED {name}: {reason}")
    print(f"{len(names) - len(failures)} of {len(names)} parts passed")
    return not failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; all by default")
    parser.add_argument("--dry-run", action="store_true", help="tiny shapes, in the interpreter, on any device")
    parser.add_argument("--minutes", type=float, default=9.3, help="parts that do not fit in this time fail")
    parser.add_argument("--here", choices=PARTS, help="run one part in this process")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)}")
    passed = (
        run_part(options.here, options.dry_run)
        if options.here
        else run_all(options.parts or list(PARTS), options.dry_run, options.minutes)
    )
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
