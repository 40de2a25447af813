"""`jaxinfer bench`."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from jaxinfer.bench.speed import Speed, by_category
from jaxinfer.cli.load import load_options, measure_load
from jaxinfer.cli.options import (
    INPUT_FILE,
    SectionedCommand,
    field_option,
    model_options,
    refuse_unused,
    sampling_options,
)
from jaxinfer.cli.startup import check_prompts, load_llm, note, stages, warm_up
from jaxinfer.host import format_bytes, peak_memory
from jaxinfer.inputs.data_file import DataFile
from jaxinfer.inputs.layouts import DataRow
from jaxinfer.inputs.prompts import BUILT_IN_PROMPTS, read_prompts
from jaxinfer.progress import track
from jaxinfer.sampling_params import SamplingParams

if TYPE_CHECKING:
    from jaxinfer.llm import LLM

Row = dict[str, Any]

_TREE_SIZES = (1, 4, 8, 16, 32)
_STEP_CONTEXT = 256
_DEPTHS_SHOWN = 4

# A row's key, its heading in the table, and how its value is shown.
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "category": ("category", str),
    "prompts": ("n", str),
    "tokens_per_s": ("tokens\n/s", "{:.1f}".format),
    "tokens_per_step": ("tokens\n/step", "{:.2f}".format),
    "acceptance_by_depth": ("% accepted\nby depth", lambda x: " ".join(f"{100 * p:3.0f}" for p in x[:_DEPTHS_SHOWN])),
    "ttft_s": ("first\ntoken, s", "{:.2f}".format),
    "draft_share": ("draft's\nshare, est.", "{:.0%}".format),
    "nodes": ("nodes", str),
    "step_ms": ("ms/step", "{:.2f}".format),
    "single_steps": ("in single steps", "{:.2f}".format),
    "weights_gb_per_s": ("weights,\nGB/s", "{:.1f}".format),
    "load": ("load", str),
    "requests": ("n", str),
    "cached_share": ("prompts\ncached", "{:.0%}".format),
    "total_tokens_per_s": ("total\ntokens/s", "{:.1f}".format),
    "ttft_median_s": ("first token, s\nmedian", "{:.2f}".format),
    "ttft_p95_s": ("p95", "{:.2f}".format),
    "token_median_ms": ("ms/token\nmedian", "{:.1f}".format),
    "token_p95_ms": ("p95", "{:.1f}".format),
}


@click.command(cls=SectionedCommand)
@field_option("prompts_files")
@click.option(
    "--prompts", "prompts_files", type=INPUT_FILE, multiple=True, help="Use these prompts, not the built-in ones."
)
@click.option("--raw", is_flag=True, help="Use no chat template.")
@click.option("--steps", is_flag=True, help="Time single steps by the size of their tree, in place of prompts.")
@click.option(
    "--tune", "tuning", is_flag=True, help="Find the fastest kernels for this model on this GPU, and keep them."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, not a table.")
@load_options
@model_options
@sampling_options(max_tokens=128)
def bench(
    prompts_files: list[DataFile],
    raw: bool,
    steps: bool,
    tuning: bool,
    as_json: bool,
    load: dict[str, Any],
    model: dict[str, Any],
    sampling: dict[str, Any],
) -> None:
    """Measure decoding speed, one request at a time; or, with --load, the speed under traffic."""
    import jax

    from jaxinfer.bench.steps import measure_bandwidth

    prompts = read_prompts(*prompts_files) if prompts_files else read_prompts(BUILT_IN_PROMPTS)
    params = SamplingParams(**sampling)
    if tuning:
        if prompts_files or raw or steps or as_json or load["load"] or load["url"]:
            raise click.UsageError("--tune takes only the model's options")
        tune(model)
        return
    if load["load"]:
        if raw or steps or params != SamplingParams(max_tokens=params.max_tokens):
            raise click.UsageError("--load sends greedy chats, so it takes no --raw, --steps or sampling options")
        traffic = measure_load(load, model, prompts, params.max_tokens)
        click.echo(json.dumps(traffic, indent=2) if as_json else traffic["runner"])
        if not as_json:
            _print_table(traffic["results"])
        return
    refuse_unused("url", "users", "context", when="without --load")
    if steps:
        refuse_unused("prompts_files", "raw", "lora", *sampling, when="with --steps")
    llm = load_llm(model)
    check_prompts(llm, [] if steps else prompts, raw=raw)
    weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves((llm.model, llm.drafter)))
    compile_s = warm_up(llm, params=params)
    peak_bytes = peak_memory()
    report = {
        "model": model["model"],
        "lora": model["lora"],
        "weights": llm.model.precision,
        "route": llm.model.route.name,
        "kernels": list(llm.model.route.kernels),
        "devices": llm.model.placement.shards,
        "draft": llm.draft,
        "temperature": params.temperature,
        "compile_s": compile_s,
        "weight_bytes": weight_bytes,
        "cache_bytes": llm.cache_bytes,
        "peak_host_bytes": peak_bytes,
        "results": _time_steps(llm) if steps else _time_prompts(llm, prompts, params, raw=raw),
        "bandwidth_gb_per_s": measure_bandwidth(llm.model.route, llm.model.bytes_read(1)) / 1e9,
    }
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        _print_report(report)


def _time_prompts(llm: "LLM", prompts: list[DataRow], params: SamplingParams, *, raw: bool) -> list[Row]:
    def speed_of(row: DataRow) -> Speed:
        prompt: Any = row.for_model(raw=raw)
        return Speed.of(llm.chat(prompt, params, **row.options) if row.options else llm.generate([prompt], params)[0])

    with stages(in_logs=False) as stage:
        tracked_rows = track(prompts, len(prompts), stage("Timing"))
        results = [(prompt_row.category, speed_of(prompt_row)) for prompt_row in tracked_rows]
    return [
        {
            "category": category,
            "prompts": speed.requests,
            "tokens_per_s": speed.tokens_per_s,
            "tokens_per_step": speed.tokens_per_step,
            "acceptance_by_depth": speed.acceptance_by_depth,
            "ttft_s": speed.mean_ttft_s,
            "draft_share": speed.draft_share,
            "weights_gb_per_s": speed.steps_per_s * llm.model.bytes_read(1) / 1e9,
        }
        for category, speed in by_category(results).items()
    ]


def _time_steps(llm: "LLM") -> list[Row]:
    from jaxinfer.bench.steps import time_steps

    seconds = time_steps(llm.model, _TREE_SIZES, context=_STEP_CONTEXT, steps=4, rounds=15)
    return [
        {
            "nodes": nodes,
            "step_ms": 1e3 * step,
            "single_steps": step / seconds[1],
            "weights_gb_per_s": llm.model.bytes_read(nodes) / 1e9 / step,
        }
        for nodes, step in seconds.items()
    ]


def _print_table(rows: list[Row]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(_COLUMNS[key][0], justify="right") for key in rows[0]]
    table = Table(*columns, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(*(_COLUMNS[key][1](value) for key, value in row.items()))
    Console(markup=False).print(table)


def _print_report(report: dict[str, Any]) -> None:
    route = report["route"]
    if report["kernels"]:
        route += f" ({', '.join(report['kernels'])})"
    if report["devices"] > 1:
        route += f" on {report['devices']} devices"
    name = "{model} with {lora}".format_map(report) if report["lora"] else report["model"]
    click.echo("{0}: {weights}, route {1}, draft {draft}, temperature {temperature}".format(name, route, **report))
    _print_table(report["results"])
    click.echo("Memory reads at {bandwidth_gb_per_s:.1f} GB/s. Compiling took {compile_s:.1f} s.".format_map(report))
    weights, cache, peak = (format_bytes(report[key]) for key in ("weight_bytes", "cache_bytes", "peak_host_bytes"))
    click.echo(f"Weights take {weights} and the cache {cache}. ", nl=False)
    click.echo(f"Host memory peaked at {peak} while loading and compiling.")


def tune(options: dict[str, Any]) -> None:
    from jaxinfer.backends.select import choose_route

    route_name = choose_route(options["route"]).name
    if route_name != "pallas" or options["tensor_parallel"] > 1:
        raise click.UsageError(f"--tune is for the pallas route on one GPU; the route here is {route_name}")
    tune_kernels(load_llm(options | {"cache_tokens": options["cache_tokens"] or 1024}))


def tune_kernels(llm: "LLM") -> None:
    """Tries more tilings than the trials at first use do, and then the loop as one CUDA graph. Prints each winner."""
    from jaxinfer.backends.gpu.results import TrialResults
    from jaxinfer.backends.gpu.route import PallasRoute
    from jaxinfer.bench.tuning import try_one_graph, try_tilings
    from jaxinfer.decode.loop import loop_key
    from jaxinfer.digests import digest
    from jaxinfer.loading.model import with_chosen_kernels

    for model in filter(None, (llm.model, llm.drafter.small_model() or llm.drafter.timed_model())):
        for operation, best in try_tilings(model):
            click.echo(f"{operation}: {best.kernel}, {1e6 * best.seconds:.0f} us")
    model = with_chosen_kernels(llm.model)
    assert isinstance(model.route, PallasRoute)

    # A failing CUDA graph may crash the process, so any earlier verdict for this loop is deleted first.
    results = TrialResults.load(model.route.card)
    loop_digest = digest(loop_key(model, llm.drafter))
    results.graphed.discard(loop_digest)
    results.save()
    trial = try_one_graph(model, llm.drafter)
    if trial.fault:
        note(f"Not using one graph: {trial.fault}")
    results.graphed |= {loop_digest} if trial.is_faster else set()
    results.save()
    seconds = trial.graphed_s if trial.is_faster else trial.usual_s
    click.echo(f"a step: {'one graph' if trial.is_faster else 'several graphs'}, {1e6 * seconds:.0f} us")
    click.echo(f"The route pallas reads these from {results.path}")
