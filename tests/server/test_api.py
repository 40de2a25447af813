"""OpenAI's own client against a server process, on a real model. The library is the oracle."""

import json
import socket

import openai
import pytest
from click.testing import CliRunner

from jaxinfer import LLM, SamplingParams
from jaxinfer.cli.main import main
from tests.checkpoints import SMOLLM
from tests.server.running import KEY, Server, wait_until

ASKED = [{"role": "user", "content": "Name three rivers, and say where each is."}]
CHAT = {"model": "m", "messages": ASKED, "max_completion_tokens": 24, "temperature": 0}
ENDLESS = {"prompt": "Once", "max_tokens": 4000, "logit_bias": {"0": -100, "2": -100}, "speed_tier": "standard"}
OPTIONS = {"quant": "int8", "draft": "lookup", "max_batch": 2, "cache_tokens": 4096}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = [word for key, value in OPTIONS.items() for word in (f"--{key.replace('_', '-')}", value)]
    with Server(tmp_path_factory.mktemp("api"), "-m", SMOLLM, *options, "--max-queue", 2, "--max-body-mb", 0.1) as one:
        yield one
        assert one.metric("jaxinfer_compilations_total") == 0


@pytest.fixture(scope="module")
def llm():
    return LLM(SMOLLM, **OPTIONS)


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.9, "seed": 5, "top_p": 0.9}])
def test_a_chat_is_the_library_s_whole_or_streamed_at_either_tier(server, llm, sampling):
    expected = llm.chat(ASKED, SamplingParams(max_tokens=24, top_logprobs=2, **sampling))
    options = CHAT | sampling | {"logprobs": True, "top_logprobs": 2}
    whole = server.client.chat.completions.create(**options, extra_body={"speed_tier": "standard"})
    with server.client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        events = list(stream)
        streamed = stream.current_completion_snapshot
    for reply in (whole, streamed):
        choice, ranked = reply.choices[0], reply.choices[0].logprobs.content
        assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
        assert choice.finish_reason == expected.finish_reason
        assert [one.logprob for one in ranked] == expected.logprobs
        assert [[x.logprob for x in one.top_logprobs] for one in ranked] == [
            [*x.values()] for x in expected.top_logprobs
        ]
        assert b"".join(bytes(one.bytes) for one in ranked).decode().startswith(expected.text)
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
            len(expected.prompt_token_ids),
            len(ranked),
        )
    assert streamed.usage.prompt_tokens_details.cached_tokens == 32
    assert sum(event.type == "content.delta" for event in events) > 1


def test_the_standard_tier_verifies_no_guess(server):
    def steps(tier):
        before = server.metric("jaxinfer_steps_total")
        server.client.completions.create(model="m", prompt="a b c " * 9, temperature=0, extra_body={"speed_tier": tier})
        return server.metric("jaxinfer_steps_total") - before

    assert steps("ultrafast") < steps("standard") == 15


