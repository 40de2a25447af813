"""The server's engine thread, in this process, where a run can be made to fail."""

import asyncio

from jaxinfer import LLM, SamplingParams
from jaxinfer.engine import runner
from jaxinfer.server.metrics import Metrics
from jaxinfer.server.pump import Job, Pump


def test_a_failed_run_fails_its_own_requests_and_compiling_is_counted(tiny, monkeypatch):
    llm, run_prefill = LLM(tiny, draft="none", max_batch=1, cache_tokens=48), runner.run_prefill
    metrics, pump = Metrics(llm._scheduler), Pump(llm._scheduler)

    def fail_once(*_):
        monkeypatch.setattr(runner, "run_prefill", run_prefill)
        raise RuntimeError("out of memory")

    async def ask_twice():
        jobs = [Job([llm._intake.request(prompt, SamplingParams(max_tokens=1))]) for prompt in "ab"]
        with pump._changed:
            for job in jobs:
                pump.submit(job)
        return [await asyncio.wait_for(job.updates.get(), 120) for job in jobs]

    monkeypatch.setattr(runner, "run_prefill", fail_once)
    failed, served = asyncio.run(ask_twice())
    pump.stop()
    assert (failed.status, "out of memory" in str(failed)) == (500, True)
    assert served.completion.finish_reason == "length"
    assert metrics.registry.get_sample_value("jaxinfer_compilations_total") > 0
