"""Constrained decoding in the engine. The oracle is transformers' model under llguidance's own masks."""

import json
import threading
import time
from dataclasses import replace

import jsonschema
import llguidance
import numpy as np
import pytest

from jaxinfer import LLM, GenerationError, SamplingParams
from jaxinfer.decode.budget import Costs
from jaxinfer.engine import draft_policy
from jaxinfer.text.constraint import Constraint
from jaxinfer.text.schema.lark import JsonGrammar
from jaxinfer.text.tokenizer import Tokenizer
from tests.checkpoints import torch_logits
from tests.drafting import Braggart, cpu_like, free_costs
from tests.families import SETTINGS
from tests.generating import answers, record_runs, wrap_runs
from tests.speculators import write_speculator, write_target

ITEM = {"type": "object", "properties": {"colour": {"enum": ["red", "green"]}, "weight": {"type": "integer"}}}
ITEM |= {"required": ["colour", "weight"], "additionalProperties": False}
ITEM["properties"]["weight"] |= {"minimum": 0, "maximum": 999}
SCHEMA = {"type": "array", "items": ITEM, "minItems": 3, "maxItems": 4}
PATTERN = "([ -~]{4} and then ){7}[0-9]"

PROMPTS = ["Hello", "abc " * 20, [5, 6, 7] * 11, "Free", "Few"]
PARAMS = [
    SamplingParams(json_schema=SCHEMA),
    SamplingParams(regex=PATTERN, temperature=1, seed=1, top_p=0.9, repetition_penalty=1.2, top_logprobs=2),
    SamplingParams(json_schema=SCHEMA, temperature=2, seed=2, top_k=3, max_tokens=37),  # ends inside a forced run
    SamplingParams(max_tokens=40, temperature=1, seed=3),
    SamplingParams(max_tokens=40, allowed_token_ids=[70, 71, 72], bad_words=["ee", "ff"], temperature=1, seed=4),
]


@pytest.fixture(autouse=True)
def cheap_drafts(monkeypatch):
    monkeypatch.setattr(draft_policy, "measured_costs", lambda target, small, batch, _: cpu_like(batch, 0.02))


@pytest.fixture(scope="module")
def plain(tiny):
    return LLM(tiny, draft="none", max_batch=1)


@pytest.fixture(scope="module")
def expected(plain):
    return plain.generate(PROMPTS, PARAMS)


def test_a_greedy_reply_is_the_likeliest_token_that_the_grammar_allows(tiny, oracle, expected):
    style = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    vocabulary = llguidance.LLTokenizer(str(tiny / "tokenizer.json"), eos_token=1)
    matcher = llguidance.LLMatcher(vocabulary, llguidance.LLMatcher.grammar_from_json_schema(SCHEMA, style))
    reply = expected[0]
    logits = torch_logits(oracle, [reply.prompt_token_ids + reply.token_ids])[0, len(reply.prompt_token_ids) - 1 : -1]
    for row, token, logprob in zip(logits, reply.token_ids, reply.logprobs, strict=True):
        assert token == np.where(np.frombuffer(matcher.compute_logit_bias(), np.uint8), row, -np.inf).argmax()
        assert logprob == pytest.approx(row[token] - np.logaddexp.reduce(row), abs=1e-4)
        assert matcher.consume_token(token)
    assert (matcher.is_stopped(), reply.finish_reason, expected[2].finish_reason) == (True, "stop", "length")
    jsonschema.validate(json.loads(reply.text), SCHEMA)


def test_allowed_tokens_and_bad_words(expected):
    text = expected[4].text
    assert (set(text), "ee" in text, "ff" in text, "gg" in text) == (set("efg"), False, False, True)


def test_a_draft_model_a_batch_preemption_and_an_interruption_change_no_bit(tiny, expected, monkeypatch):
    llm = LLM(tiny, draft=tiny, max_batch=2, cache_tokens=192)
    drafted = llm.generate(PROMPTS, PARAMS)
    assert answers(drafted) == answers(expected)
    assert drafted[1].top_logprobs == expected[1].top_logprobs
    assert llm.engine.scheduler.preemptions
    # A guess of the model's that follows a forced token was drafted from it.
    assert "grammar model" in " ".join(drafted[1].token_sources)
    assert drafted[0].stats.steps < len(drafted[0].token_ids) / 5

    stream = llm.stream(PROMPTS[0], PARAMS[0])
    start = next(stream) + next(stream)
    with monkeypatch.context() as patch:
        wrap_runs(patch, "verify", lambda run, *_: run() and 1 / 0)
        with pytest.raises(ZeroDivisionError):
            llm.engine.step()
    assert start + "".join(stream) == expected[0].text


def test_a_forbidden_guess_is_never_verified(tiny, expected, monkeypatch):
    llm = LLM(tiny, draft=Braggart(tokenizer_id := 95), max_batch=1)
    verified = record_runs(monkeypatch, "verify", lambda *inputs: inputs[-1])
    assert llm.tokenizer.decode([tokenizer_id]) == "~"
    assert answers(llm.generate(PROMPTS[:1], PARAMS[0])) == answers(expected[:1])
    trees = [fitted.draft.tree for fitted in verified]
    assert tokenizer_id not in np.concatenate([tree.tokens[tree.live] for tree in trees])
    assert max(tree.live.sum() for tree in trees) > 8
    (standard,) = llm.generate(PROMPTS[:1], replace(PARAMS[0], speculative=False))
    assert (standard.token_ids, set(standard.token_sources)) == (expected[0].token_ids, {"target"})


