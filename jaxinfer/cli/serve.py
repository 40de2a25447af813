"""`jaxinfer serve`."""

import math
from typing import Any

import click

from jaxinfer.cli.devices import join_hosts
from jaxinfer.cli.options import host_options, model_options
from jaxinfer.cli.startup import load_llm, note, warm_up

_CACHE_FRACTION = 0.5  # a server has its machine to itself, so the library's cap on a CPU does not apply


@click.command()
@click.option("--host", default="127.0.0.1", help="0.0.0.0 lets other machines in; set a key then.")
@click.option("--port", default=8000, type=click.IntRange(0, 65535), help="0 takes a free one.")
@click.option("--api-key", envvar="JAXINFER_API_KEY", show_envvar=True, help="Clients must send it.")
@click.option("--name", help="The model's name in the API; by default that of --model.")
@click.option("--max-queue", default=256, type=click.IntRange(min=0), help="Sequences that may wait; more get 429.")
@click.option("--max-body-mb", default=4.0, type=click.FloatRange(0.001, 1000), help="A larger request gets 413.")
@click.option("--drain-seconds", default=60.0, type=click.FloatRange(0, 1e6), help="To finish requests after SIGTERM.")
@model_options
@host_options
def serve(
    host: str,
    port: int,
    api_key: str | None,
    name: str | None,
    max_queue: int,
    max_body_mb: float,
    drain_seconds: float,
    model: dict[str, Any],
    hosts: dict[str, Any],
) -> None:
    """Serve the model with OpenAI's API."""
    if api_key is not None and not (api_key and api_key == api_key.strip()):
        raise click.BadParameter("it is empty, or has space around it", param_hint="--api-key")
    if math.isnan(max_body_mb + drain_seconds):
        raise click.UsageError("--max-body-mb and --drain-seconds must be numbers")
    try:
        from jaxinfer.server.app import Service
        from jaxinfer.server.limits import Limits
        from jaxinfer.server.process import Server, bind, is_loopback, listen
        from jaxinfer.server.relay import follow
    except ModuleNotFoundError as error:
        raise click.ClickException(f"serve needs {error.name}; install jaxinfer with its `serve` extra") from error

    bound = None if hosts["host_index"] else bind(host, port)
    if bound and not (api_key or is_loopback(bound)):
        note(f"Anyone who can reach {host} can use this model; see --api-key")
    if model["cache_tokens"] is None and model["cache_fraction"] is None:
        model["cache_fraction"] = _CACHE_FRACTION
    join_hosts(model["tensor_parallel"], **hosts)
    llm = load_llm(model)
    warm_up(llm, model["max_batch"], llm.context_length)
    if bound is None:
        note("Following the first host")
        follow(llm)
        return
    if llm.tokenizer.can_chat and not llm.tokenizer.knows_tools:
        note("The chat template knows no tools, so a request's tools are described in its system message")

    limits = Limits(int(max_body_mb * 1e6), max_queue, model["max_batch"], llm.context_length)
    server = Server(Service(llm, name or model["model"], limits), api_key, drain_seconds)
    note(
        f"Limits: {limits.context} tokens of context, {llm.cache_tokens} in the cache, {limits.batch} running, "
        f"{limits.queue} waiting, {max_body_mb:g} MB a request"
    )
    note(f"Serving at {listen(bound)}")
    server.run([bound])
