"""Prompts that are far past the context."""

import pytest

from jaxinfer import LLM, SamplingParams
from jaxinfer.errors import ContextError
from jaxinfer.text import codecs
from jaxinfer.text.length_limit import LengthLimit

HUGE = "".join(f"line {n}, é </s>\n" for n in range(100_000))


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, draft="none", max_batch=1)


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that is tokenized."""
    lengths = []
    encode = codecs._encode
    monkeypatch.setattr(codecs, "_encode", lambda *given, **how: lengths.append(len(given[1])) or encode(*given, **how))
    return lengths


def test_each_way_in_refuses_one_after_tokenizing_little_of_it(llm, tokenized):
    messages = [{"role": "user", "content": HUGE}]
    for call in (
        llm.stream,
        llm.score,
        lambda text: llm.score("x", after=text),
        lambda text: llm.score(text, after="x"),
    ):
        with pytest.raises(ContextError, match=r"characters, which is far more than the 320 tokens"):
            call(HUGE)
    with pytest.raises(ContextError, match="far more than"):
        llm.chat(messages)
    assert sum(tokenized) < 200_000


def test_a_truncated_prompt_keeps_the_tokens_that_the_whole_would_end_in(llm, tokenized):
    text = HUGE[:200_000]
    params = SamplingParams(truncate_prompt_tokens=-1)
    prompts = [text, [{"role": "user", "content": text}]]
    actual = [llm.engine.inputs.request(prompt, params).tokens for prompt in prompts]
    assert max(tokenized) < 70_000
    assert actual == [llm.tokenizer.encode(text)[-319:], llm.tokenizer.encode_chat(prompts[1])[-319:]]


def test_a_long_text_of_few_tokens_is_left_whole():
    text = ("x" * 499 + " ") * 1000
    assert LengthLimit(1000, truncates=False).enforce(text, str.split) is text
