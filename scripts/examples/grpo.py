"""Teaches a model to name the last digit of a number, by GRPO (Shao et al., arXiv 2402.03300).

An int8 engine samples, and optax trains a LoRA.
"""

import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxinfer
from jaxinfer import LLM, Completion, Lora, Model, SamplingParams

PROBLEMS_A_STEP = 6
SAMPLES = 8
MAX_TOKENS = 4
HELD_OUT = 200
LARGEST_RATIO = 2.0  # between a token's probability under the trainer and under the sampler


class Problem(NamedTuple):
    prompt: str
    answer: int

    def reward(self, reply: Completion) -> float:
        """1 if the reply begins with the answer."""
        return float(bool(re.match(rf"\s*{self.answer}(?!\d|[.,]\d)", reply.text)))


class Rollouts(NamedTuple):
    """Prompts with their replies, padded on the right. All but the advantages are [rollouts, width]."""

    tokens: Any
    mask: Any
    in_reply: Any
    sampler_logprobs: Any
    advantages: Any


class Report(NamedTuple):
    step: int
    held_out: float  # the share of problems that greedy decoding solves
    mismatch: float  # the mean distance between the sampler's and the trainer's log-probability of a token
    lora: Lora


def as_rollouts(replies: Sequence[Completion], advantages: np.ndarray, width: int) -> Rollouts:
    shape = len(replies), width
    batch = Rollouts(
        np.zeros(shape, np.int32), np.zeros(shape, bool), np.zeros(shape, bool), np.zeros(shape), advantages
    )
    for row, reply in enumerate(replies):
        start = len(reply.prompt_token_ids)
        end = len(reply.prompt_token_ids) + len(reply.token_ids)
        batch.tokens[row, :end] = reply.prompt_token_ids + reply.token_ids
        batch.mask[row, :end] = True
        batch.in_reply[row, start:end] = True
        batch.sampler_logprobs[row, start:end] = reply.logprobs
    return batch


def loss(lora: Lora, base: Model, batch: Rollouts) -> tuple[Array, Array]:
    """Each batch serves one step, so PPO's ratio would be 1. This one corrects for the sampler's rounding instead."""
    logprobs = jaxinfer.logprobs(base, batch.tokens, batch.mask, lora=lora, remat=False)
    difference = jax.lax.stop_gradient(logprobs) - batch.sampler_logprobs
    weights = jnp.minimum(jnp.exp(difference), LARGEST_RATIO) * batch.advantages[:, None]
    return -jnp.mean(weights * logprobs, where=batch.in_reply), jnp.mean(jnp.abs(difference), where=batch.in_reply)


def train(name: str, steps: int, learning_rate: float, report_every: int) -> Iterator[Report]:
    random = np.random.default_rng(0)
    problems = [Problem(f"The last digit of {n} is", n % 10) for n in random.permutation(np.arange(1000, 10_000))]
    held_out = problems[:HELD_OUT]
    training = problems[HELD_OUT:]

    base = jaxinfer.load(name)  # float32
    lora = jaxinfer.new_lora(base, jax.random.key(0), rank=8)
    llm = LLM(base, quant="int8", loras={"policy": lora}, max_batch=16)
    width = max(len(llm.tokenizer.encode(problem.prompt)) for problem in problems) + MAX_TOKENS
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(learning_rate))

    @jax.jit
    def update(lora: Lora, state: Any, base: Model, batch: Rollouts) -> tuple[Lora, Any, Array]:
        gradient, mismatch = jax.grad(loss, has_aux=True)(lora, base, batch)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(lora, updates), state, mismatch

    def rewards(chosen: Sequence[Problem], **sampling: Any) -> tuple[list[Completion], np.ndarray]:
        params = SamplingParams(max_tokens=MAX_TOKENS, lora="policy", **sampling)
        replies = llm.generate([problem.prompt for problem in chosen], params)
        earned = [chosen[index // params.n].reward(reply) for index, reply in enumerate(replies)]
        return replies, np.reshape(earned, (len(chosen), params.n))

    state = optimizer.init(lora)
    mismatch = np.nan
    for step in range(steps + 1):
        if step % report_every == 0 or step == steps:
            yield Report(step, float(rewards(held_out)[1].mean()), float(mismatch), lora)
        if step < steps:
            chosen = [training[index] for index in random.choice(len(training), PROBLEMS_A_STEP, replace=False)]
            replies, earned = rewards(chosen, n=SAMPLES, temperature=1, seed=step)
            advantages = (earned - earned.mean(axis=1, keepdims=True)) / (earned.std(axis=1, keepdims=True) + 1e-6)
            lora, state, mismatch = update(lora, state, base, as_rollouts(replies, advantages.ravel(), width))
            llm.set_lora("policy", lora)


@click.command(help=__doc__)
@click.option("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--steps", default=8)
@click.option("--learning-rate", default=5e-4)
@click.option("--report-every", default=2)
@click.option("--out", type=click.Path(path_type=Path), help="A folder for the adapter.")
def main(model: str, steps: int, learning_rate: float, report_every: int, out: Path | None) -> None:
    started = time.monotonic()
    for report in train(model, steps, learning_rate, report_every):
        error = (report.held_out * (1 - report.held_out) / HELD_OUT) ** 0.5
        minutes = (time.monotonic() - started) / 60
        mismatch = f", sampler within {report.mismatch:.3f}" if report.step else ""
        click.echo(
            f"step {report.step}, {minutes:.1f} min: held-out reward {report.held_out:.3f} +- {error:.3f}{mismatch}"
        )
        if out:
            jaxinfer.save(report.lora, out, overwrite=report.step > 0)


if __name__ == "__main__":
    main()