def test_a_batch_with_no_constraint_stays_in_the_loop(plain, monkeypatch):
    wrap_runs(monkeypatch, "propose", lambda *_: pytest.fail("it went to the host"))
    assert len(plain.generate("x", SamplingParams(max_tokens=9, min_tokens=9, stop_token_ids=[3]))[0].token_ids) == 9


def test_a_constraint_that_runs_out_of_tokens_fails_its_request_alone(plain, expected):
    stuck = SamplingParams(regex="e{3}h", allowed_token_ids=[70])
    with pytest.raises(GenerationError, match="cannot be met at position 8") as failure:
        plain.generate(PROMPTS[:1] * 2, [stuck, PARAMS[0]])
    assert answers(failure.value.completions[1:]) == answers(expected[:1])


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("family", SETTINGS)
def test_a_draft_model_changes_no_constrained_reply_in_any_family(written, family, monkeypatch):
    monkeypatch.setattr(draft_policy, "measured_costs", free_costs)  # or a model with experts would not draft
    monkeypatch.setattr(Costs, "assumed", free_costs)
    folder, _ = written(family)
    alone, drafted = (
        LLM(folder, draft=draft, max_batch=1).generate(PROMPTS[:2], PARAMS[:2]) for draft in ("none", folder)
    )
    assert answers(drafted) == answers(alone)
    assert {"grammar", "model"} <= set(drafted[1].token_sources)


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("kind", ["lookup", "DFlash", "EAGLE-3"])
@pytest.mark.parametrize("route", ["auto", "xla"])
def test_trained_drafters_and_lookup_change_no_constrained_reply(tmp_path, kind, route):
    target = write_target(tmp_path / "target")
    draft = kind if kind == "lookup" else write_speculator(tmp_path / "drafter", kind)
    alone, drafted = (LLM(target, draft=drafter, route=route).generate(PROMPTS, PARAMS) for drafter in ("none", draft))
    assert [completion.token_ids for completion in drafted] == [completion.token_ids for completion in alone]
    assert "grammar" in drafted[0].token_sources


BOOLEANS = {"type": "object", "properties": {name: {"type": "boolean"} for name in "ab"}, "required": ["a", "b"]}
BOOLEANS["additionalProperties"] = False


@pytest.mark.parametrize("includes", [False, True])
def test_no_stop_ends_an_unfinished_grammar(plain, includes):
    (comma,) = plain.tokenizer.encode(",", add_special_tokens=False)
    for stops in ({"stop": [",", '"b"', "}"]}, {"stop_token_ids": [comma]}):
        params = SamplingParams(json_schema=BOOLEANS, include_stop_str_in_output=includes, **stops)
        (reply,) = plain.generate("x", params)
        assert (json.loads(reply.text).keys(), reply.stop_reason) == ({"a", "b"}, None)


@pytest.mark.parametrize(("stop", "text"), [(",", "ab,cd"), (",ef", "ab,cd"), ("d,e", "ab,cd,ef,ef")])
def test_a_stop_string_ends_a_grammar_that_is_satisfied_before_it(plain, stop, text):
    (reply,) = plain.generate("x", SamplingParams(regex="ab,cd(,ef){0,2}", stop=stop, logit_bias={1: -99}))
    assert (reply.text, reply.finish_reason) == (text, "stop")


def test_a_reply_that_the_masks_let_through_is_still_validated(plain, monkeypatch):
    monkeypatch.setattr(JsonGrammar, "whole", lambda self: json.dumps('{"a": 1, "b": true}'))
    with pytest.raises(GenerationError, match=r"the reply breaks its schema: at \$.a, 1 is not of type 'boolean'"):
        plain.generate("x", SamplingParams(json_schema=BOOLEANS))
    tools = [{"type": "function", "function": {"name": "f", "parameters": BOOLEANS}}]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    monkeypatch.setattr(Tokenizer, "encode_chat", lambda *_, **__: [5])  # the tools' text is past this context
    with pytest.raises(GenerationError, match="call of f breaks its schema"):
        plain.chat([{"role": "user", "content": "x"}], **options)


def test_only_its_own_request_waits_for_a_slow_mask(tiny, plain, monkeypatch):
    slow = SamplingParams(grammar='start: "a" /[a-z]/{3} "!"')
    free = SamplingParams(max_tokens=40)
    expected = plain.generate(["x", "y"], [slow, free])
    llm = LLM(tiny, draft="none", max_batch=2)
    released = threading.Event()
    compute = Constraint._next
    monkeypatch.setattr(Constraint, "_next", lambda *arguments: released.wait(60) and compute(*arguments))
    waiting = llm.stream("x", slow)
    assert answers(llm.generate("y", free)) == answers(expected[1:])
    assert waiting.completion is None
    released.set()
    assert "".join(waiting) == expected[0].text


def test_a_grammar_whose_every_mask_is_late_gives_the_same_tokens(plain, monkeypatch):
    params = SamplingParams(grammar='start: "a" /[a-z]/{3} "!"')
    expected = plain.generate("x", params)
    compute = Constraint._next
    monkeypatch.setattr(Constraint, "_next", lambda *arguments: time.sleep(0.03) or compute(*arguments))
    assert answers(plain.generate("x", replace(params))) == answers(expected)


def test_a_bad_word_is_banned_as_it_is_written(plain):
    constraint = plain.engine.inputs.constraints.compile(SamplingParams(bad_words=["\n", "</s>"]), None)
    tokens = [plain.tokenizer.encode(text, add_special_tokens=False)[0] for text in ("\n", "</s>", " ")]
    assert list(map(constraint.allows, tokens)) == [False, False, True]
