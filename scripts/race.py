"""Races jaxinfer against llama.cpp and transformers on a CPU.

The runners take each prompt in turn, so that a machine whose speed drifts treats them alike.
Build llama.cpp for this CPU, and give it the same models, quantized alike. It needs the `race` extra.
"""

import json
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import click
import psutil

from jaxinfer import LLM, SamplingParams
from jaxinfer.bench.speed import Speed, by_category
from jaxinfer.defaults import DEFAULT_MODEL
from jaxinfer.inputs.prompts import BUILT_IN_PROMPTS, read_prompts
from jaxinfer.loading.draft import known_sibling
from jaxinfer.quant.formats import QUANTS
from scripts.racing.peers import CONTEXT, Transformers, llama_cpp_settings, llama_server

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
Results = dict[str, dict[str, Speed]]  # by runner, then by category


@click.command(help=__doc__)
@click.option("--server", type=FILE, required=True, help="The llama-server binary.")
@click.option("--gguf", type=FILE, required=True)
@click.option("--draft-gguf", type=FILE, help="llama.cpp's draft model, if there is one.")
@click.option("-m", "--model", default=DEFAULT_MODEL, help="It may be the file of --gguf.")
@click.option("--quant", type=click.Choice([*QUANTS, "none"]), help="By default int8, or a GGUF file's own values.")
@click.option("--draft", "drafts", multiple=True, help="A drafter to run beside none and auto.")
@click.option("--prompts", type=FILE, default=BUILT_IN_PROMPTS)
@click.option("--threads", default=psutil.cpu_count(logical=False), help="For the peers.")
@click.option(
    "--flash-attn", type=click.Choice(["on", "off"]), multiple=True, default=["on", "off"], help="llama.cpp's."
)
@click.option("--transformers-dtype", type=click.Choice(["bfloat16", "float32"]), default="float32")
@click.option("--transformers-tokens", default=128, help="Fewer new tokens for the slowest runner; 0 leaves it out.")
@click.option("--rates", "rates_file", type=click.Path(dir_okay=False, path_type=Path), help="For racing/chart.py.")
def main(
    server: Path,
    gguf: Path,
    draft_gguf: Path | None,
    model: str,
    quant: str | None,
    drafts: tuple[str, ...],
    prompts: Path,
    threads: int,
    flash_attn: tuple[str, ...],
    transformers_dtype: str,
    transformers_tokens: int,
    rates_file: Path | None,
) -> None:
    params = SamplingParams(max_tokens=128)
    questions = read_prompts(prompts)
    quant = None if quant == "none" else quant or (None if Path(model) == gguf else "int8")
    llms = {
        f"jaxinfer, {draft}": LLM(model, quant=quant, draft=draft, cache_tokens=CONTEXT, prefix_cache=False)
        for draft in ("none", "auto", *drafts)
    }
    for name, llm in llms.items():
        llm.warm_up()
        click.echo(f"{name}: {model} at {llm.model.precision}, route {llm.model.route.name}, draft {llm.draft}")

    timings: dict[str, list[tuple[str, Speed]]] = {}
    unchanged = dict.fromkeys(llms, 0)
    with ExitStack() as servers:
        peers: dict[str, Callable[[list[int]], Speed]] = {
            f"llama.cpp, {name}": servers.enter_context(llama_server(server, gguf, threads, params.max_tokens, options))
            for name, options in llama_cpp_settings(draft_gguf, flash_attn).items()
        }
        if transformers_tokens:
            sibling = known_sibling(model)
            peers["transformers"] = Transformers(model, sibling, transformers_dtype, threads, transformers_tokens)
        for prompt in questions:
            ours = {name: llm.generate([prompt.for_model()], params)[0] for name, llm in llms.items()}
            plain = ours["jaxinfer, none"]
            speeds = {name: Speed.of(completion) for name, completion in ours.items()}
            speeds |= {name: peer(plain.prompt_token_ids) for name, peer in peers.items()}
            for name, completion in ours.items():
                unchanged[name] += (completion.token_ids, completion.logprobs) == (plain.token_ids, plain.logprobs)
            for name, speed in speeds.items():
                timings.setdefault(name, []).append((prompt.category, speed))
            rates = " | ".join(f"{name} {speed.tokens_per_s:.1f}" for name, speed in speeds.items())
            click.echo(f"{prompt.place}: {rates}", err=True)

    results = {name: by_category(speeds) for name, speeds in timings.items()}
    report(results)
    for name in list(llms)[1:]:
        click.echo(f"{name} gave plain decoding's answer on {unchanged[name]} of {len(questions)} prompts.")
    if rates_file:
        shown = {name: sums for name, sums in results.items() if name == "transformers"}
        shown["llama.cpp, best setting"] = best_of_llama_cpp(results)
        label = f"jaxinfer {llms['jaxinfer, none'].model.precision}"
        shown |= {f"{label}, plain": results["jaxinfer, none"], label: results["jaxinfer, auto"]}
        rates_shown = {name: {key: speed.tokens_per_s for key, speed in sums.items()} for name, sums in shown.items()}
        rates_file.write_text(json.dumps({f"{Path(model).name}, {threads} CPU cores": rates_shown}))


def best_of_llama_cpp(results: Results) -> dict[str, Speed]:
    """In each category, and in all of them together, whichever setting was fastest there."""
    settings = [sums for name, sums in results.items() if name.startswith("llama.cpp")]
    return {key: max((sums[key] for sums in settings), key=lambda speed: speed.tokens_per_s) for key in settings[0]}


def report(results: Results) -> None:
    click.echo("category  tokens/s  x best llama.cpp  tokens/step  first token, s  draft's share  runner")
    for category, peer in best_of_llama_cpp(results).items():
        for name, sums in results.items():
            speed = sums[category]
            ours = f"{speed.tokens_per_step:.2f}", f"{speed.draft_share:.0%}"
            per_step, share = ours if speed.steps else ("", "")
            click.echo(
                f"{category:<10}{speed.tokens_per_s:8.1f}{speed.tokens_per_s / peer.tokens_per_s:18.2f}"
                f"{per_step:>13}{speed.mean_ttft_s:16.2f}{share:>15}  {name}"
            )


if __name__ == "__main__":
    main()
