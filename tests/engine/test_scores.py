"""Scores of prompts and of alternatives, biases, and turning speculation off."""

from dataclasses import replace
from types import MethodType
from unittest.mock import Mock

import numpy as np
import pytest
from scipy.special import log_softmax
from tokenizers import Tokenizer, normalizers
from tokenizers.models import BPE

from jaxinfer import LLM, RequestError, SamplingParams
from tests.checkpoints import torch_logits
from tests.generating import answers


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, max_batch=4)


@pytest.mark.parametrize("length", [1, 32, 33, 200])
def test_scores_equal_those_of_transformers_even_for_a_cached_prompt(llm, oracle, length):
    prompt = np.random.default_rng(length).integers(258, size=length).tolist()
    llm.generate([prompt], SamplingParams(max_tokens=1))
    params = SamplingParams(max_tokens=100, top_logprobs=20, prompt_logprobs=True, presence_penalty=-5)
    completion, _ = llm.generate([prompt, "a neighbour"], [params, SamplingParams(max_tokens=50)])
    tokens = prompt + completion.token_ids
    expected = log_softmax(torch_logits(oracle, [tokens])[0, :-1], axis=-1)
    np.testing.assert_allclose(
        completion.prompt_logprobs + completion.logprobs, expected[np.arange(len(expected)), tokens[1:]], atol=1e-3
    )
    for ranked, row in zip(completion.prompt_top_logprobs + completion.top_logprobs, expected, strict=True):
        np.testing.assert_allclose(list(ranked.values()), np.sort(row)[:-21:-1], atol=1e-3)
        np.testing.assert_allclose(list(ranked.values()), row[list(ranked)], atol=1e-3)
    assert completion.stats.steps < 99


def test_a_bias_moves_only_its_own_request(llm, oracle):
    plain = llm.generate("Hello", SamplingParams(max_tokens=30))[0]
    bias = {plain.token_ids[0]: -100, 0: 1.5, 77: 2.5}
    biased, beside = llm.generate(
        ["Hello"] * 2, [SamplingParams(max_tokens=30, logit_bias=logit_bias) for logit_bias in (bias, None)]
    )
    logits = torch_logits(oracle, [biased.prompt_token_ids + biased.token_ids])[0, 4:-1]
    logits[:, list(bias)] += list(bias.values())
    assert biased.token_ids == logits.argmax(-1).tolist() != plain.token_ids
    assert answers([beside]) == answers([plain])
    with pytest.raises(RequestError, match="logit_bias: token id 258"):
        llm.generate("Hello", SamplingParams(logit_bias={258: 1}))


def test_a_request_that_is_not_speculative_takes_a_step_for_each_token(llm):
    params = [
        SamplingParams(max_tokens=60, presence_penalty=-5, speculative=speculative) for speculative in (True, False)
    ]
    fast, slow = llm.generate(["abc"] * 2, params)
    assert answers([fast]) == answers([slow])
    assert fast.stats.steps < slow.stats.steps == 59


def test_score_gives_transformers_log_probabilities_of_texts_and_of_continuations(llm, oracle):
    def expected(text):
        tokens = llm.tokenizer.encode(text)
        return log_softmax(torch_logits(oracle, [tokens])[0], axis=-1)[np.arange(len(tokens) - 1), tokens[1:]]

    texts = ["a", "two words", "several chunks " * 14]
    for text, scores in zip(texts, llm.score(texts), strict=True):
        np.testing.assert_allclose(scores, expected(text), atol=1e-3)
    endings = ["", "!", " and an ending that passes the edge of a chunk"]
    for length in (1, 16, 17, 32, 33, 128, 129):  # the last of the context lies at the edge of a page or of a chunk
        context = texts[2][:length]
        for ending, scores in zip(endings, llm.score(endings, after=context), strict=True):
            np.testing.assert_allclose(scores, expected(context + ending)[length - 1 :], atol=1e-3)


def test_a_sampled_reply_scores_as_it_was_sampled_without_computing_its_prompt_again(llm, monkeypatch):
    messages = [{"role": "user", "content": "a long question " * 9}]
    reply = llm.chat(messages, SamplingParams(max_tokens=20, temperature=1, seed=0))
    starts = []
    prefill = llm.engine.runner.prefill
    monkeypatch.setattr(
        llm.engine.runner, "prefill", lambda work: starts.append(work.requests[0].blocks.cached) or prefill(work)
    )
    assert llm.score([reply.token_ids], after=messages) == [reply.logprobs]
    assert starts[0] >= len(reply.prompt_token_ids) - 16


def test_a_text_that_cannot_be_scored_is_named(llm):
    with pytest.raises(RequestError, match="prompt 1: the prompt has 400 tokens"):
        llm.score(["a", "x" * 400])
    with pytest.raises(RequestError, match="`after` has 0 tokens"):
        llm.score("a", after="")


def test_each_text_may_have_a_prompt_of_its_own(llm):
    prompts = ["one", np.array([5, 6]), [{"role": "user", "content": "three"}]]
    alone = [llm.score(text, after=prompt)[0] for text, prompt in zip("abc", prompts, strict=True)]
    assert llm.score(list("abc"), after=prompts) == alone
    with pytest.raises(RequestError, match="2 texts, and 3 prompts"):
        llm.score(["a", "b"], after=prompts)


@pytest.mark.parametrize(("before", "text"), [("a", " a"), ("a ", "a"), ("b", "a"), ([4], " a"), ([2], "a")])
def test_a_continuation_gains_no_space_from_sentencepiece_s_prefix(llm, before, text):
    pieces = Tokenizer(BPE({"▁": 0, "a": 1, "b": 2, "\n": 3, "▁a": 4, "ba": 5}, [("▁", "a"), ("b", "a")]))
    pieces.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer = Mock(encode=lambda text, **_: pieces.encode(text).ids, decode=pieces.decode)
    tokenizer.encode_continuation = MethodType(type(llm.tokenizer).encode_continuation, tokenizer)
    tokenizer.limited_to.return_value = tokenizer
    request = replace(llm.engine.inputs, tokenizer=tokenizer).scoring(text, before)
    assert request.tokens[request.unscored :] == [4 if text == " a" else 1]
