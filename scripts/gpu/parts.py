"""What `gpu_check.py` checks and times, on random weights at real shapes."""

import functools
import importlib.util
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxinfer
from jaxinfer import Model
from jaxinfer.backends.gpu.autotune import PREFERENCES, try_kernels
from jaxinfer.backends.gpu.kernels import XLA, candidates
from jaxinfer.backends.gpu.operations import Attention, Matmul, Operation
from jaxinfer.backends.gpu.results import TrialResults
from jaxinfer.backends.gpu.route import PallasRoute, operations_of
from jaxinfer.backends.gpu.trials import Trial
from jaxinfer.backends.reference.attention import AttentionOptions
from jaxinfer.backends.route import Route
from jaxinfer.backends.select import choose_route
from jaxinfer.bench.steps import compile_steps, measure_bandwidth, time_drafted_steps, time_steps
from jaxinfer.bench.synthetic import SHAPES, random_model
from jaxinfer.bench.tuning import try_one_graph
from jaxinfer.kv_cache.paged import PAGE_SIZE, PagedKV, PagedLayout
from jaxinfer.loading.model import trace_step, with_chosen_kernels
from jaxinfer.models.config import Config
from jaxinfer.quant.formats import LAYOUTS
from jaxinfer.spec.lookup import LookupDrafter
from pallas_kernels import has_triton
from scripts.gpu.runner import Finding
from scripts.racing.static_cache import time_compiled_steps

SMALL = "Llama-3.2-1B"
LLAMA = "Llama-3.1-8B"
QWEN = "Qwen3.5-27B"
MIXTRAL = "Mixtral-8x7B"
OTHER_OPERATIONS = (
    *(Matmul(layout, "bfloat16", 4096, 4096, normed=True) for layout in LAYOUTS),
    Attention(32, 8, 128, "int8"),
    Attention(64, 8, 64, "fp8", windowed=True, sinks=True),
)

Findings = Iterator[Finding]
Weights = tuple[str, str | None]  # a shape, and a format


@dataclass(frozen=True)
class Setup:
    dry_run: bool
    wait_for_turn: Callable[[], None]  # a part calls it before it times anything, or takes much memory

    @property
    def route(self) -> PallasRoute:
        route = choose_route("pallas-interpret" if self.dry_run else "pallas")
        assert isinstance(route, PallasRoute)
        return route

    def config(self, shape: str, layers: int | None = None) -> Config:
        if self.dry_run:
            return SHAPES[{QWEN: "tiny-hybrid", MIXTRAL: "tiny-experts"}.get(shape, "tiny")]
        return replace(SHAPES[shape], blocks=SHAPES[shape].blocks[:layers])

    def model(self, weights: Weights, route: Route | None = None, layers: int | None = None) -> Model:
        return random_model(self.config(weights[0], layers), route or self.route, "bfloat16", weights[1])

    def abstract_model(self, weights: Weights, route: Route | None = None, layers: int | None = None) -> Model:
        return jax.eval_shape(lambda: self.model(weights, route, layers))


def check_kernels(models: Sequence[Weights], others: Sequence[Operation], setup: Setup) -> Findings:
    """Each kernel that a first use would try, against the reference. The later parts then find them chosen."""
    card = setup.route.card
    operations = list(others)
    for weights in models:
        model = setup.abstract_model(weights, layers=4)
        operations += operations_of(lambda route, model=model: trace_step(replace(model, route=route)), card)  # type: ignore[misc]
    if setup.dry_run:
        operations = operations[-3:]
    trials = []
    for operation in dict.fromkeys(operations):
        usable = candidates(operation, card)
        kernels = [kernel for kernel in usable if kernel.promises_same_bits(operation)] or usable
        trials += [Trial(operation, kernel) for kernel in kernels]
    setup.wait_for_turn()
    results = TrialResults.load(card)
    try_kernels(trials, card, results)
    for operation, kernel in trials:
        label = f"{operation}: {kernel}"
        result = results.of.get(operation, {}).get(kernel)
        if result is None or result.fault:
            yield Finding(label, (result and result.fault) or "could not be tried", False)
        else:
            value = f"{1e6 * result.seconds:.0f} us, {'the same' if result.same_bits else 'other'} bits in a batch"
            yield Finding(label, value, result.same_bits or not kernel.promises_same_bits(operation))


