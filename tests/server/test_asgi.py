"""The app that `build_app` gives."""

import threading

import pytest
from starlette.testclient import TestClient

from jaxinfer import LLM, JaxinferError, SamplingParams, ServerOptions, build_app
from jaxinfer.engine.warm_up import BackgroundWarmUp


def test_it_is_ready_keeps_other_names_out_and_stops_with_its_lifespan(tiny, monkeypatch, compilations):
    monkeypatch.setattr(BackgroundWarmUp, "_compile", lambda *_: None)  # so that only the first programs are there
    monkeypatch.setattr("sys.setswitchinterval", lambda _: None)
    llm = LLM(tiny, draft="none", max_batch=1)
    threads_before = set(threading.enumerate())
    with TestClient(build_app({"m": llm}, ServerOptions(temperature=0)), "http://localhost") as client:
        compilations.clear()
        body = {"prompt": "a", "max_tokens": 5}
        text = client.post("/v1/completions", json=body).json()["choices"][0]["text"]
        assert not compilations
        assert client.post("/v1/completions", json=body, headers={"Host": "example.com"}).status_code == 400
    assert not {thread.name for thread in set(threading.enumerate()) - threads_before} & {"jaxinfer-engine"}
    assert text == llm.generate("a", SamplingParams(max_tokens=5))[0].text


@pytest.mark.parametrize("keys", ["secret", [""], [None]])
def test_keys_that_would_let_anyone_in_are_refused(keys):
    with pytest.raises(JaxinferError, match="api_keys must be a list"):
        ServerOptions(api_keys=keys)
