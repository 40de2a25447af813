"""`jaxinfer bench --tune`."""

from typing import TYPE_CHECKING, Any

import click

from jaxinfer.cli.startup import load_llm, note

if TYPE_CHECKING:
    from jaxinfer.llm import LLM


def tune(options: dict[str, Any]) -> None:
    from jaxinfer.backends.select import choose_route

    name = choose_route(options["route"]).name
    if name != "pallas" or options["tensor_parallel"] > 1:
        raise click.UsageError(f"--tune is for the pallas route on one GPU; the route here is {name}")
    tune_kernels(load_llm(options | {"cache_tokens": options["cache_tokens"] or 1024}))


def tune_kernels(llm: "LLM") -> None:
    """Tries more tilings than a first use does, and then the loop as one CUDA graph. Prints each winner."""
    from jaxinfer.backends.gpu.results import TrialResults
    from jaxinfer.backends.gpu.route import PallasRoute, digest
    from jaxinfer.bench.tuning import try_one_graph, try_tilings
    from jaxinfer.decode.drafter import models_of
    from jaxinfer.decode.loop import loop_key
    from jaxinfer.loading.kernels import with_chosen_kernels

    for model in models_of(llm.model, llm.drafter):
        for operation, best in try_tilings(model):
            click.echo(f"{operation}: {best.kernel}, {1e6 * best.seconds:.0f} us")
    model = with_chosen_kernels(llm.model)
    assert isinstance(model.route, PallasRoute)

    # A graph that fails may take the process with it, so an earlier verdict goes first.
    results, loop = TrialResults.load(model.route.card), digest(loop_key(model, llm.drafter))
    results.graphed.discard(loop)
    results.save()
    trial = try_one_graph(model, llm.drafter)
    if trial.fault:
        note(f"Not using one graph: {trial.fault}")
    results.graphed |= {loop} if trial.is_faster else set()
    results.save()
    seconds = trial.graphed_s if trial.is_faster else trial.usual_s
    click.echo(f"a step: {'one graph' if trial.is_faster else 'several graphs'}, {1e6 * seconds:.0f} us")
    click.echo(f"The route pallas reads these from {results.path}")
