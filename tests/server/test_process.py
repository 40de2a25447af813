"""The server over its whole life, on a tiny model."""

import json
import random
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx2
import numpy as np
import openai
import pytest

from jaxinfer import LLM, SamplingParams
from tests.checkpoints import edit_tensors
from tests.server.running import KEY, Server, wait_until


def test_sigterm_drains_and_a_restart_resumes_from_disk(tiny, tmp_path):
    options = "-m", tiny, "--draft", "none", "--max-batch", 1, "--cache-dir", tmp_path / "kept"
    asked = {"model": "m", "prompt": "a long enough prompt " * 3, "max_tokens": 250, "temperature": 0}
    with Server(tmp_path, *options) as server:
        chunks = server.client.completions.create(**asked, n=20, stream=True)
        server.process.terminate()
        texts = [chunk.choices[0].text for chunk in chunks if chunk.choices[0].index == 19]
        server.process.wait(60)
        with pytest.raises(httpx2.TransportError):
            server.http.get("/health")

    with Server(tmp_path, *options, "--drain-seconds", 0) as server:
        reply = server.client.completions.create(**asked)
        assert (reply.choices[0].text, reply.usage.prompt_tokens_details.cached_tokens) == ("".join(texts), 48)
        assert server.metric("jaxinfer_compilations_total") == 0
        flood = {"messages": [{"role": "user", "content": "x"}], "logprobs": True, "top_logprobs": 20, "stream": True}
        stalled = server.abandonable(flood | {"n": 80, "max_tokens": 250}, "/v1/chat/completions")
        wait_until(lambda: server.metric("jaxinfer_sequences", "waiting"))
        assert server.client.completions.create(**asked).choices[0].text == reply.choices[0].text
        assert server.metric("jaxinfer_sequences", "waiting") > 40  # they wait for their reader
        stalled.close()
        wait_until(lambda: server.metric("jaxinfer_requests_total", "499") == 1)
        server.wait_for_sequences(0, 0)

        half_sent = socket.create_connection(server.root.removeprefix("http://").split(":"))
        headers = f"Host: localhost\r\nx-api-key: {KEY}\r\nContent-Type: application/json\r\nContent-Length: 99"
        half_sent.sendall(f"POST /v1/messages HTTP/1.1\r\n{headers}\r\n\r\n{{".encode())
        chunks = server.client.completions.create(**asked, n=250, stream=True)
        server.process.terminate()
        with half_sent, half_sent.makefile() as answer:
            status, *_, body = answer.read().splitlines()
        assert "503" in status and json.loads(body)["error"]["type"] == "api_error"
        with pytest.raises(openai.APIError, match="shutting down"):
            list(chunks)
        server.process.wait(60)


@pytest.mark.parametrize(
    ("draft", "requests"),
    [("lookup", 400), *(pytest.param(draft, 2000, marks=pytest.mark.slow) for draft in ("lookup", "itself"))],
)
def test_mixed_requests_on_too_small_a_pool(editable, tmp_path, draft, requests):
    edit_tensors(editable, lambda tensors: tensors["model.embed_tokens.weight"][0].fill(np.nan))
    rng = random.Random(0)
    starts = [[rng.randrange(2, 258) for _ in range(70)] for _ in range(6)]
    prompts = [[*rng.choice(starts)[: rng.randrange(70)], rng.randrange(2, 258)] for _ in range(60)]
    sampling = [{"max_tokens": rng.choice([1, 4, 8, 60]), "temperature": n % 2, "seed": n} for n in range(len(prompts))]
    params = [SamplingParams(**settings, logit_bias={0: -100}) for settings in sampling]
    expected = LLM(editable, draft="none", max_batch=1, prefix_cache=False).generate(prompts, params)

    def one_request(number):
        rng = random.Random(number)
        which = rng.randrange(len(prompts))
        body = {"prompt": prompts[which], "logit_bias": {"0": -100}, **sampling[which]}
        body |= {"logprobs": 1, "speed_tier": rng.choice(["ultrafast", "standard"])}
        kind = rng.choice(["whole"] * 4 + ["stream"] * 3 + ["leaves", "bad", "breaks"])
        if kind == "leaves":
            connection = server.abandonable(body | {"stream": number % 4 > 0, "max_tokens": 100, "n": 2})
            if number % 2:
                connection.getresponse().read(1)
            connection.close()
        elif kind == "bad":
            change = rng.choice(
                [{"prompt": [999]}, {"top_p": 2}, {"suffix": "x"}, {"prompt": [5] * 400}, {"prompt": []}]
            )
            assert server.http.post("/v1/completions", json=body | change).status_code == 400
        elif kind == "breaks":
            response = server.http.post("/v1/completions", json=body | {"prompt": [*prompts[which], 0]})
            assert (response.status_code, "NaN" in response.text) == (500, True)
        else:
            text = server.http.post("/v1/completions", json=body | {"stream": kind == "stream"}).text
            events = [line.removeprefix("data: ") for line in text.split("\n\n") if "{" in line]
            choices = [json.loads(event)["choices"][0] for event in events]
            assert "".join(choice["text"] for choice in choices) == expected[which].text
            assert [x for choice in choices for x in choice["logprobs"]["token_logprobs"]] == expected[which].logprobs
        return kind

    options = ["--draft", editable if draft == "itself" else draft, "--max-batch", 4, "--cache-tokens", 160]
    options += ["--cache-dir", tmp_path, "--cache-dir-gb", 0.002]
    kinds = Counter()
    memory = []
    with Server(tmp_path, "-m", editable, *options) as server, ThreadPoolExecutor(12) as clients:
        for start in range(0, requests, requests // 4):
            kinds.update(clients.map(one_request, range(start, start + requests // 4)))
            server.wait_for_sequences(0, 0)
            server.wait_until_idle()
            memory.append(server.metric("process_resident_memory_bytes"))
        wait_until(lambda: server.metric("jaxinfer_pages", "free") + server.metric("jaxinfer_pages", "idle") == 10)
        assert server.metric("jaxinfer_compilations_total") == 0
        assert server.metric("jaxinfer_preemptions_total") > requests / 200
        print(kinds, [round(size / 1e6) for size in memory], server.metric("jaxinfer_preemptions_total"))
    assert min(kinds.values()) > requests / 20
    assert memory[-1] - memory[0] < 10e6
