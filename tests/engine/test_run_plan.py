"""On a GPU, a run's program is compiled for the settings of its requests. That route's arithmetic runs on a CPU too."""

import numpy as np
import pytest

from jaxinfer import LLM, SamplingParams
from jaxinfer.backends.gpu.xla import GpuRoute
from jaxinfer.backends.reference.sampling import RunPlan
from jaxinfer.engine.batch import plan_for
from tests.generating import record_runs
from tests.marks import slow_unless

PROMPT = "abcabcabcab"
SETTINGS = {
    "greedy": {},
    "sampled": {"temperature": 0.1},
    "top_k": {"temperature": 1, "top_k": 3},
    "top_p": {"temperature": 1, "top_p": 0.1},
    "penalty": {"frequency_penalty": 1.5},
    "bias": {"logit_bias": {5: 9.0}},
    "top_logprobs": {"top_logprobs": 18},
}


@pytest.fixture
def plans(monkeypatch):
    """Those of the runs so far."""
    return record_runs(monkeypatch, "decode", lambda batch, *_: batch.sequences.plan)


def assert_same(usual, llm, **settings):
    [actual], [expected] = (
        engine.generate([PROMPT], SamplingParams(max_tokens=12, seed=1, **settings)) for engine in (llm, usual)
    )
    assert actual.token_ids == expected.token_ids
    np.testing.assert_allclose(actual.logprobs, expected.logprobs, atol=1e-4)
    assert [list(top) for top in actual.top_logprobs or []] == [list(top) for top in expected.top_logprobs or []]


@pytest.fixture(scope="module")
def usual(tiny):
    return LLM(tiny, draft="none")


@pytest.fixture
def planning(tiny, monkeypatch):
    monkeypatch.setattr("jaxinfer.loading.model.choose_route", lambda name: GpuRoute())
    return LLM(tiny, route="xla", draft="lookup")


def test_a_plan_holds_what_any_request_uses():
    assert plan_for([SamplingParams(top_k=3, top_p=0.5)]) == RunPlan()
    assert plan_for([SamplingParams(**settings) for settings in SETTINGS.values()]) == RunPlan.everything()


@pytest.mark.parametrize("name", [pytest.param(name, marks=slow_unless(name == "top_p")) for name in SETTINGS])
def test_a_planned_run_writes_what_the_usual_one_does(usual, planning, plans, name):
    assert_same(usual, planning, **SETTINGS[name])
    assert plans[0] == plan_for([SamplingParams(**SETTINGS[name])])


def test_after_a_warm_up_no_settings_wait_for_the_compiler(usual, planning, plans, compilations):
    planning.warm_up(1, 32, SamplingParams(temperature=1))
    del compilations[:], plans[:]
    for settings in SETTINGS.values():
        planning.generate([PROMPT], SamplingParams(max_tokens=2, **settings))
    assert compilations == []
    assert set(plans) == {None, RunPlan(sampled=True)}
