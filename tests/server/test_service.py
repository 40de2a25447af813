"""The server in this process, where a test can hold up its threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

from starlette.testclient import TestClient

from jaxinfer import LLM, SamplingParams
from jaxinfer.server.access import Access
from jaxinfer.server.app import Service, create_app
from jaxinfer.server.limits import ServerLimits
from jaxinfer.text.constraint import Vocabulary
from tests.adapters import random_lora


def test_grammars_that_are_slow_to_compile_hold_up_no_other_request(tiny, monkeypatch):
    slow_requests = 40
    compile_matcher = Vocabulary.matcher
    all_compiling = threading.Barrier(slow_requests + 1)
    may_finish = threading.Event()

    def slowly(vocabulary, builder, expression):
        if "slow" in builder.finish(expression):
            all_compiling.wait(60)
            assert may_finish.wait(60)
        return compile_matcher(vocabulary, builder, expression)

    monkeypatch.setattr(Vocabulary, "matcher", slowly)
    service = Service({"m": LLM(tiny, draft="none", max_batch=1)}, ServerLimits(10_000, 64, 1, 320, 0), {})
    with TestClient(create_app(service, Access())) as client, ThreadPoolExecutor(slow_requests) as threads:

        def text(word):
            body = {"prompt": "x", "structured_outputs": {"choice": [word]}}
            return client.post("/v1/completions", json=body).json()["choices"][0]["text"]

        waiting = threads.map(text, ["slow"] * slow_requests)
        all_compiling.wait(60)
        assert text("quick") == "quick"
        may_finish.set()
        assert set(waiting) == {"slow"}
    service.stop()


def test_a_request_s_model_chooses_its_adapter(tiny, model):
    llm = LLM(tiny, draft="none", max_batch=1, loras={"tuned": random_lora(model, 0)})
    expected = [llm.generate("x", SamplingParams(max_tokens=9, lora=adapter))[0].text for adapter in ("tuned", None)]
    service = Service({"m": llm}, ServerLimits(10_000, 64, 1, 320, 0), {"temperature": 0})
    with TestClient(create_app(service, Access())) as client:
        cards = client.get("/v1/models").json()["data"]
        assert [(card["id"], card.get("parent")) for card in cards] == [("m", None), ("tuned", "m")]
        *replies, unknown = (
            client.post("/v1/completions", json={"model": name, "prompt": "x", "max_tokens": 9})
            for name in ("tuned", "m", "other")
        )
        assert [reply.json()["choices"][0]["text"] for reply in replies] == expected != expected[::-1]
        assert [reply.json()["model"] for reply in replies] == ["tuned", "m"]
        assert unknown.status_code == 404 and "'m', 'tuned'" in unknown.text
    service.stop()
