import asyncio
import gc
import threading
import weakref

import numpy as np
import pytest

from jaxinfer import LLM, AsyncLLM, GenerationError, ModelError, RequestError, SamplingParams
from jaxinfer.engine import scheduler
from tests.generating import answers, wrap_runs

PARAMS = SamplingParams(max_tokens=12, temperature=1, seed=0)
LONG = SamplingParams(max_tokens=250)
MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, draft="none", max_batch=2)


def run(test, model):
    async def with_model():
        async with asyncio.timeout(120), AsyncLLM(model) as async_llm:
            return await test(async_llm)

    return asyncio.run(with_model())


def test_tasks_get_what_llm_gives(llm):
    async def ask(async_llm):
        async def streamed():
            stream = async_llm.stream(MESSAGES, PARAMS)
            return [chunk async for chunk in stream], stream.completion

        with pytest.raises(RequestError, match="prompt 1"):
            await async_llm.generate(["a", "x" * 999])
        calls = async_llm.generate(["a", "b"], PARAMS), async_llm.chat(MESSAGES, PARAMS), async_llm.score("abc")
        return await asyncio.gather(*calls, streamed())

    generated, reply, scores, (chunks, completion) = run(ask, llm)
    assert answers(generated) == answers(llm.generate(["a", "b"], PARAMS))
    assert answers([reply]) == answers([completion]) == answers([llm.chat(MESSAGES, PARAMS)])
    assert "".join(chunks) == reply.text and len(chunks) > 1
    assert scores == llm.score("abc")


@pytest.mark.parametrize("way", ["generate", "stream", "between chunks", "close"])
def test_cancelling_a_task_aborts_its_request(llm, monkeypatch, way):
    monkeypatch.setattr(scheduler, "MAX_STEPS_PER_RUN", 1)
    monkeypatch.setattr(llm.engine.scheduler, "_steps_per_run", 1)
    quick_steps = threading.Semaphore(9)

    def slowed(step, *_):
        quick_steps.acquire(timeout=0.2)
        return step()

    wrap_runs(monkeypatch, "decode", slowed)

    async def cancel(async_llm):
        async def read():
            async for _ in async_llm.stream("a", LONG):
                await asyncio.sleep(99 if way == "between chunks" else 0)

        task = asyncio.create_task(async_llm.generate("a", LONG) if way == "generate" else read())
        while not (running := list(llm.engine.scheduler.running)) or running[0].generated < 9:
            await asyncio.sleep(0.01)
        if way == "close":
            await async_llm.close()
        else:
            task.cancel()
        with pytest.raises(GenerationError if way == "close" else asyncio.CancelledError):
            await task
        while llm.engine.scheduler.running:
            await asyncio.sleep(0.01)
        return running[0]

    assert not run(cancel, llm).is_finished
    assert llm.engine.scheduler.cache.pages.held == 0


def test_embedding(embedder):
    folder, oracle = embedder

    async def embed(async_llm):
        vectors = await asyncio.gather(async_llm.embed(["one", "two"]), async_llm.embed("three", prompt_name="query"))
        await async_llm.close()
        with pytest.raises(ModelError, match="closed"):
            await async_llm.embed("one")
        return np.concatenate(vectors)

    np.testing.assert_allclose(run(embed, folder), oracle.encode(["one", "two", "Q: three"]), atol=1e-4)


def test_reranking(reranker):
    folder, oracle = reranker
    ranked = run(lambda async_llm: async_llm.rerank("q", ["one", "two"]), folder)
    assert [document.index for document in ranked] == [hit["corpus_id"] for hit in oracle.rank("q", ["one", "two"])]


def test_closing_an_llm_fails_its_streams_and_frees_its_memory(tiny):
    with LLM(tiny, draft="none", max_batch=2) as llm:
        stream = llm.stream("a", LONG)
        weights = weakref.ref(llm.model.params.final_norm)
    with pytest.raises(GenerationError, match="closed"):
        list(stream)
    with pytest.raises(ModelError, match="closed"):
        llm.generate("a")
    llm.close()
    del stream
    gc.collect()
    assert weights() is None
