"""Logits processors, and groups of samples."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxinfer
from jaxinfer import LLM, GenerationError, RequestError, SamplingParams
from jaxinfer.engine import draft_policy
from jaxinfer.sampling_params import params_per_sample
from tests.drafting import free_costs
from tests.generating import answers

PROMPT = [5, 6, 7, 8, 9] * 8


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, max_batch=4)


def echo(logits, path):
    """Favours the token of five places back, so that long guesses are accepted; but not at every seventh place."""
    weight = jnp.where((path.length - path.prompt_length) % 7 == 6, -9.0, 9.0)
    return logits.at[path.last(5)[0]].add(weight) + (jnp.arange(len(logits)) == path.tokens.sum() % 258) * 2


def echo_in_torch(ids, logits):
    logits[0, ids[0, -5]] += -9 if (ids.shape[1] - len(PROMPT)) % 7 == 6 else 9
    logits[0, ids.sum() % 258] += 2
    return logits


class Ban(NamedTuple):
    ids: list

    def __call__(self, logits, path):
        return logits.at[jnp.array(self.ids)].set(-jnp.inf)


def broken(logits, path):
    return jnp.where(path.length > path.prompt_length + 2, -jnp.inf, logits)


def test_a_processor_sees_each_node_s_own_path(llm, model, oracle):
    expected = oracle.generate(torch.tensor([PROMPT]), max_new_tokens=60, logits_processor=[echo_in_torch])[0, 40:]
    [reply] = llm.generate([PROMPT], SamplingParams(max_tokens=60, logits_processors=[echo]))
    assert reply.token_ids == expected.tolist()
    assert reply.stats.steps < 40
    result = jaxinfer.generate(model, [PROMPT], [40], max_tokens=60, logits_processors=[echo])
    np.testing.assert_array_equal(result.tokens[0], expected)


def test_rows_with_other_processors_or_none_share_a_batch_and_one_that_allows_nothing_fails_alone(tiny, llm):
    sampled = SamplingParams(max_tokens=30, temperature=1, seed=3, presence_penalty=0.5)
    chains = [echo], (), [broken], [echo, lambda logits, _: jax.nn.log_softmax(logits) * 2]
    params = [replace(sampled, logits_processors=chain) for chain in chains]
    with pytest.raises(GenerationError, match=r"prompt 2: .* position 43 .* check the logits processors") as failure:
        llm.generate([PROMPT] * 4, params)
    del params[2], failure.value.completions[2]
    assert answers(failure.value.completions) == answers(
        LLM(tiny, draft="none", max_batch=1).generate([PROMPT] * 3, params)
    )

    flat = replace(sampled, regex="[ab]{9}", logits_processors=lambda logits, _: jnp.zeros_like(logits))
    assert set(llm.generate([PROMPT], flat)[0].text) == {"a", "b"}


def test_a_bad_processor_is_refused_before_anything_runs(llm, model):
    for message, processor in {
        r"must return floats of shape \[258\], and returns float32 \[1, 258\]": lambda logits, _: logits[None],
        "returns NoneType": lambda logits, _: None,
        r"returns int32 \[\]": lambda logits, _: logits.argmax(),
        "cannot be traced: TracerBoolConversionError": lambda logits, path: logits if path.length > 3 else -logits,
        "cannot be traced: TypeError": lambda logits: logits,
        "must be a list of functions": "echo",
        "cannot be hashed": Ban([5]),
    }.items():
        with pytest.raises(RequestError, match=message):
            llm.generate([PROMPT], SamplingParams(logits_processors=[processor]))
        with pytest.raises(RequestError, match=message):
            jaxinfer.generate(model, [PROMPT], [40], logits_processors=[processor])


def test_a_group_s_samples_differ_share_their_prompt_and_are_the_same_in_any_batch(llm):
    params = SamplingParams(max_tokens=20, temperature=1, seed=5, n=3, cache_salt="groups")
    group = llm.generate([PROMPT, "Hello"], params)
    assert [len(completion.prompt_token_ids) for completion in group] == [40] * 3 + [5] * 3
    assert len({completion.text for completion in group}) == 6
    assert sorted(completion.stats.cached_tokens for completion in group[:3]) == [0, 32, 32]
    assert answers(llm.generate([PROMPT], replace(params, n=1))) == answers(group[:1])
    assert answers(llm.generate("Hello", replace(params, n=2))) == answers(group[3:5])
    with pytest.raises(RequestError, match="only `generate` returns several"):
        llm.stream(PROMPT, params)
    with pytest.raises(RequestError, match="at temperature 0 all would be the same"):
        SamplingParams(n=2)


def test_a_group_s_members_draft_for_each_other(tiny, monkeypatch):
    monkeypatch.setattr(draft_policy, "measured_costs", free_costs)
    params = SamplingParams(max_tokens=30, temperature=0.001, seed=0, n=3)
    group = LLM(tiny, max_batch=1).generate("Hi", params)
    apart = LLM(tiny, max_batch=1).generate(["Hi"] * 3, params_per_sample(replace(params, n=1), 3))
    assert answers(group) == answers(apart)
    assert sum(completion.stats.steps for completion in group[1:]) < 0.7 * sum(
        completion.stats.steps for completion in apart[1:]
    )


def test_a_reply_that_spans_new_weights_says_which_made_each_token(tiny, model):
    llm = LLM(tiny, max_batch=4)
    stream = llm.stream(PROMPT, SamplingParams(max_tokens=60, temperature=1, seed=0))
    next(stream)
    llm.update_params(jax.tree.map(lambda x: 1.1 * x, model))
    "".join(stream)
    reply = stream.completion
    old = reply.weights_versions.count(0)
    assert 0 < old < 60 and reply.weights_versions[old:] == [llm.weights_version] * (60 - old)
    is_new = np.equal(llm.score([reply.token_ids], after=PROMPT)[0], reply.logprobs)
    assert is_new.tolist() == list(map(bool, reply.weights_versions))
