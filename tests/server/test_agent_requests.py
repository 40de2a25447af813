"""Requests of the shapes that coding agents send, through each API's own client."""

import json
import logging
import time

import anthropic
import httpx2
import openai
import pytest
import tokenizers

from jaxinfer import LLM
from jaxinfer.server import generation
from tests.checkpoints import BYTE_TOKENS, write_byte_tokenizer, write_model
from tests.server.running import wait_until
from tests.server.steered import SteeredServer

# As Qwen3.5's does, it takes one system message and only some efforts.
TEMPLATE = """{# <tool_call> #}
{{- raise_exception('effort') if reasoning_effort is defined and reasoning_effort not in ('low', 'medium', 'xhigh') }}
{{- reasoning_effort }}{{ tools | tojson if tools }}
{%- for m in messages %}{{ raise_exception('system') if m.role == 'system' and not loop.first -}}
<s>{{ m.role }}: {{ m.content }}
{%- for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}
{%- endfor %}</s>{% endfor %}<s>"""
CONTEXT = 2048
INFILL_TOKENS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
ASKED = [{"role": "user", "content": "Paint it."}]
SCHEMA = {"type": "object", "properties": {"room": {"type": "string"}}}
RULES = "Be careful with every file. " * 12


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    write_model(folder, vocab_size=BYTE_TOKENS + len(INFILL_TOKENS), max_position_embeddings=CONTEXT)
    write_byte_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(INFILL_TOKENS)  # not special, as in Qwen's tokenizers
    tokenizer.save(str(folder / "tokenizer.json"))
    llm = LLM(folder, chat_template=TEMPLATE, draft="none", max_batch=1)
    with SteeredServer(llm, names=["m", "small"]).running() as server:
        yield server


@pytest.fixture
def server(running):
    running.script = lambda _: "Done."
    return running


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=server.url, api_key="unused", max_retries=0, _strict_response_validation=True)


@pytest.fixture
def messages(server):
    return anthropic.Anthropic(base_url=server.root, api_key="unused", max_retries=0, timeout=60).beta.messages


@pytest.fixture
def http(server):
    return httpx2.Client(base_url=server.root, trust_env=False, timeout=60)


def calling(name, **arguments):
    return lambda _: f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def function(name, **fields):
    return {"type": "function", "name": name, "parameters": SCHEMA, "strict": False, **fields}


def both_ways(client, **options):
    """The last output item of a whole response, and that of a streamed response."""
    whole = client.responses.create(model="m", **options)
    events = list(client.responses.create(model="m", stream=True, **options))
    items = [event.item for event in events if event.type.startswith("response.output_item")]
    assert len(items) == 2 and items[1] == events[-1].response.output[-1]
    return whole.output[-1], items[1]


NAMESPACE = {"type": "namespace", "name": "walls", "description": "About walls.", "tools": [function("paint")]}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "+"'}}


def test_a_call_in_a_namespace_comes_back_in_that_namespace(server, client):
    server.script = calling("walls__paint", room="hall")
    tools = [NAMESPACE, function("paint")]
    for call in both_ways(client, input=ASKED, tools=tools):
        assert (call.namespace, call.name, call.arguments) == ("walls", "paint", '{"room": "hall"}')
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Blue"}
    client.responses.create(model="m", input=[*ASKED, call, result], tools=tools)
    assert "About walls." in server.last_prompt
    assert 'walls__paint{"room": "hall"}</s><s>tool: Blue' in server.last_prompt
    with pytest.raises(openai.BadRequestError, match="both be named 'walls__paint'"):
        client.responses.create(model="m", input=ASKED, tools=[NAMESPACE, function("walls__paint")])


def test_a_custom_tool_gets_its_text(server, client):
    text = '*** "quoted"\nKöln'
    server.script = calling("patch", input=text)
    for call in both_ways(client, input=ASKED, tools=[PATCH]):
        assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", text)
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Applied"}
    client.responses.create(model="m", input=[*ASKED, call, result], tools=[PATCH])
    assert r"start: \"+\"" in server.last_prompt
    assert f"patch{json.dumps({'input': text}, ensure_ascii=False)}</s><s>tool: Applied" in server.last_prompt


