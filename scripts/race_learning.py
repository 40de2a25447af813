"""Measures what `--learn` gains.

The model answers the --traffic prompts, and its drafter then learns in FOLDER for up to --minutes. After that, the
drafter as it was and the drafter as it is take turns at each of the --unseen prompts. A second run with the same FOLDER
goes on from what the first run learned.

Requests for one token are timed during the training, and again with the training suspended.
"""

import contextlib
import logging
import statistics
import sys
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import click

from jaxinfer import LLM, ModelError, SamplingParams
from jaxinfer.bench.speed import Speed, by_category
from jaxinfer.inputs.layouts import DataRow
from jaxinfer.inputs.prompts import read_prompts
from jaxinfer.quant.formats import QUANTS

_FILE = click.Path(exists=True, dir_okay=False)
_SHORT_REQUESTS = 10
_PAUSE_S = 5  # between short requests: enough for the training to resume


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False))
@click.option("-m", "--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
@click.option("--quant", type=click.Choice(QUANTS), default="int8")
@click.option("--draft", default="auto")
@click.option("--traffic", type=_FILE, help="The prompts to learn from.")
@click.option("--unseen", type=_FILE, multiple=True, help="The prompts to time, by category.")
@click.option("--minutes", default=60.0, help="The most idle time after the traffic.")
@click.option("--max-tokens", default=256)
def main(
    folder: str,
    model: str,
    quant: str,
    draft: str,
    traffic: str | None,
    unseen: tuple[str, ...],
    minutes: float,
    max_tokens: int,
) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("jaxinfer").setLevel(logging.INFO)
    params = SamplingParams(max_tokens=max_tokens)
    llm = LLM(model, quant=quant, draft=draft, learn=folder)
    click.echo(f"{llm.model}, draft {llm.draft}")
    if traffic:
        started = time.perf_counter()
        replies = llm.generate([prompt.for_model() for prompt in read_prompts(traffic)], params)
        tokens = sum(len(reply.token_ids) for reply in replies)
        click.echo(f"Wrote {len(replies)} replies with {tokens} tokens in {time.perf_counter() - started:.0f} s")
    waiting = threading.Thread(target=_wait_for_learning, args=[llm], daemon=True)
    waiting.start()
    deadline = time.monotonic() + 60 * minutes
    waiting.join(min(60, 60 * minutes))  # by then the training has compiled its step
    if minutes and waiting.is_alive():
        _time_short_requests(llm, "during training")
    waiting.join(max(deadline - time.monotonic(), 0))
    if unseen:
        with llm.engine.paused():  # which keeps the training suspended
            before = LLM(llm.model, draft=draft)
            after = LLM(llm.model, draft=llm.drafter)
            _race(before, after, read_prompts(*unseen), params)
            _time_short_requests(after, "with no training")


def _wait_for_learning(llm: LLM) -> None:
    with contextlib.suppress(ModelError):  # a failed round is in the log, and the script's exit also ends the wait
        llm.wait_for_learning()


def _time_short_requests(llm: LLM, circumstance: str) -> None:
    params = SamplingParams(max_tokens=1)  # such a reply does not become a sample
    llm.generate("Hello", params)
    milliseconds = []
    for _ in range(_SHORT_REQUESTS):
        time.sleep(_PAUSE_S)
        started = time.perf_counter()
        llm.generate("Hello", params)
        milliseconds.append(1000 * (time.perf_counter() - started))
    click.echo(
        f"One token {circumstance}: median {statistics.median(milliseconds):.0f} ms, worst {max(milliseconds):.0f} ms"
    )


def _race(before: LLM, after: LLM, prompts: list[DataRow], params: SamplingParams) -> None:
    speeds: dict[LLM, list[tuple[str, Speed]]] = {before: [], after: []}
    for llm in speeds:
        llm.warm_up(params=params)
    for index, prompt in enumerate(prompts):
        order = (before, after) if index % 2 else (after, before)
        replies = {llm: llm.generate([prompt.for_model()], params)[0] for llm in order}
        if replies[before].token_ids != replies[after].token_ids:
            raise click.ClickException(f"the replies to {prompt.place} differ")
        for llm, reply in replies.items():
            speeds[llm].append((prompt.category, Speed.of(reply)))

    click.echo("| Prompts | Count | Tokens a step, before | After | Tokens/s, before | After | Times |")
    speeds_after = by_category(speeds[after])
    for category, old in by_category(speeds[before]).items():
        new = speeds_after[category]
        click.echo(
            f"| {category} | {old.requests} | {old.tokens_per_step:.2f} | {new.tokens_per_step:.2f} "
            f"| {old.tokens_per_s:.1f} | {new.tokens_per_s:.1f} | {new.tokens_per_s / old.tokens_per_s:.2f} |"
        )


if __name__ == "__main__":
    main()
