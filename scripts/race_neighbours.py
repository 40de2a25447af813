"""Measures what one request with a grammar costs seven plain requests in its batch.

Rounds with a constrained eighth request take turns with rounds in which the eighth request is plain too.
"""

import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import click

from jaxinfer import LLM, SamplingParams
from jaxinfer.inputs.prompts import BUILT_IN_PROMPTS, read_prompts
from jaxinfer.quant.formats import QUANTS

BATCH = 8
_PROSE = r"[A-Za-z0-9 ,.\n]{4000}"  # it forces no token, and outlasts the other requests


@click.command(help=__doc__)
@click.option("-m", "--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
@click.option("--quant", type=click.Choice(QUANTS), default="int8")
@click.option("--max-tokens", default=64)
@click.option("--rounds", default=6)
def main(model: str, quant: str, max_tokens: int, rounds: int) -> None:
    llm = LLM(model, quant=quant, max_batch=BATCH)
    click.echo(f"{llm.model}, draft {llm.draft}")
    eighth, *others = (prompt.for_model() for prompt in read_prompts(BUILT_IN_PROMPTS)[:BATCH])
    plain = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
    lasting = replace(plain, max_tokens=1000)
    settings = {"plain": lasting, "constrained": replace(lasting, regex=_PROSE, ignore_eos=False)}
    llm.warm_up(BATCH, params=settings["constrained"])

    def neighbours_rate(params: SamplingParams) -> float:
        """Tokens a second, from the end of the last prompt's prefill."""
        llm.release_cache()  # lookup would otherwise have learned the replies
        streams = [llm.stream(prompt, plain) for prompt in others]
        with_eighth = llm.stream(eighth, params)
        scheduler = llm.engine.scheduler
        while scheduler.waiting or any(request.uncached for request in scheduler.running):
            llm.engine.step()
        neighbours = [request for request in scheduler.running if request.params.max_tokens == max_tokens]
        tokens = sum(max_tokens - request.generated for request in neighbours)
        started = time.perf_counter()
        for stream in streams:
            "".join(stream)
        seconds = time.perf_counter() - started
        with_eighth.close()
        return tokens / seconds

    rates: dict[str, list[float]] = {name: [] for name in settings}
    for turn in range(rounds):
        for name in sorted(settings, reverse=turn % 2 == 1):
            rates[name].append(neighbours_rate(settings[name]))
    for name, measured in rates.items():
        spread = f"{min(measured):.1f} to {max(measured):.1f}"
        click.echo(f"Beside a {name} request: {statistics.median(measured):.1f} tokens/s ({spread})")
    ratios = [constrained / usual for usual, constrained in zip(rates["plain"], rates["constrained"], strict=True)]
    click.echo(f"The grammar costs the others {1 - statistics.median(ratios):.1%}")


if __name__ == "__main__":
    main()