def check_same_tokens(weights: Weights, setup: Setup) -> Findings:
    """Four layers, sampled. A reward for repeating a token makes lookup's guesses good."""
    model = with_chosen_kernels(setup.model(weights, layers=4))
    prompts = np.tile(np.random.default_rng(0).integers(0, 131, (3, 5)), 4 if setup.dry_run else 60)
    lengths = np.array([prompts.shape[1], 3, 17])
    # With experts, only a long match is worth verifying, so the reply must go on for longer.
    fewest_tokens = 10 if model.config.experts else 4
    max_tokens = fewest_tokens if setup.dry_run else 64
    options: dict[str, Any] = {"max_tokens": max_tokens, "presence_penalty": -20.0, "top_p": 0.9}

    def generate(rows: int, draft: str) -> Any:
        temperature = np.array([0, 0.3, 1])[:rows]
        arguments = model, prompts[:rows], lengths[:rows]
        return jaxinfer.generate(*arguments, key=jax.random.key(0), temperature=temperature, draft=draft, **options)

    plain = generate(3, "none")
    drafted = generate(3, "lookup")
    alone = generate(1, "none")
    saved = int(plain.steps.sum() - drafted.steps.sum())
    yield Finding(f"steps that drafting saved, on {model.route.description}", str(saved), saved > 0)
    for label, other in (("with drafting", drafted), ("alone", alone)):
        rows = len(other.tokens)
        same = (other.tokens == plain.tokens[:rows]) & (other.logprobs == plain.logprobs[:rows])
        yield Finding(f"equal tokens and log-probabilities {label}", f"{same.sum()} of {same.size}", bool(same.all()))


def time_model(weights: Weights, kernels: str, setup: Setup) -> Findings:
    """Steps of one user. `kernels` is "best", "triton" or "xla"."""
    if kernels == "triton":
        if not has_triton():
            yield Finding("not run", f"JAX {jax.__version__} has no Triton")
            return
        os.environ[PREFERENCES] = "matmul=triton,attention=triton,rope=triton"
    route = {"xla": XLA.route(setup.route.card)}.get(kernels, setup.route)
    if kernels == "triton" and setup.dry_run:
        route = replace(setup.route, unchecked=("triton",))
    abstract = setup.abstract_model(weights, route)
    if not _fits(abstract):
        yield Finding("not run", "the weights do not fit this card")
        return
    abstract = with_chosen_kernels(abstract)
    sizes, length = (
        ([1, 2], {"context": 20, "steps": 1}) if setup.dry_run else ([1, 16], {"context": 1024, "steps": 32})
    )
    compile_steps(abstract, sizes, **length)
    setup.model(weights, layers=4)  # compiles what makes the weights
    setup.wait_for_turn()

    bandwidth = measure_bandwidth(Route(), abstract.bytes_read(1))
    yield Finding("route", abstract.route.description)
    yield Finding("memory bandwidth", f"{bandwidth / 1e9:.0f} GB/s")
    model = setup.model(weights, abstract.route)
    times = time_steps(model, sizes, rounds=1 if setup.dry_run else 3, **length)
    for nodes, seconds in times.items():
        share = model.bytes_read(nodes) / seconds / bandwidth
        value = f"{1e3 * seconds:.2f} ms, {share:.0%} of bandwidth, {seconds / times[1]:.2f} single steps"
        yield Finding(f"a step of {nodes}", value)


def _fits(model: Model) -> bool:
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", np.inf)
    return 1.1 * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(model)) < limit


def time_transformers(setup: Setup) -> Findings:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        yield Finding("not run", "it needs torch and transformers")
        return
    setup.wait_for_turn()
    device, context, steps = ("cpu", 20, 2) if setup.dry_run else ("cuda", 1024, 32)
    seconds, error = time_compiled_steps(setup.config(LLAMA), device, context, steps)
    yield Finding("a step of 1", f"{1e3 * seconds:.2f} ms")
    yield Finding("error against an uncached pass", f"{error:.1e}", error < 0.2)


