"""Races `jaxinfer serve` against llama.cpp on a CPU, at extraction under a JSON schema and in an agent's loop.

Both get the same greedy requests over HTTP, and take each in turn, so that a machine whose speed drifts treats them
alike. Build llama.cpp for this CPU, with the same models, quantized alike. It needs the `serve` and `race` extras.
"""

import json
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import click
import jsonschema
import psutil

from jaxinfer.bench.traffic import HttpClient, TimedReply, Traffic
from jaxinfer.defaults import DEFAULT_MODEL
from jaxinfer.quant.formats import QUANTS
from scripts.racing.llama_cpp import llama_cpp_settings, running_llama_server
from scripts.racing.peers import serving

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
DOCUMENTS = [json.loads(line) for line in (Path(__file__).parent / "racing/extraction.jsonl").read_text().splitlines()]
CONTEXT = 4096
MAX_TOKENS = 200

TEXT = {"type": "string"}
STEP: dict[str, Any] = {
    "type": "object",
    "properties": {"finding": TEXT, "next_search": TEXT},
    "required": ["finding", "next_search"],
}
STEP |= {"additionalProperties": False}
TASK = f"""You are going through a company's inbox. For each search result, note the main finding in a sentence, \
and say what to search for next. Reply in JSON with this schema: {json.dumps(STEP)}"""


@click.command(help=__doc__)
@click.option("--server", type=FILE, required=True, help="The llama-server binary.")
@click.option("--gguf", type=FILE, required=True)
@click.option("--draft-gguf", type=FILE, help="llama.cpp's draft model, if there is one.")
@click.option("-m", "--model", default=DEFAULT_MODEL)
@click.option("--quant", type=click.Choice(QUANTS), default="int8")
@click.option("--threads", default=psutil.cpu_count(logical=False), help="For llama.cpp.")
@click.option("--only", type=click.Choice(["extraction", "agent"]))
def main(server: Path, gguf: Path, draft_gguf: Path | None, model: str, quant: str, threads: int, only: str) -> None:
    with ExitStack() as servers:
        options = model, "--quant", quant, "--cache-tokens", str(CONTEXT), "--max-batch", "1"
        runners = {"jaxinfer": servers.enter_context(serving(*options))}
        for name, of_runner in llama_cpp_settings(draft_gguf, ["auto"]).items():
            settings = {"--threads": threads, "--parallel": 1, "--ctx-size": CONTEXT, **of_runner}
            url = servers.enter_context(running_llama_server(server, gguf, settings))
            runners[f"llama.cpp, {name}"] = HttpClient(f"{url}/v1")
        if only != "agent":
            extraction(runners)
        if only != "extraction":
            agent(runners)


def extraction(runners: Mapping[str, HttpClient]) -> None:
    def extract(name: str, index: int) -> TimedReply:
        text = DOCUMENTS[index]["text"]
        schema = DOCUMENTS[index]["schema"]
        prompt = (
            f"{text}\n\nExtract the facts above as JSON with this schema, and write nothing else: {json.dumps(schema)}"
        )
        messages = [{"role": "user", "content": prompt}]
        if name in runners:
            return constrained(runners[name], messages, schema)
        # In a scope of its own, so that neither learns from the other's replies.
        return runners["jaxinfer"](messages, MAX_TOKENS, cache_salt=name)

    report("Extraction", take_turns(extract, [*runners, "jaxinfer, unconstrained"]))


def agent(runners: Mapping[str, HttpClient]) -> None:
    """Each call has all that came before, and one more document as a search result."""
    histories = {name: [{"role": "system", "content": TASK}] for name in runners}

    def call(name: str, index: int) -> TimedReply:
        histories[name].append({"role": "user", "content": f"Search result {index + 1}: {DOCUMENTS[index]['text']}"})
        reply = constrained(runners[name], histories[name], STEP, cache_salt="agent")
        histories[name].append({"role": "assistant", "content": reply.text})
        return reply

    report("An agent's loop", take_turns(call, list(runners)))


def constrained(client: HttpClient, messages: list[Any], schema: Mapping[str, Any], **fields: Any) -> TimedReply:
    form = {"type": "json_schema", "json_schema": {"name": "result", "schema": schema}}
    reply = client(messages, MAX_TOKENS, response_format=form, **fields)
    if reply.tokens < MAX_TOKENS:
        jsonschema.validate(json.loads(reply.text), schema)
    return reply


def take_turns(ask: Callable[[str, int], TimedReply], names: list[str]) -> dict[str, Traffic]:
    sums = dict.fromkeys(names, Traffic([], 0))
    for index in range(len(DOCUMENTS)):
        for name in names[:: -1 if index % 2 else 1]:
            reply = ask(name, index)
            sums[name] += Traffic([reply], reply.first_token_s + reply.decode_s)
        click.echo(
            f"{index + 1}: " + " | ".join(f"{name} {totals.seconds:.1f} s" for name, totals in sums.items()), err=True
        )
    return sums


def report(title: str, sums: Mapping[str, Traffic]) -> None:
    click.echo(f"{title}\n seconds  before the first token  tokens  tokens/s after it  last prompt  runner")
    for name, totals in sums.items():
        waiting = sum(turn.first_token_s for turn in totals.turns)
        tokens = sum(turn.tokens for turn in totals.turns)
        figures = f"{totals.seconds:8.1f}{waiting:24.1f}{tokens:8}{totals.decode_tokens_per_s:19.1f}"
        click.echo(f"{figures}{totals.turns[-1].prompt_tokens:13}  {name}")


if __name__ == "__main__":
    main()
