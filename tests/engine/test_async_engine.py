"""The server's engine thread, in this process, where a run can be made to fail."""

import asyncio

import pytest

from jaxinfer import LLM, GenerationError, SamplingParams
from jaxinfer.engine import async_engine
from jaxinfer.engine.async_engine import AsyncEngine
from jaxinfer.server.metrics import Metrics
from tests.generating import answers, wrap_runs


def test_a_failed_run_fails_its_own_requests_and_compiling_is_counted(tiny, monkeypatch):
    llm = LLM(tiny, draft="none", max_batch=1, cache_tokens=48)
    metrics = Metrics([llm.engine.scheduler])
    engine = AsyncEngine(llm.engine)

    def fail_once(*_):
        monkeypatch.undo()
        raise RuntimeError("out of memory")

    async def ask_twice():
        with engine._changed:
            failed, served = [
                engine.submit([llm.engine.inputs.request(prompt, SamplingParams(max_tokens=1))]) for prompt in "ab"
            ]
        with pytest.raises(GenerationError, match="out of memory"):
            await anext(failed.outputs())
        return [output async for _, output in served.outputs()]

    wrap_runs(monkeypatch, "prefill", fail_once)
    (output,) = asyncio.run(asyncio.wait_for(ask_twice(), 120))
    engine.stop()
    assert output.completion.finish_reason == "length"
    assert metrics.registry.get_sample_value("jaxinfer_compilations_total") > 0


def test_a_group_whose_reader_stalls_is_paused_and_then_gives_the_same_replies(tiny, monkeypatch):
    llm = LLM(tiny, max_batch=1)
    params = SamplingParams(max_tokens=100, temperature=1, seed=0, n=9, top_logprobs=20)
    expected = llm.generate("x", params)
    scheduler = llm.engine.scheduler
    monkeypatch.setattr(async_engine, "MAX_BACKLOG", 1000)
    engine = AsyncEngine(llm.engine)

    async def completions(group):
        return sorted([(index, output.completion) async for index, output in group.outputs() if output.completion])

    async def stall():
        stalled, leaving = (engine.submit(llm.engine.inputs.group("x", params)) for _ in range(2))
        [(_, other)] = await completions(engine.submit([llm.engine.inputs.request("y", SamplingParams(max_tokens=9))]))
        assert len(other.token_ids) == 9
        assert len(scheduler.paused) >= 16 and sum(request.generated for request in stalled.requests) < 200
        leaving.abort(ConnectionError())
        with pytest.raises(ConnectionError):  # at once, and not after its backlog
            await anext(leaving.outputs())
        return [completion for _, completion in await completions(stalled)]

    actual = asyncio.run(asyncio.wait_for(stall(), 120))
    engine.stop()
    assert answers(actual) == answers(expected)
    assert (scheduler.requests, scheduler.cache.pages.held) == ([], 0)