def time_draft_model(setup: Setup) -> Findings:
    setup.wait_for_turn()
    target, small = (with_chosen_kernels(setup.model(weights)) for weights in ((LLAMA, "int4"), (SMALL, "int4")))
    context, steps = (20, 1) if setup.dry_run else (1024, 8)
    seconds, passes = time_drafted_steps(target, small, context=context, steps=steps)
    yield Finding("a step", f"{1e3 * seconds:.2f} ms, with {passes:.1f} passes of the draft model", passes >= 1)


def check_one_graph(setup: Setup) -> Findings:
    if setup.dry_run:
        yield Finding("not run", "it needs a card")
        return
    setup.wait_for_turn()
    trial = try_one_graph(with_chosen_kernels(setup.model((LLAMA, "int4"))), LookupDrafter())
    yield Finding("a sampled step, as several graphs", f"{1e3 * trial.usual_s:.2f} ms")
    yield Finding("as one graph", trial.fault or f"{1e3 * trial.graphed_s:.2f} ms", not trial.fault)


def check_large_pool(setup: Setup) -> Findings:
    """Offsets past 2 and 4 GiB overflow 32 bits. This writes and reads the far end of such a pool."""
    queries, keys, values = jax.random.normal(jax.random.key(0), (3, 1, 32, 8, 128), jnp.bfloat16).astype(jnp.float32)
    mask = jnp.tri(32, dtype=bool)[None]

    def write_and_attend(layout: PagedLayout, pages: int, route: Route) -> jax.Array:
        cache = PagedKV(layout.allocate(pages, route), jnp.array([[pages - 1, pages - 2]]), jnp.zeros(1, jnp.int32))
        last_layer = jnp.int32(layout.layers - 1)
        entry = cache.entry(keys, values)
        cache = PagedKV(cache.commit(route, [entry] * layout.layers, mask[:, -1]), cache.table, cache.lengths + 32)
        return cache.attend(route, last_layer, queries, cache.entry(values, keys), mask, AttentionOptions(0.1))

    setup.wait_for_turn()
    for dtype in ["int8"] if setup.dry_run else ["bfloat16", "int8"]:
        layout = PagedLayout(layers=32, kv_heads=8, head_size=128, dtype=dtype)
        attend = jax.jit(functools.partial(write_and_attend, layout), static_argnums=[0, 1])
        route = setup.route.for_program(functools.partial(attend.trace, 2))
        pages = 4 if setup.dry_run else layout.usable_pages(4200, route)
        actual = attend(pages, route)
        expected = attend(2, Route())
        error = float(jnp.abs(actual - expected).max() / jnp.abs(expected).max())
        label = f"the end of {pages * PAGE_SIZE * layout.bytes_per_token / 1e9:.1f} GB of {dtype}"
        yield Finding(f"{label}, on {route.description}", f"error {error:.1e}", error < 2e-2)


def _part(run: Callable[..., Findings], *arguments: Any) -> Callable[[Setup], Findings]:
    return functools.partial(run, *arguments)


_8B: dict[str, Weights] = {"8B-bf16": (LLAMA, None), "8B-int4": (LLAMA, "int4")}
_LARGE: dict[str, Weights] = {"27B-fp8": (QWEN, "fp8"), "Mixtral-int4": (MIXTRAL, "int4")}

STAGES: list[dict[str, Callable[[Setup], Findings]]] = [  # what matters most comes first
    {"kernels-8B": _part(check_kernels, list(_8B.values()), ())},
    {
        **{f"same-tokens-{name}": _part(check_same_tokens, weights) for name, weights in _8B.items()},
        **{name: _part(time_model, weights, "best") for name, weights in _8B.items()},
    },
    {
        **{f"{name}-{other}": _part(time_model, _8B[name], other) for other in ("triton", "xla") for name in _8B},
        "8B-bf16-transformers": time_transformers,
    },
    {"kernels-large": _part(check_kernels, list(_LARGE.values()), ())},
    {
        **{f"same-tokens-{name}": _part(check_same_tokens, weights) for name, weights in _LARGE.items()},
        **{name: _part(time_model, weights, "best") for name, weights in _LARGE.items()},
    },
    {"kernels-other": _part(check_kernels, [(SMALL, "int4")], OTHER_OPERATIONS)},
    {"large-pool": check_large_pool, "1B-drafts-for-8B": time_draft_model, "one-graph": check_one_graph},
]
PARTS = {name: part for stage in STAGES for name, part in stage.items()}
