"""Runs that start before the host has read the one before. A GPU's routes make them; here the CPU's is told to."""

import threading

import pytest

from jaxinfer import LLM, SamplingParams
from jaxinfer.engine import output_processor, scheduler
from tests.generating import answers, record_runs, set_traits, wrap_runs

PROMPTS = ["Hello", "abc " * 20, [5, 6, 7] * 11, "The last one"]
PARAMS = [
    SamplingParams(max_tokens=90, top_logprobs=2),
    SamplingParams(max_tokens=150, temperature=1, seed=1, stop=["d", "e", "\\"]),
    SamplingParams(max_tokens=30, temperature=1, seed=2, repetition_penalty=1.1),
    SamplingParams(max_tokens=150, temperature=0.7, seed=3),
]


@pytest.fixture(scope="module")
def expected(tiny):
    return LLM(tiny, draft="none", max_batch=1).generate(PROMPTS, PARAMS)


@pytest.fixture
def threads(monkeypatch):
    """The thread of each run."""
    set_traits(monkeypatch, runs_ahead=True)
    monkeypatch.setattr(scheduler, "MAX_STEPS_PER_RUN", 3)
    return record_runs(monkeypatch, "decode", lambda *_: threading.current_thread())


@pytest.mark.parametrize("cache_tokens", [pytest.param(1024, marks=pytest.mark.slow), 240])
def test_running_ahead_changes_no_bit_and_loses_no_page(tiny, expected, threads, compilations, cache_tokens):
    llm = LLM(tiny, max_batch=2, cache_tokens=cache_tokens)
    llm.warm_up(2)
    compilations.clear()
    for _ in range(2):  # the second time, from the pages that the first left
        actual = llm.generate(PROMPTS, PARAMS)
        assert answers(actual) == answers(expected)
        assert actual[0].top_logprobs == expected[0].top_logprobs
    assert expected[1].finish_reason == "stop"
    assert sum(thread is not threading.current_thread() for thread in threads) > len(threads) / 2
    assert (llm.engine.scheduler.cache.pages.held, compilations) == (0, [])


def test_the_device_works_while_the_host_makes_text(tiny, threads, monkeypatch):
    llm = LLM(tiny, max_batch=2, cache_tokens=1024)
    started = threading.Event()
    stream = llm.stream(PROMPTS[0], PARAMS[0])
    llm.engine.step()  # the prompt

    def noting(run, *_):
        if threads:
            started.set()
        return run()

    process = output_processor.OutputProcessor.process
    overlapped = []
    wrap_runs(monkeypatch, "decode", noting)
    monkeypatch.setattr(
        output_processor.OutputProcessor,
        "process",
        lambda *given: overlapped.append(started.wait(60)) or process(*given),
    )
    llm.engine.step()
    stream.close()
    assert overlapped == [True]


def test_a_run_that_is_under_way_survives_aborts_failures_and_a_released_cache(tiny, expected, threads, monkeypatch):
    llm = LLM(tiny, max_batch=2, cache_tokens=1024)
    kept = llm.stream(PROMPTS[3], PARAMS[3])
    dropped = llm.stream(PROMPTS[0], PARAMS[0])

    def until_a_run_is_ahead():
        while llm.engine._run_ahead is None:
            llm.engine.step()

    until_a_run_is_ahead()
    dropped.close()
    assert answers(llm.generate(PROMPTS[2:3], PARAMS[2])) == answers(expected[2:3])
    until_a_run_is_ahead()
    llm.release_cache()
    until_a_run_is_ahead()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        wrap_runs(patch, "decode", lambda *_: 1 / 0)
        "".join(kept)
    "".join(kept)
    assert answers([kept.completion]) == answers(expected[3:])
    assert llm.engine.scheduler.cache.pages.held == 0
