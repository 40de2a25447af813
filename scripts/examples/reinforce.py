"""Teaches a model to shout, by REINFORCE. Sampling, the gradient and optax's step are one jitted function."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import click
import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxinfer

QUESTION = [{"role": "user", "content": "Name a colour."}]
SAMPLES = 16
MAX_TOKENS = 8


class Round(NamedTuple):
    reward: float  # the share of tokens that are in capitals
    mismatch: float  # between the sampler's and the scorer's log-probability of a reply
    reply: str


def logprobs_of(policy: jaxinfer.Model, sampled: jaxinfer.Generation) -> Array:
    """Of each whole reply."""
    logits = jaxinfer.logits(policy, sampled.sequences[:, :-1])
    surprises = optax.softmax_cross_entropy_with_integer_labels(logits, sampled.sequences[:, 1:])
    return -surprises.sum(axis=1, where=sampled.generated[:, 1:])


def train(name: str, rounds: int, learning_rate: float) -> Iterator[Round]:
    policy = jaxinfer.load(name)  # float32, to learn in
    llm = jaxinfer.LLM(name, quant="int8")  # to answer with
    llm.warm_up()
    prompts = jnp.array([llm.tokenizer.encode_chat(QUESTION)] * SAMPLES)
    is_loud = jnp.array([llm.tokenizer.decode([token]).isupper() for token in range(llm.tokenizer.size)])
    optimizer = optax.adam(learning_rate)

    @jax.jit
    def improve(policy: jaxinfer.Model, state: Any, key: Array) -> tuple[jaxinfer.Model, Any, Array, Array]:
        lengths = jnp.full(SAMPLES, prompts.shape[1])
        sampled = jaxinfer.generate(policy, prompts, lengths, key=key, max_tokens=MAX_TOKENS)
        rewards = is_loud[sampled.sequences].mean(axis=1, where=sampled.generated)

        def loss(policy: jaxinfer.Model) -> tuple[Array, Array]:
            logprobs = logprobs_of(policy, sampled)
            return -jnp.mean((rewards - rewards.mean()) * logprobs), logprobs

        gradient, logprobs = jax.grad(loss, has_aux=True)(policy)
        updates, state = optimizer.update(gradient, state)
        mismatch = jnp.abs(logprobs - sampled.logprobs.sum(axis=1)).max()
        return optax.apply_updates(policy, updates), state, rewards.mean(), mismatch

    state = optimizer.init(policy)
    for key in jax.random.split(jax.random.key(0), rounds):
        llm.release_cache()  # the gradient can have its memory
        policy, state, reward, mismatch = improve(policy, state, key)
        llm.update_params(policy)
        reply = llm.chat(QUESTION, jaxinfer.SamplingParams(max_tokens=MAX_TOKENS))
        yield Round(float(reward), float(mismatch), reply.text)


@click.command(help=__doc__)
@click.option("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--rounds", default=12)
@click.option("--learning-rate", default=5e-5)
def main(model: str, rounds: int, learning_rate: float) -> None:
    for report in train(model, rounds, learning_rate):
        click.echo(f"reward {report.reward:.2f}, log-probabilities within {report.mismatch:.0e}: {report.reply!r}")


if __name__ == "__main__":
    main()
