"""Races `jaxinfer batch` against llama.cpp's server on a CPU, at extracting a schema from short texts.

llama.cpp tries each setting on a part of the texts, and runs the whole job with the fastest. Its time starts once its
model is loaded. jaxinfer's time is that of the whole command, with its compiled programs on disk.
"""

import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import click
import psutil

from jaxinfer.host import processor_name
from scripts.racing.llama_cpp import DIRECT, Options, llama_cpp_settings, running_llama_server
from scripts.racing.orders import SCHEMA, SYSTEM, orders

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
MAX_TOKENS = 128
CONTEXT = 512

Rows = Sequence[dict[str, str]]


@click.command(help=__doc__)
@click.option("--server", type=FILE, required=True, help="The llama-server binary.")
@click.option("--gguf", type=FILE, required=True, help="The model in Q8_0.")
@click.option("-m", "--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
@click.option("--texts", default=500)
@click.option("--trial-texts", default=64, help="For each of llama.cpp's settings.")
@click.option("--slots", type=int, multiple=True, default=(1, 4, 8, 16, 32))
@click.option("--flash-attn", type=click.Choice(["on", "off"]), multiple=True, default=("on", "off"))
@click.option("--n-gram/--no-n-gram", default=True, help="Also try llama.cpp's n-gram drafting.")
def main(
    server: Path,
    gguf: Path,
    model: str,
    texts: int,
    trial_texts: int,
    slots: tuple[int, ...],
    flash_attn: tuple[str, ...],
    n_gram: bool,
) -> None:
    click.echo(f"CPU: {processor_name()}")
    rows = list(orders(texts))
    common = {"--threads": psutil.cpu_count(logical=False)}
    settings = {
        f"{name}, {count} slots": {**options, **common, "--parallel": count, "--ctx-size": count * CONTEXT}
        for name, options in llama_cpp_settings(None, flash_attn).items()
        for count in slots
        if n_gram or "--spec-type" not in options
    }
    trials = {}
    for name, options in settings.items() if len(settings) > 1 else ():
        trials[name] = report(
            f"Trial of llama.cpp, {name}", rows, *run_llama_cpp(server, gguf, options, rows[:trial_texts])
        )
    best = max(settings, key=lambda name: trials.get(name, 0))

    run_jaxinfer(model, rows)  # which compiles
    theirs = report(f"llama.cpp, {best}", rows, *run_llama_cpp(server, gguf, settings[best], rows))
    ours = report("jaxinfer batch", rows, *run_jaxinfer(model, rows))
    click.echo(f"jaxinfer is {ours / theirs:.2f} times as fast")


def report(name: str, rows: Rows, answers: Sequence[Any], seconds: float) -> float:
    """Returns the texts a second."""
    right = sum(answer["order_number"] == row["number"] for row, answer in zip(rows, answers, strict=False))
    rate = len(answers) / seconds
    click.echo(f"{name}: {len(answers)} texts in {seconds:.1f} s, {rate:.2f} a second; {right} order numbers right")
    return rate


def run_jaxinfer(model: str, rows: Rows) -> tuple[list[Any], float]:
    with tempfile.TemporaryDirectory() as folder:
        texts, schema, output = (Path(folder) / name for name in ("texts.jsonl", "schema.json", "output.jsonl"))
        texts.write_text("".join(json.dumps({"text": row["text"]}) + "\n" for row in rows))
        schema.write_text(json.dumps(SCHEMA))
        arguments = texts, "-o", output, "--system", SYSTEM, "--json-schema", schema, "--max-tokens", MAX_TOKENS
        started = time.perf_counter()
        command = [sys.executable, "-m", "jaxinfer", "batch", *map(str, arguments), "-m", model, "--quant", "int8"]
        subprocess.run(command, check=True)
        seconds = time.perf_counter() - started
        return [json.loads(line) for line in output.read_text().splitlines()], seconds


def run_llama_cpp(server: Path, gguf: Path, options: Options, rows: Rows) -> tuple[list[Any], float]:
    def ask(row: dict[str, str]) -> Any:
        body = {
            "messages": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": row["text"]}],
            "response_format": {"type": "json_schema", "json_schema": {"name": "order", "schema": SCHEMA}},
            "temperature": 0,
            "max_tokens": MAX_TOKENS,
        }
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
        with DIRECT.open(request, timeout=3600) as response:
            [choice] = json.load(response)["choices"]
        return json.loads(choice["message"]["content"]) if choice["finish_reason"] == "stop" else {"order_number": None}

    # A request waits behind each slot, so that no slot is ever idle.
    clients = 2 * int(str(options["--parallel"]))
    with running_llama_server(server, gguf, options) as url, ThreadPoolExecutor(clients) as threads:
        started = time.perf_counter()
        return list(threads.map(ask, rows)), time.perf_counter() - started


if __name__ == "__main__":
    main()
