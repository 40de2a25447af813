"""Races jaxinfer against llama.cpp, ik_llama.cpp, OpenVINO GenAI and transformers on a CPU.

The runners take each prompt in turn, so that a machine whose speed drifts treats them alike. A peer runs if its
options are given. Build each for this CPU, and give it the same models, quantized alike. It needs the `race` extra.
"""

import functools
import itertools
import json
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import click
import psutil

from jaxinfer import LLM, SamplingParams
from jaxinfer.bench.speed import Speed, by_category
from jaxinfer.defaults import DEFAULT_MODEL
from jaxinfer.host import processor_name
from jaxinfer.hub import open_source
from jaxinfer.inputs.prompts import BUILT_IN_PROMPTS, read_prompts
from jaxinfer.loading.draft import known_sibling
from jaxinfer.quant.formats import QUANTS
from jaxinfer.text.tokenizer import Tokenizer, require_tokenizer
from scripts.racing import llama_cpp, openvino_peer
from scripts.racing.peers import Transformers
from scripts.racing.runners import CONTEXT, Entrant, Jaxinfer, Runner
from scripts.racing.table import Rates, best_by_engine, markdown_table

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
PARTS = ("decoding", "prefill", "users")
MAX_TOKENS = 128
PREFILL_TOKENS = 512
PREFILL_ROUNDS = 3
USERS = 8
WARM_UP_TEXT = "Count slowly from one to twenty, in words, and do not skip any: one, two, three, four,"


@click.command(help=__doc__)
@click.option("--server", type=FILE, help="llama.cpp's llama-server.")
@click.option("--ik-server", type=FILE, help="ik_llama.cpp's llama-server.")
@click.option("--gguf", type=FILE, help="The model for those two servers.")
@click.option("--draft-gguf", type=FILE, help="Their draft model, if there is one.")
@click.option("--openvino-python", type=FILE, default=sys.executable, help="A Python that has openvino-genai.")
@click.option("--openvino-model", type=FOLDER, help="The model as `optimum-cli export openvino` wrote it.")
@click.option("--openvino-draft", type=FOLDER, help="Its draft model, if there is one.")
@click.option("-m", "--model", default=DEFAULT_MODEL, help="It may be the file of --gguf.")
@click.option("--quant", type=click.Choice([*QUANTS, "none"]), help="By default int8, or a GGUF file's own values.")
@click.option("--draft", "drafts", multiple=True, help="A drafter to run beside none and auto.")
@click.option("--prompts", type=FILE, default=BUILT_IN_PROMPTS)
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, default=PARTS)
@click.option("--skip", help="A regular expression for the runners to leave out.")
@click.option("--threads", default=psutil.cpu_count(logical=False), help="For the peers.")
@click.option(
    "--flash-attn", type=click.Choice(["on", "off"]), multiple=True, default=["on", "off"], help="llama.cpp's."
)
@click.option("--transformers-dtype", type=click.Choice(["bfloat16", "float32"]), default="float32")
@click.option("--transformers-tokens", default=128, help="Fewer new tokens for the slowest runner; 0 leaves it out.")
@click.option("--rates", "rates_file", type=click.Path(dir_okay=False, path_type=Path), help="For racing/chart.py.")
def main(
    model: str,
    quant: str | None,
    drafts: tuple[str, ...],
    prompts: Path,
    parts: tuple[str, ...],
    skip: str | None,
    rates_file: Path | None,
    **peer_options: Any,
) -> None:
    quant = None if quant == "none" else quant or (None if Path(model) == peer_options["gguf"] else "int8")
    entrants = [
        Entrant("jaxinfer", draft, functools.partial(start_jaxinfer, model, quant, draft), drafts=draft != "none")
        for draft in ("none", "auto", *drafts)
    ]
    entrants += peers(model, **peer_options)
    entrants = [entrant for entrant in entrants if not (skip and re.search(skip, entrant.name))]
    tokenizer = require_tokenizer(open_source(model))
    questions = [(prompt.category, prompt_ids(tokenizer, prompt.for_model())) for prompt in read_prompts(prompts)]
    all_ids = [ids for _, ids in questions]
    start = functools.partial(started, warm_up_prompt=prompt_ids(tokenizer, WARM_UP_TEXT))
    click.echo(f"CPU: {processor_name()}")

    rates: Rates = defaultdict(dict)
    if "decoding" in parts:
        with start(entrants) as runners:
            race_decoding(runners, questions, rates)
        if rates_file:
            title = f"{Path(model).name} at {quant or 'its own precision'}, {peer_options['threads']} CPU cores"
            rates_file.write_text(json.dumps({title: best_by_engine(rates)}))
    # The peers run prefill and batches without drafting. jaxinfer drafts there too, as it does by default.
    batched = [entrant for entrant in entrants if entrant.engine != "transformers"]
    batched = [entrant for entrant in batched if entrant.engine == "jaxinfer" or not entrant.drafts]
    if "prefill" in parts:
        with start(batched) as runners:
            race_prefill(runners, all_ids, rates)
    if "users" in parts:
        with start(batched, USERS) as runners:
            race_users(runners, all_ids, rates)
    click.echo(markdown_table(rates))


def prompt_ids(tokenizer: Tokenizer, prompt: Any) -> list[int]:
    return list(tokenizer.encode(prompt) if isinstance(prompt, str) else tokenizer.encode_chat(prompt))


