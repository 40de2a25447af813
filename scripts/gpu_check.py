"""Checks the Pallas route on this machine's GPU, and times it. It needs no network and no install, only JAX.

Each part runs in a process of its own, so that a compiler abort or a hang costs that part alone.
"""

import argparse
import functools
import itertools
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
from jaxinfer.cache.paged import PAGE_SIZE, PagedCache, PoolLayout
from jaxinfer.engine.timing import time_passes
from jaxinfer.evals.kernels import attention_inputs, random_weight
from jaxinfer.evals.steps import best_seconds, bytes_per_step, measure_bandwidth, time_drafted_steps, time_steps
from jaxinfer.evals.synthetic import SHAPES, random_model
from jaxinfer.ops.device import choose_route, device_name
from jaxinfer.ops.formats import INT8, LAYOUTS
from jaxinfer.ops.pallas import PallasRoute
from jaxinfer.ops.quantized import Quantized
from jaxinfer.ops.route import Route
from jaxinfer.ops.rows import Rows

BUDGET_S = 560
PART_LIMIT_S = 150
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
def product(route: Route, x: jax.Array, weight: Quantized, dtype: str) -> jax.Array:
    return route.quantized_linear(Rows(x, jnp.ones(len(x), bool)), weight, dtype)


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
    ]
    for case in cases[:4] if dry_run else cases:
        lengths, nodes, heads, kv_heads, size, dtype = case
        inputs = attention_inputs(*case, chain=nodes > 32)
        actual, expected = (jax.jit(one.attention, static_argnums=2)(*inputs, size**-0.5) for one in (route, Route()))
        yield compare(f"{nodes} nodes after {lengths}, {heads}/{kv_heads} heads of {size}", actual, expected, dtype)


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
        cache = PagedCache(layout.allocate(pages), jnp.array([[pages - 1, pages - 2]]), jnp.zeros(1, jnp.int32))
        _, entry = cache.attend(route, last_layer, qkv[0], qkv[1], qkv[2], mask)
        cache = cache.commit(route, [entry] * layout.layers, mask[:, -1])
        return cache.attend(route, last_layer, qkv[2], qkv[0], qkv[1], mask)[0]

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


def check_draft_loop(route: Route, dry_run: bool) -> Findings:
    """A model's int8 copy drafts for it. Sampled text leaves lookup nothing, so saved steps are the model's work."""

    def sure_model(quant: str | None) -> Model:
        model = random_model(SHAPES["tiny"], route, "float32", quant)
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
    shape: str, quant: str | None, kv_dtype: str | None, sizes: tuple[int, ...], route: Route, dry_run: bool
) -> Findings:
    model = random_model(SHAPES["tiny" if dry_run else shape], route, "bfloat16", quant, kv_dtype)
    size, context, steps = bytes_per_step(model), 20 if dry_run else 1024, 1 if dry_run else 32
    bandwidth = measure_bandwidth(route, size)
    yield True, f"{size / 1e9:.2f} GB a step, {context} tokens cached, memory reads at {bandwidth / 1e9:.0f} GB/s"
    single = None
    for nodes in (1, 8) if dry_run else sizes:
        seconds = time_steps(model, [nodes], context=context, steps=steps, rounds=1 if dry_run else 3)[nodes]
        single = single or seconds
        share = size / seconds / bandwidth
        yield (
            True,
            f"{nodes:2} nodes: {1e3 * seconds:.2f} ms, {seconds / single:.2f} single steps, {share:.0%} of bandwidth",
        )


PARTS: dict[str, Callable[[Route, bool], Findings]] = {
    "matmul": check_matmul,
    "int8-activations": check_int8_activations,
    "attention": check_attention,
    "large-pool": check_large_pool,
    "loop": check_loop,
    "draft-loop": check_draft_loop,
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
}


def run_part(name: str, dry_run: bool) -> bool:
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


def run_all(names: list[str], dry_run: bool) -> bool:
    deadline, failures = time.monotonic() + BUDGET_S, {}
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
    parser.add_argument("--here", choices=PARTS, help="run one part in this process")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)}")
    passed = (
        run_part(options.here, options.dry_run)
        if options.here
        else run_all(options.parts or list(PARTS), options.dry_run)
    )
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
