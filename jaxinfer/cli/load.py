"""`jaxinfer bench --load`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import click

from jaxinfer.cli.options import gather, refuse_unused
from jaxinfer.cli.startup import check_prompts, describe, load_llm, warm_up
from jaxinfer.errors import RequestError
from jaxinfer.hub import open_source
from jaxinfer.inputs.layouts import DataRow

_LATER_TURNS_TOKENS = 512  # tokens, after a conversation's opening

load_options = gather(
    "load",
    load=click.option(
        "--load",
        type=click.Choice(["users", "conversations", "agent"]),
        help="Time traffic: users who share the prompts, long conversations, or an agent's 20 calls.",
    ),
    users=click.option("--users", type=click.IntRange(min=1), default=8, help="Users or conversations in --load."),
    context=click.option(
        "--context", type=click.IntRange(min=1), default=4096, help="A conversation's tokens in --load."
    ),
    url=click.option("--url", help="Send the load to this server's /v1, with $JAXINFER_API_KEY. -m is its tokenizer."),
)


def measure_load(
    load: Mapping[str, Any], model: Mapping[str, Any], prompts: Sequence[DataRow], max_tokens: int
) -> dict[str, Any]:
    from jaxinfer.bench import traffic
    from jaxinfer.bench.traffic import Client, HttpClient, library_client
    from jaxinfer.text.tokenizer import require_tokenizer

    kind = load["load"]
    users = load["users"]
    context = load["context"]
    if row := next((row for row in prompts if row.options), None):
        raise RequestError(f"{row.place}: --load sends messages alone, and the row has {min(row.options)}")
    ask: Client
    if load["url"]:
        refuse_unused("lora", when="with --url")
        ask = HttpClient(load["url"], os.environ.get("JAXINFER_API_KEY"))
        facts = [f"{key} {ask.card[key]}" for key in ("precision", "route", "draft") if key in ask.card]
        runner = ", ".join([f"{ask.card['id']} at {load['url']}", *facts])
    else:
        if kind == "conversations" and not (model["cache_tokens"] or model["cache_fraction"]):
            model = {**model, "cache_tokens": users * (context + _LATER_TURNS_TOKENS)}  # so that all stay cached
        llm = load_llm(model)
        check_prompts(llm, prompts if kind == "users" else [])
        warm_up(llm, 1 if kind == "agent" else users, context + _LATER_TURNS_TOKENS)
        ask = library_client(llm)
        runner = describe(llm, model)

    if kind == "users":
        conversations: list[Any] = [prompt.for_model() for prompt in prompts]
        results = {f"users: {users}": traffic.users(ask, conversations, users, max_tokens)}
    elif kind == "conversations":
        tokenizer = require_tokenizer(open_source(model["model"]))
        results = dict(zip(("cold", "held"), traffic.conversations(ask, tokenizer, users, context), strict=True))
    else:
        results = {"agent": traffic.agent(ask)}
    return {"runner": runner, "results": [{"load": name, **result.summary()} for name, result in results.items()]}