@contextmanager
def start_jaxinfer(model: str, quant: str | None, draft: str, users: int) -> Iterator[Jaxinfer]:
    llm = LLM(model, quant=quant, draft=draft, max_batch=users, cache_tokens=users * CONTEXT, prefix_cache=False)
    llm.warm_up(users, CONTEXT, SamplingParams())
    click.echo(f"jaxinfer, {draft}: {model} at {llm.model.precision}, route {llm.model.route.name}, draft {llm.draft}")
    yield Jaxinfer(llm, [])


def peers(
    model: str,
    *,
    server: Path | None,
    ik_server: Path | None,
    gguf: Path | None,
    draft_gguf: Path | None,
    openvino_python: Path,
    openvino_model: Path | None,
    openvino_draft: Path | None,
    threads: int,
    flash_attn: tuple[str, ...],
    transformers_dtype: str,
    transformers_tokens: int,
) -> Iterator[Entrant]:
    if (server or ik_server) and not gguf:
        raise click.UsageError("--server and --ik-server need --gguf")
    if server and gguf:
        settings = llama_cpp.llama_cpp_settings(draft_gguf, flash_attn)
        yield from llama_cpp.entrants("llama.cpp", server, gguf, threads, settings)
    if ik_server and gguf:
        settings = llama_cpp.ik_llama_cpp_settings(draft_gguf)
        yield from llama_cpp.entrants("ik_llama.cpp", ik_server, gguf, threads, settings)
    if openvino_model:
        openvino_settings = openvino_peer.openvino_settings(openvino_draft)
        yield from openvino_peer.entrants(openvino_python, openvino_model, threads, openvino_settings)
    if transformers_tokens:
        arguments = model, known_sibling(model), transformers_dtype, threads, transformers_tokens
        yield Entrant("transformers", transformers_dtype, lambda _: nullcontext(Transformers(*arguments)))


@contextmanager
def started(entrants: Sequence[Entrant], users: int = 1, *, warm_up_prompt: list[int]) -> Iterator[dict[str, Runner]]:
    """Starts the runners. Each peer answers a prompt first, as some prepare their weights only then."""
    with ExitStack() as stack:
        runners = {entrant.name: stack.enter_context(entrant.start(users)) for entrant in entrants}
        for runner in runners.values():
            runner.one(warm_up_prompt, 4)
        yield runners


def race_decoding(runners: Mapping[str, Runner], questions: Sequence[tuple[str, list[int]]], rates: Rates) -> None:
    """Adds each category's tokens after the first, over the time after the first."""
    timings: dict[str, list[tuple[str, Speed]]] = defaultdict(list)
    for number, (category, ids) in enumerate(questions, 1):
        for name, runner in runners.items():
            timings[name].append((category, runner.one(ids, MAX_TOKENS)))
        progress = " | ".join(f"{name} {speeds[-1][1].tokens_per_s:.1f}" for name, speeds in timings.items())
        click.echo(f"{number}, {category}: {progress}", err=True)
    check_answers({name: runner for name, runner in runners.items() if isinstance(runner, Jaxinfer)})
    for name, speeds in timings.items():
        sums = by_category(speeds)
        rates[name] |= {category: speed.tokens_per_s for category, speed in sums.items()}
        if (total := sums["all"]).steps:
            click.echo(f"{name}: {total.tokens_per_step:.2f} tokens a step; drafting took {total.draft_share:.0%}")


def check_answers(ours: Mapping[str, Jaxinfer]) -> None:
    if plain := ours.get("jaxinfer, none"):
        for name, runner in ours.items():
            if runner.replies != plain.replies:
                raise click.ClickException(f"{name} did not give plain decoding's tokens and log-probabilities")
        click.echo("Every drafter gave plain decoding's tokens and log-probabilities on every prompt.")


def race_prefill(runners: Mapping[str, Runner], prompts: Sequence[list[int]], rates: Rates) -> None:
    """Adds the prompts' tokens over the time to the first new token. The prompts are joined, and cut to one length."""
    seconds: dict[str, float] = defaultdict(float)
    # Random tokens would not do: ik_llama.cpp's server fails if a reply is not valid UTF-8.
    tokens = itertools.cycle(itertools.chain(*prompts))
    for _ in range(PREFILL_ROUNDS):
        prompt = list(itertools.islice(tokens, PREFILL_TOKENS))
        for name, runner in runners.items():
            seconds[name] += runner.one(prompt, 1).ttft_s
    for name, total in seconds.items():
        rates[name][f"Prefill of {PREFILL_TOKENS}"] = PREFILL_ROUNDS * PREFILL_TOKENS / total


def race_users(runners: Mapping[str, Runner], prompts: Sequence[list[int]], rates: Rates) -> None:
    """Adds all the users' new tokens over the whole time, prompts included. The runners take turns on each round."""
    totals: dict[str, Speed] = defaultdict(Speed)
    names = list(runners)
    rounds = max(1, len(prompts) // (2 * USERS))
    for first in range(rounds):
        batch = prompts[first::rounds]
        for name in names:
            start = time.perf_counter()
            tokens = runners[name].many(batch, MAX_TOKENS)
            seconds = time.perf_counter() - start
            totals[name] += Speed(len(batch), tokens, seconds)
            click.echo(f"{name}: {tokens} tokens for {USERS} users in {seconds:.1f} s", err=True)
        names.reverse()
    for name, total in totals.items():
        rates[name][f"{USERS} users"] = total.tokens_per_s


if __name__ == "__main__":
    main()