def test_choices_differ_repeat_with_a_seed_and_count_their_prompt_once(server):
    options = CHAT | {
        "messages": [{"role": "user", "content": "Make up a name. " * 9}],
        "n": 3,
        "seed": -1,
        "temperature": 1,
    }
    whole, texts = server.client.chat.completions.create(**options), [""] * 3
    for chunk in server.client.chat.completions.create(**options, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert [choice.message.content for choice in whole.choices] == texts
    assert len(set(texts)) == 3
    assert whole.usage.prompt_tokens_details.cached_tokens <= 16 < whole.usage.prompt_tokens < 100


def test_parts_stops_and_biases(server, llm):
    def reply(**options):
        return server.client.chat.completions.create(**CHAT | options).choices[0]

    text, parts = reply().message.content, [{"type": "text", "text": ASKED[0]["content"]}]
    assert reply(messages=[{"role": "user", "content": parts}], user="someone", store=False).message.content == text
    cut = reply(stop=text[20:27])
    assert (cut.message.content, cut.finish_reason) == (text[: text.index(text[20:27])], "stop")
    assert reply(logit_bias={str(llm.tokenizer.encode(" yes")[0]): 100}).message.content == " yes" * 24


def test_completions_echo_and_score_a_batch(server, llm):
    prompts = ["Le café 🙂 is", "Two plus two"]
    expected = llm.generate(prompts, SamplingParams(max_tokens=4, prompt_logprobs=True))
    options = {"model": "m", "temperature": 0, "echo": True, "logprobs": 1}
    reply = server.client.completions.create(prompt=prompts, max_tokens=4, **options)
    for choice, prompt, one in zip(reply.choices, prompts, expected, strict=True):
        scores = choice.logprobs
        assert choice.text == prompt + one.text
        assert scores.token_logprobs == [None, *one.prompt_logprobs, *one.logprobs]
        assert max(scores.top_logprobs[-1].values()) == scores.token_logprobs[-1]
        for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
            assert token.startswith("bytes:") or choice.text.startswith(token, offset)
    scored = server.client.completions.create(prompt=expected[1].prompt_token_ids, max_tokens=0, **options)
    assert (scored.choices[0].text, scored.usage.completion_tokens) == (prompts[1], 0)
    assert scored.choices[0].logprobs.token_logprobs[1:] == expected[1].prompt_logprobs
    chunks = server.client.completions.create(prompt=prompts[0], max_tokens=4, stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply.choices[0].text


def test_the_key_guards_all_but_health(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("m").id] == ["m"]
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").chat.completions.create(**CHAT)
    statuses = [server.http.get(path, headers={"Authorization": ""}).status_code for path in ("/health", "/metrics")]
    assert statuses == [200, 401]
    assert server.url.startswith("http://127.0.0.1:")


STRICT = [{"type": "function", "function": {"name": "f", "strict": True}}]
PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"model": "other"}, 404, "this server has 'm'"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format.type = 'json_object' is not supported"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"tools": STRICT}, 400, "tools[0].function.strict"),
        ({"reasoning_effort": "high"}, 400, "reasoning_effort is not supported"),
        ({"messages": PICTURE}, 400, "messages[0].content[0].type"),
        ({"messages": None}, 400, "messages is required"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "Unicode"),
        ({"messages": [{"role": "user", "content": "a " * 5000}]}, 400, "the cache holds 4096"),
        ({"messages": [{"role": "user", "content": "a " * 60_000}]}, 413, "100000 bytes"),
        ({"metadata": json.loads("[" * 70 + "]" * 70)}, 400, "deeper than 64"),
        ({"temperature": float("nan")}, 400, "temperature must be"),
        ({"logit_bias": {"49152": 1}}, 400, "outside the vocabulary"),
        ({"chat_template_kwargs": {"messages": []}}, 400, "messages cannot be set"),
        ({"speed_tier": "warp"}, 400, "'ultrafast' or 'standard'"),
        ({"n": 10**9}, 400, "the limit is 4"),
    ],
)
def test_a_refusal_names_its_cause(server, change, status, message):
    headers = {"Content-Type": "application/json"}
    response = server.http.post("/v1/chat/completions", content=json.dumps(CHAT | change), headers=headers)
    assert response.status_code == status
    assert message in response.json()["error"]["message"]


def test_bodies_that_are_no_request(server):
    for content, kind, status in [
        ("{", "application/json", 400),
        ("[" * 90_000, "application/json", 400),
        (iter([b" " * 60_000] * 2), "application/json", 413),  # chunked, so it states no length
        ('{"prompt": "a"}', "text/plain", 415),
    ]:
        response = server.http.post("/v1/completions", content=content, headers={"Content-Type": kind})
        assert (response.status_code, set(response.json()["error"])) == (status, {"message", "type", "param", "code"})
    assert "Not Found" in server.http.post("/v1/embeddings").json()["error"]["message"]


def test_a_full_queue_answers_429_and_clients_that_leave_free_it(server):
    left = server.metric("jaxinfer_requests_total", "499")
    connections = [server.abandonable(ENDLESS | {"stream": stream}) for stream in (True, False)]
    server.wait_for_sequences(2, 0)
    connections += [server.abandonable(ENDLESS | {"stream": stream}) for stream in (True, False)]
    server.wait_for_sequences(2, 2)
    with pytest.raises(openai.RateLimitError):
        server.client.chat.completions.create(**CHAT)
    for leaving, remaining in ((connections[2:], 2), (connections[:2], 0)):
        for connection in leaving:
            connection.close()
        server.wait_for_sequences(remaining, 0)

    in_prefill = server.abandonable({"prompt": [7] * 4000})
    wait_until(lambda: server.metric("jaxinfer_pages", "held"))
    in_prefill.close()
    wait_until(lambda: server.metric("jaxinfer_pages", "held") == 0)
    assert server.metric("jaxinfer_pages", "free") > 30
    assert server.metric("jaxinfer_requests_total", "499") == left + 5


def test_bench_loads_a_server(server):
    options = "--load", "conversations", "--users", "2", "--context", "150", "--url", server.url, "-m", SMOLLM, "--json"
    report = json.loads(CliRunner(env={"JAXINFER_API_KEY": KEY}).invoke(main, ["bench", *options]).stdout)
    cold, held = report["results"]
    assert "route native-" in report["runner"]
    assert (cold["requests"], held["requests"]) == (2, 8)
    assert cold["cached_share"] < 0.2 < 0.7 < held["cached_share"]


def test_a_port_in_use_is_named_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = CliRunner().invoke(main, ["serve", "-m", "./absent", "--port", str(taken.getsockname()[1])])
    assert (result.exit_code, "already in use" in result.stderr) == (1, True)
