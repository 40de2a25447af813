"""Passes that several prompts and decoding requests share. A GPU's routes make them; here the CPU's is told to."""

import pytest

from jaxinfer import LLM, SamplingParams
from jaxinfer.engine import draft_policy
from jaxinfer.engine.batch import Mixed, Prefill
from tests.drafting import cpu_like
from tests.generating import answers, set_traits
from tests.speculators import write_speculator, write_target

PROMPTS = ["Hi", "A longer prompt, which takes several passes. " * 4, "Go on", [7] * 37, "Say", "Last of all, " * 3]
PARAMS = [
    SamplingParams(max_tokens=40, top_logprobs=2),
    SamplingParams(max_tokens=6, temperature=1, seed=1, prompt_logprobs=True),
    SamplingParams(max_tokens=3, presence_penalty=1),
    SamplingParams(max_tokens=12, temperature=1, seed=2, top_p=0.8),
    SamplingParams(max_tokens=9, temperature=1, seed=3),
    SamplingParams(max_tokens=5),
]


def assert_mixing_changes_no_bit(monkeypatch, model, draft="none", params=PARAMS):
    expected = LLM(model, draft="none", max_batch=1).generate(PROMPTS, params)
    monkeypatch.setattr(draft_policy, "measured_costs", lambda target, small, batch, _: cpu_like(batch, 0.02))
    set_traits(monkeypatch, mixes_passes=True, prefill_chunks=(64,))
    llm = LLM(model, draft=draft, max_batch=4)
    works = []
    prefill = llm.engine.runner.prefill
    monkeypatch.setattr(llm.engine.runner, "prefill", lambda work: works.append(work) or prefill(work))
    actual = llm.generate(PROMPTS, params)

    assert answers(actual) == answers(expected)
    assert (actual[0].top_logprobs, actual[1].prompt_logprobs) == (
        expected[0].top_logprobs,
        expected[1].prompt_logprobs,
    )
    mixed = [work for work in works if isinstance(work, Mixed)]
    assert max(len(work.prompts) for work in mixed) == 4
    assert any(work.decoding for work in mixed)
    return actual


def test_a_prompt_whose_riders_have_left_computes_no_more_than_it_has_pages_for(tiny):
    engine = LLM(tiny, draft="none", max_batch=1).engine
    engine.scheduler.cache.admit(request := engine.inputs.request([7] * 100, None))
    engine.scheduler.cache.resize(request, 48)
    assert engine.runner.prefill(Prefill([request], 48))[0].cached == 48


def test_a_mixed_pass_changes_no_bit(tiny, monkeypatch):
    for completion in assert_mixing_changes_no_bit(monkeypatch, tiny):
        assert completion.stats.steps + 1 == len(completion.token_ids)


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("family", ["qwen3_5_text", "gpt_oss", "gemma4_small", "qwen4_exp_text"])
def test_mixed_passes_change_no_bit_with_recurrent_layers_windows_experts_or_shared_keys(written, monkeypatch, family):
    assert_mixing_changes_no_bit(monkeypatch, written(family)[0])


def test_mixed_passes_change_no_bit_under_a_grammar_and_a_draft_model_keeps_up(tiny, monkeypatch):
    params = [*PARAMS[:2], SamplingParams(max_tokens=9, regex="[a-c]{9}"), *PARAMS[3:]]
    assert "model" in assert_mixing_changes_no_bit(monkeypatch, tiny, tiny, params)[0].token_sources[-20:]


def test_mixed_passes_change_no_bit_with_a_drafter_that_reads_hidden_states(tmp_path, monkeypatch):
    target = write_target(tmp_path / "target")
    drafter = write_speculator(tmp_path / "drafter", "EAGLE-3")
    assert_mixing_changes_no_bit(monkeypatch, target, drafter)
