"""OpenAI's batch format, read back with OpenAI's own types."""

from pathlib import Path

import numpy as np
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from jaxinfer import SamplingParams
from tests.batch.tables import read_lines, write_lines

MESSAGES = [{"role": "user", "content": "Hi"}]


def line(custom_id, url, **body):
    return {"custom_id": custom_id, "method": "POST", "url": f"/v1/{url}", "body": {"model": "m", **body}}


def test_each_line_gets_the_server_s_response_or_its_error(batch, llm):
    lines = [
        line("chat", "chat/completions", messages=MESSAGES, temperature=0, logprobs=True),
        line("text", "completions", prompt="a", n=2, max_tokens=3),
        line("model", "chat/completions", messages=MESSAGES, model="other"),
        line("field", "chat/completions", messages=MESSAGES, top_p=2),
        line("url", "images"),
        {"prompt": "a"},
    ]
    write_lines("in.jsonl", lines)
    for output in ("out.jsonl", "again.jsonl"):
        assert batch("in.jsonl", "-o", output, "--name", "m", "--max-tokens", 4).exit_code == 1
    assert Path("out.jsonl").read_bytes() == Path("again.jsonl").read_bytes()
    written = read_lines("out.jsonl")
    assert all([*row] == ["id", "custom_id", "response", "error"] for row in written)
    assert [row["custom_id"] for row in written] == [row.get("custom_id") for row in lines]
    assert [row["response"]["status_code"] for row in written] == [200, 200, 404, 400, 400, 400]
    assert [bool(row["error"]) for row in written] == [False] * 2 + [True] * 4

    [choice] = ChatCompletion.model_validate(written[0]["response"]["body"]).choices
    expected = llm.chat(MESSAGES, SamplingParams(max_tokens=4))
    assert choice.message.content == expected.content
    assert [token.logprob for token in choice.logprobs.content] == expected.logprobs
    completion = Completion.model_validate(written[1]["response"]["body"])
    assert completion.usage.completion_tokens == 6 and completion.choices[0].text != completion.choices[1].text


def test_embeddings(batch, embedder):
    folder, oracle = embedder
    write_lines("in.jsonl", [line("a", "embeddings", input=["one", "two"]), line("b", "embeddings", input="three")])
    assert batch("in.jsonl", "-o", "out.jsonl", "--name", "m", model=folder).exit_code == 0
    responses = [CreateEmbeddingResponse.model_validate(row["response"]["body"]) for row in read_lines("out.jsonl")]
    vectors = [item.embedding for response in responses for item in response.data]
    np.testing.assert_allclose(vectors, oracle.encode(["one", "two", "three"]), atol=1e-4)
