"""Measures `jaxinfer serve` on a CPU: one user beside the library, many beside llama.cpp, and resuming.

The runners take turns, so that a machine whose speed drifts treats them alike. It needs the `serve` extra.
"""

import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import click
import psutil

from jaxinfer import LLM
from jaxinfer.bench import traffic
from jaxinfer.bench.traffic import Client, HttpClient, library_client
from jaxinfer.defaults import DEFAULT_MODEL
from jaxinfer.hub import open_source
from jaxinfer.inputs.prompts import BUILT_IN_PROMPTS, read_prompts
from jaxinfer.quant.formats import QUANTS
from jaxinfer.text.tokenizer import require_tokenizer
from scripts.racing.llama_cpp import running_llama_server
from scripts.racing.peers import serving
from scripts.racing.runners import CONTEXT

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
USERS = 8
MAX_TOKENS = 128
LONG = 4096
PARTS = ("one", "many", "resume")


@click.command(help=__doc__)
@click.option("--server", type=FILE, required=True, help="The llama-server binary.")
@click.option("--gguf", type=FILE, required=True)
@click.option("-m", "--model", default=DEFAULT_MODEL)
@click.option("--quant", type=click.Choice(QUANTS), default="int8")
@click.option("--prompts", type=FILE, default=BUILT_IN_PROMPTS)
@click.option("--threads", default=psutil.cpu_count(logical=False), help="For llama.cpp.")
@click.option("--only", type=click.Choice(PARTS), multiple=True, default=PARTS)
def main(server: Path, gguf: Path, model: str, quant: str, prompts: Path, threads: int, only: tuple[str, ...]) -> None:
    questions: list[Any] = [prompt.for_model() for prompt in read_prompts(prompts)]
    options = "-m", model, "--quant", quant, "--cache-tokens", str(USERS * CONTEXT)
    if "one" in only:
        llm = LLM(model, quant=quant, cache_tokens=CONTEXT)
        llm.warm_up()
        with serving(*options) as ours:
            singly = take_turns(
                {"library": library_client(llm), "server": ours}, [[question] for question in questions[::4]], 1
            )
        del llm
        for name, result in singly.items():
            click.echo(f"1 user, {name}: {result.decode_tokens_per_s:.1f} tokens/s after the first")
    if "many" in only:
        settings = {"--threads": threads, "--parallel": USERS, "--ctx-size": USERS * CONTEXT}
        with serving(*options) as ours, running_llama_server(server, gguf, settings) as url:
            take_turns(
                {"llama.cpp": HttpClient(f"{url}/v1"), "jaxinfer": ours}, [questions[::2], questions[1::2]], USERS
            )
    if "resume" in only:
        resume(model, options)


def take_turns(runners: dict[str, Client], rounds: Sequence[Sequence[Any]], users: int) -> dict[str, traffic.Traffic]:
    sums = dict.fromkeys(runners, traffic.Traffic([], 0))
    for number, prompts in enumerate(rounds):
        for name in list(runners)[:: -1 if number % 2 else 1]:
            sums[name] += traffic.users(runners[name], prompts, users, MAX_TOKENS)
    for name, result in sums.items():
        click.echo(f"{users} at once, {name}: " + ", ".join(f"{key} {x:.4g}" for key, x in result.summary().items()))
    return sums


def resume(model: str, options: Sequence[str]) -> None:
    messages = traffic.long_conversation(require_tokenizer(open_source(model)), LONG)

    def turn(ask: Client, where: str) -> None:
        turn = traffic.take_turn(ask, messages)
        click.echo(
            f"{where}: first token in {turn.first_token_s:.2f} s; {turn.cached_tokens} of {turn.prompt_tokens} cached"
        )

    with tempfile.TemporaryDirectory() as folder:
        with serving(*options, "--cache-dir", folder) as ours:
            for where in ("cold", *["from memory"] * 3):
                turn(ours, where)
        with serving(*options, "--cache-dir", folder) as ours:
            drop_from_system_cache(Path(folder))
            turn(ours, "from disk, after a restart")


def drop_from_system_cache(folder: Path) -> None:
    """Or the files would come from memory too."""
    os.sync()
    for path in folder.rglob("*.page"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


if __name__ == "__main__":
    main()
