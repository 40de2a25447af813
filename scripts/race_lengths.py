"""Races prefill and plain decoding on a CPU, after prompts of several lengths: against llama.cpp, or among routes.

The runners, and a probe of the memory bus, take turns. llama.cpp runs with flash attention on and off.
"""

import functools
import itertools
import random
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import click
import psutil

from jaxinfer import LLM, SamplingParams
from jaxinfer.bench.speed import Speed
from jaxinfer.bench.steps import measure_bandwidth
from jaxinfer.defaults import DEFAULT_MODEL
from jaxinfer.quant.formats import QUANTS
from scripts.racing.llama_cpp import llama_server

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def generate(llm: LLM, prompt: list[int], max_tokens: int) -> Speed:
    params = SamplingParams(max_tokens=max_tokens, logit_bias=dict.fromkeys(llm.model.end_tokens, -100.0))
    return Speed.of(llm.generate([prompt], params)[0])


@click.command(help=__doc__)
@click.option("--server", type=FILE, help="The llama-server binary.")
@click.option("--gguf", "ggufs", type=FILE, multiple=True, help="A file for llama.cpp.")
@click.option("-m", "--model", default=DEFAULT_MODEL)
@click.option("--quant", type=click.Choice(QUANTS))
@click.option("--route", "routes", multiple=True, default=("auto",))
@click.option("--length", "lengths", multiple=True, default=(16, 512), help="Of a prompt, in tokens.")
@click.option("--max-tokens", default=64)
@click.option("--rounds", default=3)
@click.option("--threads", default=psutil.cpu_count(logical=False), help="For llama.cpp.")
def main(
    server: Path | None,
    ggufs: tuple[Path, ...],
    model: str,
    quant: str | None,
    routes: tuple[str, ...],
    lengths: tuple[int, ...],
    max_tokens: int,
    rounds: int,
    threads: int,
) -> None:
    if bool(server) != bool(ggufs):
        raise click.UsageError("--server and --gguf go together")
    context = max(lengths) + max_tokens + 1
    runners: dict[str, Callable[[list[int]], Speed]] = {}
    for route in routes:
        llm = LLM(model, quant=quant, draft="none", route=route, cache_tokens=context, prefix_cache=False)
        llm.warm_up(tokens=context)
        ours = f"jaxinfer, {llm.model.precision}, route {llm.model.route.name}"
        runners[ours] = functools.partial(generate, llm, max_tokens=max_tokens)
    ids = random.Random(0)

    speeds: dict[int, dict[str, list[Speed]]] = {length: defaultdict(list) for length in lengths}
    bandwidths: dict[int, list[float]] = defaultdict(list)
    with ExitStack() as servers:
        for gguf, flash in itertools.product(ggufs, ("on", "off")):
            assert server is not None
            options: dict[str, object] = {"--ctx-size": context, "--flash-attn": flash}
            peer = servers.enter_context(llama_server(server, gguf, threads, options))
            name = f"llama.cpp, {gguf.name}, flash attention {flash}"
            runners[name] = functools.partial(peer.one, max_tokens=max_tokens, ignore_eos=True)
        for length in lengths * rounds:
            prompt = ids.choices(range(llm.model.unpadded_vocab_size), k=length)
            bandwidths[length].append(measure_bandwidth(llm.model.route, llm.model.bytes_read(1)))
            for name, run in runners.items():
                speeds[length][name].append(run(prompt))

    click.echo("Medians, in tokens/s.\nprompt  prefill  decoding  runner")
    for length, by_runner in speeds.items():
        for name, runs in by_runner.items():
            prefill = statistics.median(length / run.ttft_s for run in runs)
            click.echo(f"{length:6}{prefill:9.1f}{statistics.median(run.tokens_per_s for run in runs):10.2f}  {name}")
        read = llm.model.bytes_read(1) + (length + max_tokens // 2) * llm.model.cache_layout.bytes_per_token
        shares = [
            read * speed.tokens_per_s / limit for speed, limit in zip(by_runner[ours], bandwidths[length], strict=True)
        ]
        click.echo(
            f"{llm.model.route.name} decoded at {statistics.median(shares):.0%} of the bandwidth, "
            f"which was {statistics.median(bandwidths[length]) / 1e9:.1f} GB/s."
        )


if __name__ == "__main__":
    main()
