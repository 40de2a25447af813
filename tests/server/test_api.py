"""OpenAI's own client against a server process, on a real model. The library is the oracle."""

import json
import re
import socket

import anthropic
import openai
import pytest
from click.testing import CliRunner
from pydantic import BaseModel, Field
from transformers import AutoTokenizer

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
    with Server(
        tmp_path_factory.mktemp("api"), "-m", SMOLLM, *options, "--max-queue", 2, "--max-body-mb", 0.1
    ) as running:
        yield running
        assert running.metric("jaxinfer_compilations_total") == 0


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
        choice = reply.choices[0]
        ranked = reply.choices[0].logprobs.content
        assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
        assert choice.finish_reason == expected.finish_reason
        assert [token.logprob for token in ranked] == expected.logprobs
        assert [[x.logprob for x in token.top_logprobs] for token in ranked] == [
            [*x.values()] for x in expected.top_logprobs
        ]
        assert b"".join(bytes(token.bytes) for token in ranked).decode().startswith(expected.text)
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
    whole = server.client.chat.completions.create(**options)
    texts = [""] * 3
    for chunk in server.client.chat.completions.create(**options, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert [choice.message.content for choice in whole.choices] == texts
    assert len(set(texts)) == 3
    assert whole.usage.prompt_tokens_details.cached_tokens <= 16 < whole.usage.prompt_tokens < 100


def test_parts_stops_and_biases(server, llm):
    def reply(**options):
        return server.client.chat.completions.create(**CHAT | options).choices[0]

    text = reply().message.content
    parts = [{"type": "text", "text": ASKED[0]["content"]}]
    assert reply(messages=[{"role": "user", "content": parts}], user="someone", store=False).message.content == text
    cut = reply(stop=text[20:27])
    assert (cut.message.content, cut.finish_reason) == (text[: text.index(text[20:27])], "stop")
    assert reply(logit_bias={str(llm.tokenizer.encode(" yes")[0]): 100}).message.content == " yes" * 24


def test_completions_echo_and_score_a_batch(server, llm):
    prompts = ["Le café 🙂 is", "Two plus two"]
    expected = llm.generate(prompts, SamplingParams(max_tokens=4, prompt_logprobs=True))
    options = {"model": "m", "temperature": 0, "echo": True, "logprobs": 1}
    reply = server.client.completions.create(prompt=prompts, max_tokens=4, **options)
    for choice, prompt, completion in zip(reply.choices, prompts, expected, strict=True):
        scores = choice.logprobs
        assert choice.text == prompt + completion.text
        assert scores.token_logprobs == [None, *completion.prompt_logprobs, *completion.logprobs]
        assert max(scores.top_logprobs[-1].values()) == scores.token_logprobs[-1]
        for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
            assert token.startswith("bytes:") or choice.text.startswith(token, offset)
    scored = server.client.completions.create(prompt=expected[1].prompt_token_ids, max_tokens=0, **options)
    assert (scored.choices[0].text, scored.usage.completion_tokens) == (prompts[1], 0)
    assert scored.choices[0].logprobs.token_logprobs[1:] == expected[1].prompt_logprobs
    chunks = server.client.completions.create(prompt=prompts[0], max_tokens=4, stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply.choices[0].text


class Yes(BaseModel):
    is_long: bool


class River(BaseModel):
    name: str = Field(max_length=12)
    is_long: bool


def test_every_way_to_ask_for_structure(server, llm):
    chat = server.client.chat.completions
    options = CHAT | {"max_completion_tokens": 60}
    typed = chat.parse(**options, response_format=River).choices[0].message
    schema = River.model_json_schema() | {"additionalProperties": False}
    assert typed.content == llm.chat(ASKED, SamplingParams(json_schema=schema)).text
    assert (
        server.client.responses.parse(model="m", input=ASKED, temperature=0, text_format=River).output_parsed
        == typed.parsed
    )
    messages = anthropic.Anthropic(base_url=server.root, api_key=KEY).messages
    assert messages.parse(model="m", messages=ASKED, max_tokens=200, output_format=Yes).parsed_output.is_long in (
        True,
        False,
    )

    def text(**structured):
        return chat.create(**options, extra_body={"structured_outputs": structured}).choices[0].message.content

    assert text(json=json.dumps(schema)) == typed.content
    assert text(choice=["Nile", "Thames"]) in ("Nile", "Thames")
    assert text(regex=r"\d{3}").isdecimal()
    assert text(grammar='root ::= "The " ("Po" | "Ob")') in ("The Po", "The Ob")
    assert chat.create(**options, response_format={"type": "json_object"}).choices[0].message.content.startswith("{")

    tools = [openai.pydantic_function_tool(schema) for schema in (Yes, River)]
    for choice, names in [
        ("required", ("Yes", "River")),
        ({"type": "function", "function": {"name": "River"}}, ("River",)),
    ]:
        with chat.stream(**options, tools=tools, tool_choice=choice, parallel_tool_calls=False) as stream:
            (call,) = stream.get_final_completion().choices[0].message.tool_calls
        assert type(call.function.parsed_arguments).__name__ in names


def test_vllm_s_fields_and_unknown_ones(server, llm):
    def reply(**fields):
        return server.client.chat.completions.create(**CHAT, extra_body=fields).choices[0].message.content

    off = {"top_k": -1, "use_beam_search": False, "length_penalty": 1.0, "best_of": 1, "colour\n": "red"}
    assert reply(**off) == reply(**off, top_p=0, temperature=1) == reply()
    assert server.log.count("unknown field 'colour\\n'") == 1

    begun = [*ASKED, {"role": "assistant", "content": "The Nile"}]
    expected = llm.chat(begun, SamplingParams(max_tokens=24), continue_final_message=True)
    assert reply(messages=begun, continue_final_message=True, add_generation_prompt=False) == expected.text
    messages = anthropic.Anthropic(base_url=server.root, api_key=KEY).messages
    prefilled = messages.create(model="m", messages=begun, max_tokens=24, extra_body={"temperature": 0})
    assert (prefilled.content[0].text, expected.text[0]) == (expected.text, " ")


def test_tokenize_and_detokenize(server):
    theirs = AutoTokenizer.from_pretrained(SMOLLM)
    begun = [*ASKED, {"role": "assistant", "content": "The Nile"}]
    for options in (
        {"add_generation_prompt": True},
        {"add_generation_prompt": False},
        {"continue_final_message": True},
    ):
        ids = server.http.post("/tokenize", json={"messages": begun, **options}).json()["tokens"]
        written = theirs.apply_chat_template(begun, tokenize=False, **options)
        assert ids == theirs.encode(written)
        assert server.http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": written}
    counted = server.http.post("/tokenize", json={"prompt": "Two words", "return_token_strs": True}).json()
    assert counted == {
        "count": 2,
        "max_model_len": 4096,
        "tokens": theirs.encode("Two words"),
        "token_strs": ["Two", " words"],
    }
    assert "outside the vocabulary" in server.http.post("/detokenize", json={"tokens": [-1]}).text


def test_the_log_names_what_compiles_and_each_request_but_no_prompt(server):
    server.client.completions.create(model="m", prompt="a secret prompt", max_tokens=2, extra_body={"min_tokens": 2})
    wait_until(
        lambda: re.search(r"POST /v1/completions 200 in .* s: 3 prompt tokens, 0 cached, 2 generated\n", server.log)
    )
    assert "and decoding for a batch of 2" in server.log
    assert "secret" not in server.log


def test_the_key_guards_all_but_health(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("m").id] == ["m"]
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").chat.completions.create(**CHAT)
    statuses = [server.http.get(path, headers={"Authorization": ""}).status_code for path in ("/health", "/metrics")]
    assert statuses == [200, 401]
    assert server.url.startswith("http://127.0.0.1:")


UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
STRICT = [{"type": "function", "function": {"name": "f", "strict": True, "parameters": UNIQUE}}]
PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"model": "other"}, 404, "this server has 'm'"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": UNIQUE}}}, 400, "uniqueItems"),
        ({"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}}, 400, "in two ways"),
        ({"tool_choice": "required"}, 400, "there are no tools"),
        ({"tools": STRICT}, 400, "the parameters of f cannot be enforced"),
        ({"tools": STRICT, "tool_choice": {"type": "function", "function": {"name": "g"}}}, 400, "not among the tools"),
        ({"reasoning_effort": "vast"}, 400, "reasoning_effort must be one of"),
        ({"use_beam_search": True}, 400, "use_beam_search is not supported"),
        ({"guided_json": {}}, 400, "use structured_outputs"),
        ({"messages": PICTURE}, 400, "a part of type 'image_url', which is not supported"),
        ({"messages": None}, 400, "messages is required"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "Unicode"),
        ({"messages": [{"role": "user", "content": "a " * 5000}]}, 400, "the cache holds 4096"),
        ({"messages": [{"role": "user", "content": "a " * 60_000}]}, 413, "100000 bytes"),
        ({"metadata": json.loads("[" * 70 + "]" * 70)}, 400, "deeper than 64"),
        ({"structured_outputs": {"regex": "\ud800"}}, 400, "Unicode"),
        ({"structured_outputs": {"json": '{"items": ' * 600 + "{}" + "}" * 600}}, 400, "cannot be enforced"),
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
    assert "Not Found" in server.http.post("/v1/moderations").json()["error"]["message"]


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