def test_a_custom_tool_works_in_a_chat(server, client, http):
    server.script = calling("patch", input="+")
    asked = {"model": "m", "messages": ASKED, "tools": [{"type": "custom", "custom": {"name": "patch"}}]}
    message = client.chat.completions.create(**asked).choices[0].message
    assert message.tool_calls[0].custom.input == "+"
    assert (
        '"custom": {"name": "patch", "input": "+"}'
        in http.post("/chat/completions", json=asked | {"stream": True}).text
    )
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Applied"}
    client.chat.completions.create(**asked | {"messages": [*ASKED, message, result]})
    assert 'patch{"input": "+"}' in server.last_prompt


def test_a_custom_tool_s_regex_is_enforced(server, client):
    server.script = lambda _: None
    tool = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "up|down"}}
    choice = {"type": "custom", "name": "patch"}
    response = client.responses.create(model="m", input=ASKED, tools=[tool], tool_choice=choice, max_output_tokens=200)
    assert response.output[-1].input in ("up", "down")


@pytest.mark.parametrize(
    ("kind", "key", "arguments", "output"),
    [
        ("shell", "action", {"commands": ["ls"]}, [{"stdout": "listed", "stderr": "", "outcome": {"type": "timeout"}}]),
        ("local_shell", "action", {"command": ["ls"]}, "listed"),
        ("apply_patch", "operation", {"type": "create_file", "path": "a", "diff": "+a"}, "listed"),
    ],
)
def test_openai_s_client_side_tools_have_their_own_items(server, client, kind, key, arguments, output):
    server.script = calling(kind, **arguments)
    for call in both_ways(client, input=ASKED, tools=[{"type": kind}]):
        assert call.type == f"{kind}_call"
        assert getattr(call, key).model_dump().items() >= arguments.items()
    result = {"type": f"{kind}_call_output", "call_id": call.call_id, "output": output}
    client.responses.create(model="m", input=[*ASKED, call, result], tools=[{"type": kind}])
    assert "listed" in server.last_prompt.partition(f"assistant: {kind}{{")[2]


def test_a_tool_that_the_client_s_search_loads_leaves_the_prefix_alone(server, client):
    tools = [{"type": "tool_search", "execution": "client", "parameters": SCHEMA}]
    server.script = calling("tool_search", room="hall")
    search, _ = both_ways(client, input=ASKED, tools=tools)
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"room": "hall"})
    first_prompt = server.last_prompt

    server.script = calling("walls__paint", room="hall")
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [NAMESPACE]}
    loaded = client.responses.create(model="m", input=[*ASKED, search, found], tools=tools)
    assert '"name": "walls__paint"' in server.last_prompt.removeprefix(first_prompt).partition("<s>tool: ")[2]
    assert server.last_prompt.startswith(first_prompt)
    later = client.responses.create(model="m", input="Again.", tools=tools, previous_response_id=loaded.id)
    assert loaded.output[-1].namespace == later.output[-1].namespace == "walls"


