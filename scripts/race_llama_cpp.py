"""Races jaxinfer at int8 against llama.cpp on a CPU.

The three runners take each prompt in turn, so that a machine whose speed drifts treats them alike.
Build llama.cpp for this CPU, and give it the same model as Q8_0.
"""

import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import psutil

from jaxinfer import LLM, SamplingParams
from jaxinfer.defaults import DEFAULT_MODEL
from jaxinfer.evals.prompts import BUILT_IN_PROMPTS, read_prompts
from jaxinfer.evals.speed import Speed, by_category
from jaxinfer.evals.steps import bytes_per_step, time_steps

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
CONTEXT = 4096
PEER = "llama.cpp"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def llama_server(binary: Path, gguf: Path, threads: int) -> Iterator[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = {
        "--model": gguf,
        "--host": "127.0.0.1",
        "--port": port,
        "--threads": threads,
        "--ctx-size": CONTEXT,
        "--parallel": 1,
    }
    command = [str(binary.resolve()), *(str(word) for option in options.items() for word in option)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(300):
                try:
                    _DIRECT.open(f"http://127.0.0.1:{port}/health", timeout=5).close()
                    break
                except OSError:
                    if server.poll() is not None:
                        raise click.ClickException(f"this failed: {' '.join(command)}") from None
                    time.sleep(1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def time_peer(url: str, prompt: list[int], params: SamplingParams) -> Speed:
    body = {"prompt": prompt, "n_predict": params.max_tokens, "temperature": params.temperature, "cache_prompt": False}
    request = urllib.request.Request(
        f"{url}/completion", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with _DIRECT.open(request, timeout=3600) as response:
        timings = json.load(response)["timings"]
    tokens = timings["predicted_n"] - 1  # its clock starts at the first token, as ours does
    return Speed(1, tokens, timings["predicted_ms"] / 1e3, tokens, timings["prompt_ms"] / 1e3)


@click.command(help=__doc__)
@click.option("--server", type=FILE, required=True, help="The llama-server binary.")
@click.option("--gguf", type=FILE, required=True)
@click.option("-m", "--model", default=DEFAULT_MODEL)
@click.option("--prompts", type=FILE, default=BUILT_IN_PROMPTS)
@click.option("--temperature", default=0.0)
@click.option("--threads", default=psutil.cpu_count(logical=False), help="For llama.cpp.")
def main(server: Path, gguf: Path, model: str, prompts: Path, temperature: float, threads: int) -> None:
    params = SamplingParams(max_tokens=128, temperature=temperature, seed=1)
    llms = {draft: LLM(model, quant="int8", draft=draft, cache_tokens=CONTEXT) for draft in ("none", "lookup")}
    for llm in llms.values():
        llm.warm_up()
    results: dict[str, list[tuple[str, Speed]]] = {name: [] for name in (PEER, *llms)}
    identical = 0
    with llama_server(server, gguf, threads) as url:
        for prompt in read_prompts(prompts):
            ours = {draft: llm.generate([prompt.for_model()], params)[0] for draft, llm in llms.items()}
            speeds = {draft: Speed.of(completion) for draft, completion in ours.items()}
            speeds[PEER] = time_peer(url, ours["none"].prompt_token_ids, params)
            identical += ours["none"].token_ids == ours["lookup"].token_ids
            for name, speed in speeds.items():
                results[name].append((prompt.category, speed))
            rates = ", ".join(f"{name} {speed.tokens_per_s:.1f}" for name, speed in speeds.items())
            click.echo(f"{prompt.place}: {rates}", err=True)

    target, sums = llms["none"].model, {name: by_category(speeds) for name, speeds in results.items()}
    click.echo(f"{model}: int8, route {target.route.name}, temperature {temperature}")
    click.echo("category   runner     tokens/s  x llama.cpp  tokens/step  first token, s")
    for category, peer in sums[PEER].items():
        for name, speed in ((name, sums[name][category]) for name in sums):
            figures = (
                speed.tokens_per_s,
                speed.tokens_per_s / peer.tokens_per_s,
                speed.tokens_per_step,
                speed.mean_ttft_s,
            )
            click.echo("{:<11}{:<11}{:8.1f}{:13.2f}{:13.2f}{:16.2f}".format(category, name, *figures))
    click.echo(
        f"Plain decoding read weights at {sums['none']['all'].steps_per_s * bytes_per_step(target) / 1e9:.1f} GB/s."
    )
    click.echo(f"lookup gave the tokens of plain decoding on {identical} of {len(results[PEER])} prompts.")
    seconds = time_steps(target, (1, 4, 8, 16), context=256, steps=4, rounds=20)
    for nodes, step in seconds.items():
        click.echo(f"A step of {nodes} nodes: {1e3 * step:.1f} ms, {step / seconds[1]:.2f} single steps.")


if __name__ == "__main__":
    main()
