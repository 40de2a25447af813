"""Measures what reinforcement learning needs: rollouts beside transformers, batches of adapters, and a gradient.

The runners take turns, so that a machine whose speed drifts treats them alike. It needs the `race` extra.
"""

import resource
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import click
import jax
import numpy as np
import psutil

import jaxinfer
from jaxinfer import LLM, SamplingParams
from jaxinfer.host import format_bytes
from jaxinfer.inputs.prompts import BUILT_IN_PROMPTS, read_prompts
from jaxinfer.quant.formats import QUANTS
from scripts.racing.peers import TransformersRollouts

PROMPTS = 8
SAMPLES = 8

model_option = click.option("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
prompts_option = click.option("--prompts", type=click.Path(exists=True, path_type=Path), default=BUILT_IN_PROMPTS)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@model_option
@prompts_option
@click.option("--dtype", type=click.Choice(["bfloat16", "float32"]), default="bfloat16", help="Of both engines.")
@click.option("--max-tokens", default=64)
@click.option("--rounds", default=1)
def rollouts(model: str, prompts: Path, dtype: str, max_tokens: int, rounds: int) -> None:
    """Eight samples of each of eight prompts, with log-probabilities. The time includes the prompts."""
    llms = {
        f"jaxinfer, {quant or dtype}": LLM(model, quant=quant, dtype=dtype, max_batch=PROMPTS * SAMPLES)
        for quant in (None, "int8")
    }
    ids = _encoded(next(iter(llms.values())), prompts)
    params = SamplingParams(max_tokens=max_tokens, temperature=1, n=SAMPLES)
    runners = {name: _runner(llm, ids, [params] * len(ids)) for name, llm in llms.items()}
    peer = TransformersRollouts(model, dtype, psutil.cpu_count(logical=False) or 1)
    _take_turns({f"transformers, {dtype}": lambda seed: peer(ids, SAMPLES, max_tokens, seed), **runners}, rounds)


@main.command()
@model_option
@prompts_option
@click.option("--quant", type=click.Choice(QUANTS))
@click.option("--rank", default=16)
@click.option("--max-tokens", default=64)
@click.option("--rounds", default=3)
def adapters(model: str, prompts: Path, quant: str | None, rank: int, max_tokens: int, rounds: int) -> None:
    """Eight requests on the base, and then shared out among it and three adapters on every matrix."""
    llm = LLM(model, quant=quant, max_loras=3, max_lora_rank=rank)
    for seed in range(3):  # as they are new, the replies stay the same, and so does what drafting gains
        llm.set_lora(str(seed), jaxinfer.new_lora(llm.model, jax.random.key(seed), rank=rank))
    ids = _encoded(llm, prompts)
    params = SamplingParams(max_tokens=max_tokens)
    mixed = [replace(params, lora=[None, *llm.loras][index % 4]) for index in range(len(ids))]
    _take_turns({"the base": _runner(llm, ids, [params] * len(ids)), "mixed": _runner(llm, ids, mixed)}, rounds)


@main.command()
@model_option
@click.option("--tokens", default=8192, help="In one row. Past the context, it is packed with several sequences.")
@click.option("--run/--no-run", default=True, help="Without running it, only XLA's count of its memory is given.")
def gradient(model: str, tokens: int, run: bool) -> None:
    """The memory that the gradient of `logprobs` takes, for every weight in float32."""
    policy = jaxinfer.load(model)
    ids = np.random.default_rng(0).integers(0, policy.unpadded_vocab_size, (1, tokens))
    segments = np.arange(tokens)[None] // policy.config.context_length
    program = jax.jit(jax.grad(lambda policy, ids: jaxinfer.logprobs(policy, ids, segments=segments).sum()))
    compiled = program.lower(policy, ids).compile()
    sizes = compiled.memory_analysis()
    assert sizes is not None
    total = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    click.echo(f"{tokens} tokens: {format_bytes(total)} for weights, gradient and temporaries, by XLA's count")
    if run:
        started = time.perf_counter()
        jax.block_until_ready(compiled(policy, ids))
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        click.echo(f"It took {time.perf_counter() - started:.0f} s, and the process's peak was {format_bytes(peak)}")


@main.command()
@model_option
@prompts_option
def mismatch(model: str, prompts: Path) -> None:
    """How far the log-probabilities of tokens that an engine samples lie from those of the float32 policy."""
    policy = jaxinfer.load(model)
    for quant, dtype in ((None, "float32"), (None, "bfloat16"), ("int8", "bfloat16"), ("int4", "bfloat16")):
        llm = LLM(policy, quant=quant, dtype=dtype, draft="none")
        params = SamplingParams(max_tokens=64, temperature=1, seed=0, n=2, ignore_eos=True, truncate_prompt_tokens=32)
        replies = llm.generate(_encoded(llm, prompts), params)
        tokens = np.array([reply.prompt_token_ids + reply.token_ids for reply in replies])
        for name, trainer in {"float32": policy, **({"its own weights": llm.model} if quant else {})}.items():
            gaps = np.abs(
                np.asarray(jaxinfer.logprobs(trainer, tokens))[:, -64:] - [reply.logprobs for reply in replies]
            )
            click.echo(f"{quant or dtype}, from {name}: mean {gaps.mean():.2g}, largest {gaps.max():.2g}")


def _encoded(llm: LLM, prompts: Path) -> list[list[int]]:
    click.echo(f"{llm.model}, draft {llm.draft}")
    return [
        llm.generate([prompt.for_model()], SamplingParams(max_tokens=1))[0].prompt_token_ids
        for prompt in read_prompts(prompts)[:PROMPTS]
    ]


def _runner(llm: LLM, prompts: list[list[int]], settings: list[SamplingParams]) -> Callable[[int], int]:
    llm.warm_up(llm.engine.scheduler.max_batch)

    def run(seed: int) -> int:
        llm.release_cache()  # as after a step of training, which also makes it forget what lookup has learned
        return sum(
            len(completion.token_ids)
            for completion in llm.generate(prompts, [replace(params, seed=seed) for params in settings])
        )

    return run


def _take_turns(runners: Mapping[str, Callable[[int], int]], rounds: int) -> None:
    """Each takes a seed, and returns the tokens that it made."""
    tokens = dict.fromkeys(runners, 0)
    seconds = dict.fromkeys(runners, 0.0)
    for seed in range(rounds):
        for name in list(runners)[:: -1 if seed % 2 else 1]:
            started = time.perf_counter()
            tokens[name] += runners[name](seed)
            seconds[name] += time.perf_counter() - started
    rates = {name: tokens[name] / seconds[name] for name in runners}
    for name, rate in rates.items():
        click.echo(f"{name}: {tokens[name]} tokens, {rate:.1f} a second, {rate / next(iter(rates.values())):.2f} times")


if __name__ == "__main__":
    main()