def test_a_deferred_tool_is_described_where_it_is_referenced(server, messages):
    search = {"name": "FindBySearch", "input_schema": SCHEMA}
    deferred = {"name": "paint", "description": "Paints a room.", "input_schema": SCHEMA, "defer_loading": True}
    messages.create(model="m", max_tokens=99, messages=ASKED, tools=[deferred])
    assert "Paints a room." in server.last_prompt  # as nothing could load it
    messages.create(model="m", max_tokens=99, messages=ASKED, tools=[search, deferred | {"name": "placeholder"}])
    first_prompt = server.last_prompt

    call = {"type": "tool_use", "id": "a", "name": "FindBySearch", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "paint"}]}
    history = [*ASKED, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    server.script = calling("paint", room="hall")
    reply = messages.create(model="m", max_tokens=99, messages=history, tools=[search, deferred])
    assert server.last_prompt.startswith(first_prompt) and "Paints a room." in server.last_prompt
    assert reply.content[0].name == "paint"


def test_a_hosted_tool_is_left_out_unless_it_is_forced(server, client, messages, caplog):
    tools = [{"type": "file_search", "vector_store_ids": ["a"]}, function("paint")]
    for _ in range(2):
        client.responses.create(model="m", input=ASKED, tools=tools)
    assert "paint" in server.last_prompt and "search" not in server.last_prompt
    assert caplog.text.count("Leaving out the tool 'file_search'") == 1
    for forced in ({"tool_choice": {"type": "file_search"}}, {"tool_choice": "required", "tools": tools[:1]}):
        with pytest.raises(openai.BadRequestError, match="cannot provide"):
            client.responses.create(**{"model": "m", "input": ASKED, "tools": tools} | forced)
    with pytest.raises(openai.BadRequestError, match="'fucntion' is not supported"):
        client.responses.create(model="m", input=ASKED, tools=[function("paint", type="fucntion")])

    asked = {"model": "m", "max_tokens": 9, "messages": ASKED}
    asked["tools"] = [{"type": "web_search_20250305", "name": "web_search"}]
    assert messages.create(**asked).content[0].text == "Done."
    with pytest.raises(anthropic.BadRequestError, match="cannot provide"):
        messages.create(**asked, tool_choice={"type": "tool", "name": "web_search"})


def test_allowed_tools_limits_the_calls_and_not_the_prompt(server, client):
    server.script = lambda _: None
    tools = [function(name, parameters=None) for name in ("sand", "paint", "dry")]
    prompts = set()
    for name in ("paint", "dry"):
        choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": name}]}
        response = client.responses.create(
            model="m", input=ASKED, tools=tools, tool_choice=choice, parallel_tool_calls=False
        )
        assert response.output[-1].name == name
        prompts.add(server.last_prompt)
    assert len(prompts) == 1


def test_anthropic_s_hints_documents_and_client_side_tools_reach_the_model(server, messages):
    document = {
        "type": "document",
        "title": "Plan",
        "source": {"type": "text", "media_type": "text/plain", "data": "Blue."},
    }
    tools = [{"type": "bash_20250124", "name": "bash"}]
    tools.append({"name": "paint", "input_schema": SCHEMA, "input_examples": [{"room": "attic"}]})
    server.script = calling("bash", command="ls")
    reply = messages.create(model="m", max_tokens=99, messages=[{"role": "user", "content": [document]}], tools=tools)
    assert (reply.content[0].name, reply.content[0].input) == ("bash", {"command": "ls"})
    assert all(text in server.last_prompt for text in ("user: Plan\nBlue.", "attic", '"command": {"type": "string"}'))


def cached_share(messages, user_id, header="1"):
    system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={header};", RULES)]
    usage = messages.create(model="m", max_tokens=1, messages=ASKED, system=system, metadata={"user_id": user_id}).usage
    return usage.cache_read_input_tokens / (usage.cache_read_input_tokens + usage.input_tokens)


def test_the_billing_header_is_not_part_of_the_prompt(server, messages):
    assert cached_share(messages, "billed", header="1") == 0
    assert cached_share(messages, "billed", header="2") > 0.95
    assert server.last_prompt.startswith(f"<s>system: {RULES}")


@pytest.mark.parametrize(
    ("user_id", "sessions_share"),
    [
        (lambda user, session: json.dumps({"device_id": user, "account_uuid": "", "session_id": session}), True),
        (lambda user, session: f"user_{user}_account__session_{session}", True),
        (lambda user, session: json.dumps({"app": "one for all", "session_id": user + session}), False),
    ],
    ids=["JSON", "text", "only the session tells users apart"],
)
def test_a_user_s_sessions_share_a_scope_and_two_users_never_do(messages, user_id, sessions_share):
    shares = [cached_share(messages, user_id(*pair)) for pair in (("ann", "1"), ("ann", "2"), ("bo", "2"))]
    assert [share > 0 for share in shares] == [False, sessions_share, False]


def test_a_late_system_message_stays_in_its_place(server, messages):
    history = [*ASKED, {"role": "assistant", "content": "Done."}, {"role": "user", "content": "More."}]
    notes = [
        {"role": "system", "content": "Old.", "clear_at": "next_user_message"},
        {"role": "system", "content": "New."},
    ]
    messages.create(model="m", max_tokens=9, system="First.", messages=[history[0], notes[0], *history[1:], notes[1]])
    turns = ["system: First.", "user: Paint it.", "assistant: Done.", "user: More.", "user: New."]
    assert server.last_prompt == "".join(f"<s>{turn}</s>" for turn in turns) + "<s>"


def test_the_session_goes_on_after_a_call_that_was_cut_off(server, client):
    server.script = calling("paint", room="a long name for a room")
    options = {"model": "m", "tools": [function("paint")]}
    *_, last_event = client.responses.create(**options, input=ASKED, max_output_tokens=60, stream=True)
    (call,) = last_event.response.output
    assert (call.status, call.arguments) == ("incomplete", '{"room": "a long n')

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Bad JSON"}
    client.responses.create(**options, input=[result], previous_response_id=last_event.response.id)
    stored_prompt = server.last_prompt
    client.responses.create(**options, input=[*ASKED, call, result])
    assert server.last_prompt == stored_prompt
    assert (
        "paint{}</s><s>tool: [The arguments of this call were cut off" in stored_prompt and "Bad JSON" in stored_prompt
    )

    chat_call = {"id": "a", "type": "function", "function": {"name": "paint", "arguments": call.arguments}}
    client.chat.completions.create(
        model="m", messages=[*ASKED, {"role": "assistant", "tool_calls": [chat_call]}, *ASKED]
    )
    assert "cut off or were not valid JSON, so they are not shown.]</s><s>user: Paint it." in server.last_prompt


def test_half_the_input_of_a_custom_tool_is_not_returned(server, client):
    server.script = calling("patch", input="rm -r build/temporary")
    *_, last_event = client.responses.create(model="m", input=ASKED, tools=[PATCH], max_output_tokens=62, stream=True)
    assert last_event.response.output[0].input == ""


def test_the_model_is_told_of_a_picture_in_a_result(server, client, messages):
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [picture]}]}
    messages.create(model="m", max_tokens=9, messages=[*ASKED, call, result])
    assert "<s>tool: [A picture was left out" in server.last_prompt

    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": "{}"}}]}
    result = {"role": "tool", "tool_call_id": "a", "content": "Attached."}
    shown = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    for history in ([*ASKED, call, result, shown], [shown, *ASKED]):
        client.chat.completions.create(model="m", messages=history)
        assert "<s>user: [A picture was left out" in server.last_prompt
    with pytest.raises(openai.BadRequestError, match="reads only text"):
        client.chat.completions.create(model="m", messages=[*ASKED, shown])


