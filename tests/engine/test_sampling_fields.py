"""The fields that decide where an output ends, and how its text looks."""

from dataclasses import replace

import pytest
import torch

from jaxinfer import LLM, RequestError, SamplingParams
from jaxinfer.engine import draft_policy
from tests.drafting import free_costs

PROMPT = [5, 6, 7, 8]
GREEDY = SamplingParams(max_tokens=30)


@pytest.fixture(scope="module")
def llm(tiny):
    """Its twin drafts for it, so that these fields are met inside deep trees."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(draft_policy, "measured_costs", free_costs)
        llm = LLM(tiny, draft=tiny, max_batch=1)
        llm.warm_up()
    return llm


def reply(llm, **fields):
    return llm.generate([PROMPT], replace(GREEDY, **fields))[0]


@pytest.mark.parametrize("min_tokens", [0, 5, 6, 20])
def test_stop_token_ids_and_min_tokens_are_transformers(llm, oracle, min_tokens):
    stops = reply(llm).token_ids[5:8]
    theirs = oracle.generate(torch.tensor([PROMPT]), max_new_tokens=30, min_new_tokens=min_tokens, eos_token_id=stops)
    ours = reply(llm, stop_token_ids=stops, min_tokens=min_tokens)
    assert ours.token_ids == theirs[0, len(PROMPT) :].tolist()
    assert ours.stop_reason == (ours.token_ids[-1] if ours.finish_reason == "stop" else None)
    assert ours.stats.steps < len(ours.token_ids) - 1


def test_stop_strings_wait_for_min_tokens_and_may_stay_in_the_text(llm):
    letters = {"regex": "a(b-a){0,9}", "stop": "b-", "logit_bias": {1: -99}}
    assert (reply(llm, **letters).text, reply(llm, **letters).stop_reason) == ("a", "b-")
    assert reply(llm, **letters, include_stop_str_in_output=True).text == "ab-"
    assert reply(llm, **letters, min_tokens=6).text == "ab-ab-a"


def test_special_tokens_may_be_shown(llm):
    starts = {"max_tokens": 2, "logit_bias": {0: 100}}
    assert (reply(llm, **starts).text, reply(llm, **starts, skip_special_tokens=False).text) == ("", "<s><s>")


def test_other_engines_spellings_of_off_and_of_greedy(llm):
    sampled = {"temperature": 1, "seed": 1}
    assert reply(llm, **sampled, top_k=-1).token_ids == reply(llm, **sampled).token_ids != reply(llm).token_ids
    assert reply(llm, **sampled, top_p=0).token_ids == reply(llm).token_ids


def test_a_prompt_may_be_truncated(llm):
    assert reply(llm, truncate_prompt_tokens=2).prompt_token_ids == PROMPT[-2:]
    assert len(llm.generate("x" * 999, SamplingParams(truncate_prompt_tokens=-1))[0].prompt_token_ids) == 319


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"min_tokens": 31}, "max_tokens only 30"),
        ({"stop_token_ids": range(17)}, "at most 16 token ids"),
        ({"stop_token_ids": [258]}, "stop_token_ids: token id 258 is outside"),
        ({"stop": "\ud800"}, "stop: the text is not valid Unicode"),
        ({"choices": []}, "one or more strings"),
        ({"regex": "a", "choices": ["a"]}, "not both"),
        ({"json_schema": "{"}, "JSON object or a pydantic class"),
    ],
)
def test_invalid_sampling_fields_are_refused(llm, fields, message):
    with pytest.raises(RequestError, match=message):
        reply(llm, **fields)
