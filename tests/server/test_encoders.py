"""One server with a chat model, an embedding model and a reranker, through real clients."""

import asyncio
import json

import cohere
import numpy as np
import openai
import pytest
from langchain_openai import OpenAIEmbeddings

from jaxinfer import LLM
from jaxinfer.engine.async_encoder import AsyncEncoder
from jaxinfer.engine.encoder_runner import EncoderRunner
from tests.encoders import TEXTS
from tests.server.running import KEY, Server, wait_until


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny, embedder, reranker):
    options = "--draft", "none", "--max-batch", 1, "--cache-tokens", 320
    with Server(tmp_path_factory.mktemp("server"), tiny, embedder[0], reranker[0], *options) as server:
        yield server


def vectors(response):
    return np.array([item.embedding for item in response.data], np.float32)


def test_openai_s_client_gets_the_library_s_vectors(server, embedder):
    folder, oracle = embedder
    llm = LLM(folder)

    def create(texts, **options):
        return server.client.embeddings.create(model=str(folder), input=texts, **options)

    ids = oracle.tokenizer(TEXTS)["input_ids"]
    for response in (create(TEXTS), create(TEXTS, encoding_format="float"), create(ids)):  # the default is base64
        np.testing.assert_array_equal(vectors(response), llm.embed(TEXTS))
        assert response.usage.prompt_tokens == sum(map(len, ids))
    np.testing.assert_array_equal(vectors(create(ids[1], dimensions=7)), llm.embed(TEXTS[1], dimensions=7))
    as_document = create("fox", extra_body={"input_type": "search_document"})
    np.testing.assert_array_equal(vectors(as_document), llm.embed("P: fox"))
    np.testing.assert_array_equal(vectors(create("foxes", extra_body={"truncate_prompt_tokens": 5})), llm.embed("fox"))
    with pytest.raises(openai.BadRequestError, match=r"text 1: .* the model takes 600"):
        create(["a", "b" * 999])
    assert create("b" * 999, extra_body={"truncate": True}).usage.total_tokens == 600


def test_langchain_s_vectors_and_another_tokenizer_s_ids(server, embedder):
    folder, oracle = embedder
    client = OpenAIEmbeddings(model=str(folder), base_url=server.url, api_key=KEY, check_embedding_ctx_length=False)
    np.testing.assert_allclose(client.embed_documents(TEXTS), oracle.encode(TEXTS), atol=1e-5)
    for ids in ([40, 41], [90_000]):
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            server.client.embeddings.create(model=str(folder), input=ids)


def test_cohere_s_clients_and_jina_s_request(server, reranker):
    folder, oracle = reranker
    documents = [text for text in TEXTS[:5] if text]
    expected = oracle.rank("fox", documents, top_k=3)
    request = {"model": str(folder), "query": "fox", "top_n": 3}
    settings = {"base_url": server.root, "httpx_client": None}
    as_objects = [{"text": text} for text in documents]
    first = cohere.Client(KEY, **settings).rerank(**request, documents=as_objects, return_documents=True)
    second = cohere.ClientV2(KEY, **settings).rerank(**request, documents=documents, max_tokens_per_doc=4000)
    jina = server.http.post("/v1/rerank", json=request | {"documents": documents}).json()
    for results in (first.dict()["results"], second.dict()["results"], jina["results"]):
        assert [result["index"] for result in results] == [hit["corpus_id"] for hit in expected]
        scores = [result["relevance_score"] for result in results]
        np.testing.assert_allclose(scores, [hit["score"] for hit in expected], atol=1e-5)
    assert first.results[0].document.text == documents[first.results[0].index]
    assert server.http.post("/v1/rerank", json={"query": "a", "documents": []}).json()["results"] == []


def test_the_wrong_kind_of_model_gets_the_right_one_s_name(server, embedder, reranker):
    embedder_name = str(embedder[0])
    with pytest.raises(openai.BadRequestError, match=f"is a generative model.*{embedder_name}"):
        server.client.embeddings.create(model="m", input="a")
    with pytest.raises(openai.BadRequestError, match=r"is an embedding model, for /v1/embeddings.*give the model 'm'"):
        server.client.completions.create(model=embedder_name, prompt="a")
    refusal = server.http.post("/rerank", json={"model": embedder_name, "query": "a", "documents": ["b"]})
    assert str(reranker[0]) in refusal.json()["error"]["message"]
    assert [model.task for model in server.client.models.list()] == ["generate", "embed", "rerank"]


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/rerank", "/v2/rerank"])
def test_the_routes_need_the_key(server, path):
    assert server.http.post(path, json={}, headers={"Authorization": ""}).status_code == 401


@pytest.mark.parametrize(
    "fields",
    [
        {"input": []},
        {"input": ["a"] * 2049},
        {"input": [{"text": "secret"}]},
        {"normalize": False},
        {"dimension": 4},
        {"dimensions": 0},
    ],
)
def test_a_bad_field_is_named(server, fields):
    response = server.http.post("/v1/embeddings", json={"input": "a"} | fields)
    assert response.status_code == 400
    assert next(iter(fields)) in response.text or "expected a text" in response.text
    assert "secret" not in server.log


def test_a_chat_and_a_query_are_served_during_indexing_and_a_client_that_leaves_is_dropped(server):
    encoded = server.metric("jaxinfer_tokens_total", "encoded")
    connections = [server.abandonable({"input": [[0, *[7] * 500, 2]] * 2048}, "/v1/embeddings") for _ in range(8)]
    wait_until(lambda: server.metric("jaxinfer_encoder_requests") == len(connections))
    assert server.client.completions.create(model="m", prompt="a", max_tokens=20).usage.completion_tokens == 20
    query = server.http.post("/v1/embeddings", json={"input": "a"}).json()
    assert server.metric("jaxinfer_tokens_total", "encoded") == encoded + query["usage"]["total_tokens"]
    for connection in connections:
        connection.close()
    wait_until(lambda: server.metric("jaxinfer_requests_total", "499") == len(connections))
    assert server.metric("jaxinfer_encoder_requests") == 0


def test_requests_share_passes_and_take_turns(embedder, monkeypatch):
    llm = LLM(embedder[0])
    runner = EncoderRunner(llm.encoder)
    passes = []
    run = runner.run
    monkeypatch.setattr(runner, "run", lambda inputs: passes.append(len(inputs)) or run(inputs))
    requests = [[TEXTS[-1][:98]] * 50, [TEXTS[-1]] * 3, ["a"], ["b"], [TEXTS[-1][:98]] * 50]

    async def submit_all():
        encoder = AsyncEncoder(runner)
        *kept, cancelled = (encoder.submit(runner.text_inputs(texts, "", None)) for texts in requests)
        await kept[3]
        assert sum(passes) < 20
        cancelled.cancel()
        return await asyncio.gather(*kept)

    for texts, results in zip(requests, asyncio.run(submit_all()), strict=False):
        np.testing.assert_array_equal(results, llm.embed(texts))
    assert len(passes) < sum(passes) < 70


def test_a_server_with_no_generative_model(tmp_path, embedder):
    with Server(tmp_path, embedder[0], "--quant", "int8") as server:
        assert len(server.client.embeddings.create(model="m", input="a").data[0].embedding) == 40
        assert server.client.models.retrieve("m").precision == "int8"
        assert server.http.get("/health").status_code == 200
        assert server.metric("jaxinfer_tokens_total", "encoded") == 3
        refusal = server.http.post("/v1/rerank", json={"query": "a", "documents": ["b"]})
        assert "needs a reranker, and this server has none" in json.dumps(refusal.json())
