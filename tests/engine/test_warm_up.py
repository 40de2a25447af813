"""Which programs are compiled, and when."""

import threading
import time
from collections import Counter

import pytest

from jaxinfer import LLM, SamplingParams
from jaxinfer.backends.gpu.xla import GpuRoute
from jaxinfer.engine import builder
from jaxinfer.engine.program_store import ProgramStore
from jaxinfer.engine.warm_up import BACKGROUND_THREAD, BackgroundWarmUp, programs_for
from tests.checkpoints import edit_json
from tests.generating import answers, record_runs, set_traits

PROMPTS = ["abc " * 20, "Hello"]
PARAMS = SamplingParams(max_tokens=20, temperature=0.8, seed=1)
CONSTRAINED = SamplingParams(max_tokens=9, regex="[a-z]+")


@pytest.fixture(scope="module")
def plain(tiny):
    return LLM(tiny, draft="none", max_batch=1)


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_the_number_of_programs_on_a_gpu_at_a_context_of_128k(editable, monkeypatch):
    edit_json(editable / "config.json", max_position_embeddings=131_072)
    monkeypatch.setattr("jaxinfer.loading.model.choose_route", lambda name: GpuRoute())
    engine = LLM(editable, route="xla", cache_tokens=131_072).engine

    def count(*arguments, any_settings):
        return Counter(key.kind for key in programs_for(engine, *arguments, any_settings=any_settings))

    # Three chunks; and trees or none, for the settings given.
    assert count(1, 1, [PARAMS], any_settings=False) == {"prefill": 3, "decode": 2}
    # Three widths, six sizes of batch, and the program for any other settings.
    everything = {"prefill": 9, "mixed": 9, "decode": 72, "propose": 36, "verify": 36}
    assert count(32, 131_072, [CONSTRAINED], any_settings=True) == everything


def test_a_server_starts_with_two_programs_and_no_request_waits_for_the_compiler(tiny, plain, monkeypatch):
    expected = plain.generate(PROMPTS, PARAMS) + plain.generate("x", CONSTRAINED)
    set_traits(monkeypatch, mixes_passes=True, runs_ahead=True)
    may_compile = threading.Event()
    compile_program = ProgramStore._compile
    compiled_at_once = []

    def held_back(store, key):
        if threading.current_thread().name == BACKGROUND_THREAD:
            may_compile.wait()
        else:
            compiled_at_once.append(key.kind)
        return compile_program(store, key)

    monkeypatch.setattr(ProgramStore, "_compile", held_back)
    llm = LLM(tiny, max_batch=4)
    rows = record_runs(monkeypatch, "decode", lambda batch, *_: len(batch.cached))
    background = BackgroundWarmUp(llm.engine, PARAMS)
    background.start()
    try:
        constrained = llm.stream("x", CONSTRAINED)
        assert answers(llm.generate(PROMPTS, PARAMS)) == answers(expected[:2])
        assert set(rows) == {4}
        assert [request.generated for request in llm.engine.scheduler.running] == [1]  # the grammar's, after prefill

        may_compile.set()
        assert "".join(constrained) == expected[2].text
        wait_until(lambda: ("decode", 2) in [key[:2] for key in llm.engine.runner.programs.ready])
        assert answers(llm.generate(PROMPTS, PARAMS)) == answers(expected[:2])
        assert 2 in rows
    finally:
        may_compile.set()
        assert background.stop()
    assert sorted(compiled_at_once) == ["decode", "prefill"]


def test_a_timing_is_repeated_if_the_engine_worked_meanwhile(plain):
    background = BackgroundWarmUp(plain.engine, PARAMS)
    background._is_compiling = False
    interruptions = [lambda: None, lambda: plain.generate("x", PARAMS)]
    background._seconds_when_idle(lambda: interruptions.pop()())
    assert interruptions == []


@pytest.mark.parametrize("params", [PARAMS, CONSTRAINED], ids=["in the loop", "under a grammar"])
def test_a_history_goes_to_the_device_once_while_the_batch_stays_the_same(tiny, monkeypatch, params):
    def is_from_the_host(batch, *_):
        return not hasattr(batch.sequences.tokens, "sharding")

    monkeypatch.setattr("jaxinfer.engine.scheduler.MAX_STEPS_PER_RUN", 1)
    chunks = record_runs(monkeypatch, "prefill", is_from_the_host)
    steps = record_runs(monkeypatch, "propose" if params.regex else "decode", is_from_the_host)
    LLM(tiny, draft="none", max_batch=1).generate("abc " * 70, params)
    assert chunks == [True, False, False]
    assert len(steps) > 5
    assert steps == [True] + [False] * (len(steps) - 1)


def test_the_cache_keeps_its_size_while_free_memory_drifts_around_a_step(model, monkeypatch, tmp_path):
    monkeypatch.setattr(builder, "cache_folder", lambda: tmp_path)
    page_bytes = 16 * model.cache_layout.bytes_per_token

    def pages_with_room_for(count):
        monkeypatch.setattr(builder, "free_memory", lambda devices: 2 * count * page_bytes)
        return builder.count_pages(model, max_batch=8, tokens=None, fraction=0.5)

    assert [pages_with_room_for(count) for count in (641, 639, 641, 639, 1024)] == [640, 512, 512, 512, 1024]
