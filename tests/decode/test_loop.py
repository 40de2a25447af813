"""The loop under a drafter that knows the future, so that every step accepts a long path."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxinfer
from jaxinfer.backends.route import Route
from jaxinfer.decode.loop import LoopState, decode, prefill
from jaxinfer.decode.sequences import Status
from tests.checkpoints import torch_logits
from tests.drafting import FREE, greedy_rows
from tests.statistics import fits

PROMPT = np.arange(10, 21)
WIDTH = 64


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Prophet(jaxinfer.Drafter):
    """Offers the next five tokens, each after a wrong sibling."""

    future: jax.Array

    def propose(self, state, sequences, budget):
        right = self.future[sequences.lengths[0] + jnp.arange(5)]
        tokens = jnp.concatenate([sequences.last_tokens, jnp.stack([(right + 1) % 258, right], axis=1).ravel()])
        parents = jnp.array([[0, 0, 0, 2, 2, 4, 4, 6, 6, 8, 8]])
        chances = jnp.array([[1, *[0.1, 0.9] * 5]])
        return jaxinfer.Proposal(tokens[None], parents, chances), state


@jax.jit
def run(model, future, limit, end_tokens=(-1, -1)):
    sequences = greedy_rows([PROMPT], WIDTH)._replace(limits=jnp.array([limit]))
    sequences = sequences.with_settings(end_tokens=jnp.array([end_tokens]))
    state = LoopState.alone(model, Prophet(future), sequences)
    state = state._replace(
        cache=replace(state.cache, pools=jax.tree.map(lambda pool: pool + jnp.nan, state.cache.pools))
    )
    return decode(model, Prophet(future), FREE, prefill(model, Prophet(future), state, 16), WIDTH)


@pytest.fixture(scope="module")
def plain(model):
    result = jaxinfer.generate(model, PROMPT[None], [len(PROMPT)], max_tokens=WIDTH - len(PROMPT), draft="none")
    return np.concatenate([PROMPT, result.tokens[0]]), np.concatenate([np.zeros(len(PROMPT)), result.logprobs[0]])


def assert_ends_at(state, plain, length, status):
    sequences = state.sequences
    kept = np.arange(WIDTH) < length
    assert (sequences.lengths[0], state.cache.lengths[0], sequences.status[0]) == (length, length - 1, status)
    np.testing.assert_array_equal(sequences.tokens[0], plain[0] * kept)
    np.testing.assert_array_equal(sequences.logprobs[0], plain[1] * kept)
    written = np.isfinite(state.cache.pools[0]).any(axis=(0, 1, 2, 5)).ravel()
    np.testing.assert_array_equal(written, np.arange(WIDTH) < length - 1)
    assert sequences.steps[0] == -(-(length - len(PROMPT) - 1) // 6)
    # The first token, every sixth after it, and the last are the target's own.
    guessed = [(place - len(PROMPT)) % 6 > 0 and len(PROMPT) < place < length - 1 for place in range(WIDTH)]
    np.testing.assert_array_equal(sequences.sources[0], guessed)


@pytest.mark.parametrize("limit", [12, 13, 16, 17, 18, 33, WIDTH])
def test_a_path_is_cut_at_the_limit(model, plain, limit):
    assert_ends_at(run(model, plain[0], limit), plain, limit, Status.AT_LIMIT)


def test_a_path_is_cut_at_an_end_token(model, plain):
    output = plain[0][len(PROMPT) :].tolist()
    index = next(index for index in range(8, 12) if output[index] not in output[:index])
    state = run(model, plain[0], WIDTH, (0, output[index]))
    assert_ends_at(state, plain, len(PROMPT) + index + 1, Status.STOPPED)


@dataclass(frozen=True)
class TwoTries(Route):
    """A biased rule: the likeliest token, which is what a drafter would offer, gets a second chance."""

    def sample(self, logits, rule, positions, live, **options):
        first = Route.sample(self, logits, rule, positions, live, **options)
        second = Route.sample(self, logits, rule, positions + 1000, live, **options)
        return jnp.where(second == logits.argmax(-1), second, first)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Chain(jaxinfer.Drafter):
    """Offers the rest of one reply to a prompt of one token."""

    reply: jax.Array

    def propose(self, state, sequences, budget):
        return jaxinfer.Proposal.chain(self.reply[sequences.lengths[:, None] - 1 + jnp.arange(2)], 0.7), state


@pytest.mark.parametrize("biased", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_speculative_samples_follow_the_target(model, oracle, biased):
    rows = 3000
    top_k = 3
    temperature = 0.8

    def next_tokens(prefix):
        logits = torch_logits(oracle, [prefix])[0, -1].astype(np.float64) / temperature
        best = np.argsort(-logits)[:top_k].tolist()
        return zip(best, np.exp(logits[best]) / np.exp(logits[best]).sum(), strict=True)

    # The exact chance of every reply of four tokens.
    replies = {(): 1.0}
    for _ in range(4):
        replies = {
            (*reply, token): chance * p for reply, chance in replies.items() for token, p in next_tokens([5, *reply])
        }
    target = replace(model, route=TwoTries()) if biased else model
    likeliest = Chain(jnp.array(max(replies, key=replies.get)))

    def sample(key):
        options = {"max_tokens": 4, "temperature": temperature, "top_k": top_k, "draft": likeliest}
        return jaxinfer.generate(target, [[5]], [1], key=key, **options)

    result = jax.lax.map(sample, jax.random.split(jax.random.key(0), rows))
    assert (result.steps < 3).sum() > 300
    index = {reply: number for number, reply in enumerate(replies)}
    draws = np.array([index[tuple(row)] for row in result.tokens[:, 0].tolist()])
    assert fits(draws, np.array(list(replies.values()))) != biased
