"""The server's engine thread, in this process, where a run can be made to fail."""

import asyncio

import pytest

from jaxinfer import LLM, GenerationError, SamplingParams
from jaxinfer.engine import model_runner
from jaxinfer.engine.async_engine import AsyncEngine
from jaxinfer.server.metrics import Metrics


def test_a_failed_run_fails_its_own_requests_and_compiling_is_counted(tiny, monkeypatch):
    llm, run_prefill = LLM(tiny, draft="none", max_batch=1, cache_tokens=48), model_runner.run_prefill
    metrics, engine = Metrics(llm.engine.scheduler), AsyncEngine(llm.engine)

    def fail_once(*_):
        monkeypatch.setattr(model_runner, "run_prefill", run_prefill)
        raise RuntimeError("out of memory")

    async def ask_twice():
        with engine._changed:
            failed, served = [
                engine.submit([llm.engine.inputs.request(one, SamplingParams(max_tokens=1))]) for one in "ab"
            ]
        with pytest.raises(GenerationError, match="out of memory"):
            await anext(failed.outputs())
        return [output async for _, output in served.outputs()]

    monkeypatch.setattr(model_runner, "run_prefill", fail_once)
    (output,) = asyncio.run(asyncio.wait_for(ask_twice(), 120))
    engine.stop()
    assert output.completion.finish_reason == "length"
    assert metrics.registry.get_sample_value("jaxinfer_compilations_total") > 0
