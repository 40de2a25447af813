"""`jaxinfer bench --tune`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from jaxinfer.cli.startup import load_llm, note

if TYPE_CHECKING:
    from jaxinfer.engine.llm import LLM
    from jaxinfer.evals.tuning import Trial


def tune(options: dict[str, Any]) -> None:
    from jaxinfer.ops.device import choose_route

    name = choose_route(options["route"]).name
    if not name.startswith("pallas") or "interpret" in name or options["tensor_parallel"] > 1:
        raise click.UsageError(f"--tune is for the pallas routes on one GPU; the route here is {name}")
    tune_kernels(load_llm(options | {"cache_tokens": options["cache_tokens"] or 1024}))


def tune_kernels(llm: "LLM") -> None:
    """Prints each winner, and saves it at once: a kernel that fails on a card may take the process with it."""
    from jaxinfer.decode.loop import loop_key
    from jaxinfer.engine.programs import models_of
    from jaxinfer.evals.tuning import matmuls_of, try_graphs, try_plans
    from jaxinfer.ops.pallas import PallasRoute
    from jaxinfer.ops.plans import Tuning, saved_tuning, tuning_file

    route, tuning = llm.model.route, saved_tuning() or Tuning()
    assert isinstance(route, PallasRoute)
    for model in models_of(llm.model, llm.drafter):
        for kind, weights in matmuls_of(model):
            label = f"{kind.rows} rows by {kind.stored} {kind.outputs} x {kind.inputs}"
            plan = _choose(label, try_plans(route, kind, weights, dict(tuning.plans).get(kind)), str)
            tuning = tuning._replace(plans=tuple((dict(tuning.plans) | {kind: plan}).items()))
            tuning.save()
    loop = loop_key(llm.model, llm.drafter)
    tuning.with_graph(loop, False).save()
    trials = try_graphs(llm.model, llm.drafter, route, tuning)
    tuning.with_graph(loop, _choose("a step", trials, lambda way: "one graph" if way else "several graphs")).save()
    click.echo(f"The route pallas-tuned reads these from {tuning_file()}")


def _choose(label: str, trials: list["Trial"], named: Callable[[Any], str]) -> Any:
    from jaxinfer.evals.tuning import winner

    for trial in trials:
        if trial.fault:
            note(f"{label}: not {named(trial.way)}, as {trial.fault}")
    best = winner(trials)
    click.echo(f"{label}: {named(best.way)}, {1e6 * best.seconds:.0f} us; untuned, {1e6 * trials[0].seconds:.0f}")
    return best.way