@pytest.mark.parametrize(
    ("asked", "given"), [("high", "xhigh"), ("max", "xhigh"), ("none", "low"), ("medium", "medium")]
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest(server, client, asked, given):
    client.responses.create(model="m", input=ASKED, reasoning={"effort": asked})
    assert server.last_prompt.startswith(f"{given}<s>")


@pytest.mark.parametrize("length", [3000, 300_000])
def test_a_prompt_past_the_context_has_anthropic_s_wording(messages, length):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        messages.create(model="m", max_tokens=9, messages=[{"role": "user", "content": "a" * length}])
    tokens, _, rest = refusal.value.body["error"]["message"].removeprefix("prompt is too long: ").partition(" ")
    assert int(tokens) == pytest.approx(length, rel=0.01)
    assert rest.startswith(f"tokens > {CONTEXT - 1} maximum")


def test_a_reply_that_fills_the_context_says_so(messages):
    nearly_full = [{"role": "user", "content": "a" * (CONTEXT - 12)}]
    reasons = [messages.create(model="m", max_tokens=most, messages=nearly_full).stop_reason for most in (2, 99)]
    assert reasons == ["max_tokens", "model_context_window_exceeded"]


def test_a_slow_stream_has_keep_alive_events_that_change_no_reply(server, client, messages, http, monkeypatch):
    engine_step = server.llm.engine.step

    def slow_step():
        time.sleep(0.04)
        return engine_step()

    monkeypatch.setattr(generation, "KEEP_ALIVE_S", 0.01)
    monkeypatch.setattr(server.llm.engine, "step", slow_step)
    with client.responses.stream(model="m", input=ASKED) as stream:
        kinds = [event.type for event in stream]
        assert stream.get_final_response().output_text == "Done."
    assert kinds[:3] == ["response.created", "response.in_progress", "response.in_progress"]

    chunks = list(client.chat.completions.create(model="m", messages=ASKED, stream=True))
    texts = [chunk.choices[0].delta.content for chunk in chunks]
    assert texts[:2] == [None, None] and "".join(filter(None, texts)) == "Done."
    assert chunks[-1].choices[0].finish_reason == "stop"

    asked = {"model": "m", "max_tokens": 9, "messages": ASKED}
    assert "event: ping" in http.post("/v1/messages", json=asked | {"stream": True}).text.partition("content_block")[0]
    with messages.stream(**asked) as stream:
        assert stream.get_final_text() == "Done."


def test_a_suffix_asks_for_the_middle_which_ends_at_another_file(server, client):
    server.script = lambda _: None
    asked = {"model": "m", "prompt": "a<|fim_middle|>", "max_tokens": 2, "logit_bias": {BYTE_TOKENS + 3: 100}}
    assert client.completions.create(**asked).choices[0].text == "<|file_sep|>" * 2
    choice = client.completions.create(**asked, suffix="z").choices[0]
    assert (choice.text, choice.finish_reason) == ("", "stop")
    assert server.last_prompt == "<|fim_prefix|>a<|fim_middle|><|fim_suffix|>z<|fim_middle|>"
    assert [token - BYTE_TOKENS for token in server.exchanges[-1].prompt_ids if token >= BYTE_TOKENS] == [0, 1, 2]


def test_routes_answer_without_v1_under_any_name_and_take_llama_cpp_s_grammar(server, http):
    server.script = lambda _: None
    asked = {"model": "small", "messages": ASKED, "grammar": 'root ::= "yes" | "no"'}
    reply = http.post("/chat/completions", json=asked).json()
    assert reply["model"] == "small" and reply["choices"][0]["message"]["content"] in ("yes", "no")
    assert [card["id"] for card in http.get("/models").json()["data"]] == ["m", "small"]
    assert http.post("/messages", json={}).json()["type"] == "error"  # in Anthropic's form


@pytest.mark.parametrize("path", ["/", "/api/tags", "/v1/v1/messages"])
def test_an_unknown_route_says_which_url_to_use(server, http, path):
    response = http.get(path)
    assert response.status_code == 404 and f"{server.url} for OpenAI's clients" in response.text
    assert ("Ollama" in response.text) == (path == "/api/tags")


def test_the_log_says_why_a_request_was_refused_and_quotes_no_message(http, caplog):
    caplog.set_level(logging.INFO, "jaxinfer")
    refusal = http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": {"text": "a secret"}}]})
    http.post("/v1/chat/completions", json={"messages": ASKED, "model": "a\nforged line"})
    wait_until(lambda: "there is no model" in caplog.text)
    assert "messages[0].content ... is not valid" in caplog.text
    assert "secret" in refusal.text and "secret" not in caplog.text
    assert "\nforged" not in caplog.text
