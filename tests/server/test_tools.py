"""Tool calls and thinking through each protocol's own client, from a model whose weights spell out one reply."""

import json

import anthropic
import numpy as np
import openai
import pytest
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from jaxinfer import LLM
from jaxinfer.defaults import DEFAULT_MODEL
from jaxinfer.hub import open_source
from jaxinfer.text.tokenizer import find_tokenizer
from tests.checkpoints import BYTE_TOKENS, edit_json, edit_tensors, write_byte_tokenizer, write_model
from tests.server.running import KEY, Server, wait_until

TEMPLATE = """{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<s>{{ m.role }}: {{ m.content }}
{%- for call in m.tool_calls or [] %} {{ call.function.name }}({{ call.function.arguments.city }}){% endfor %}</s>
{%- endfor %}{{ mood }}<s>"""
REPLY = [
    "<think>",
    "Two cities.",
    "</thi",
    "nk>\n<tool_",
    'call>{"name": "weather", "argu',
    'ments": {"city": "Köln"}}',
]
REPLY += ["</tool_call>\n<tool_call>", '{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>']
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
CITIES = [{"city": "Köln"}, {"city": "Oslo"}]
ASKED = [{"role": "user", "content": "Rain?"}]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """Its layers do nothing, and its head maps <s> to the reply's first piece, and each piece to the next."""
    tmp_path = tmp_path_factory.mktemp("scripted")
    write_model(tmp_path, vocab_size=BYTE_TOKENS + len(REPLY), eos_token_id=1, max_position_embeddings=1000)
    write_byte_tokenizer(tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.add_tokens([piece.replace("ö", "\\u00f6") for piece in REPLY])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "tokenizer_config.json", chat_template=TEMPLATE)

    def spell(tensors):
        chain = [0, *range(BYTE_TOKENS, BYTE_TOKENS + len(REPLY)), 1]
        for name, values in tensors.items():
            values *= "norm" in name
        tensors["model.embed_tokens.weight"][chain[:-1]] = np.eye(len(chain) - 1, 72)
        tensors["lm_head.weight"][chain[1:]] = 10 * np.eye(len(chain) - 1, 72)

    edit_tensors(tmp_path, spell)
    return tmp_path


@pytest.fixture(scope="module")
def server(scripted):
    options = "--draft", "none", "--max-batch", 1, "--max-stored-mb", 0.02, "--log-prompts"
    with Server(scripted, scripted, *options, keys=(KEY, "another")) as running:
        yield running
        assert "unknown field" not in running.log


def test_a_tool_loop_works_through_chat_completions(server):
    chat = server.client.chat.completions
    options = {"model": "m", "messages": ASKED, "tools": TOOLS}
    with chat.stream(**options) as stream:
        streamed = stream.get_final_completion()
    for choice in (chat.create(**options).choices[0], streamed.choices[0]):
        message = choice.message
        calls = choice.message.tool_calls
        assert (choice.finish_reason, message.reasoning_content, message.content) == ("tool_calls", "Two cities.", None)
        assert [json.loads(call.function.arguments) for call in calls] == CITIES
        assert calls[0].id != calls[1].id

        results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in calls]
        later = chat.create(**options | {"messages": [*ASKED, message, *results]})
        assert later.usage.prompt_tokens_details.cached_tokens > 64
    assert len(chat.create(**options, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert chat.create(**options, tool_choice="none").choices[0].message.content.startswith("<tool_call>")
    cut = chat.create(**options, stop="Oslo").choices[0].message
    assert (len(cut.tool_calls), cut.content) == (1, '<tool_call>{"name": "weather", "arguments": {"city": "')


def test_the_library_parses_the_same(scripted):
    llm = LLM(scripted, draft="none", max_batch=1)
    reply = llm.chat(ASKED, tools=TOOLS, chat_template_kwargs={"mood": "!"})
    assert (reply.reasoning, [json.loads(call.arguments) for call in reply.tool_calls]) == ("Two cities.", CITIES)
    assert "".join(llm.stream(ASKED, tools=TOOLS)) == reply.text
    assert llm.tokenizer.decode(reply.prompt_token_ids).endswith("Rain?!")
    assert "weather(Köln) weather(Oslo)" in llm.tokenizer.render_chat([*ASKED, reply.message])


FUNCTIONS = [{"type": "function", **TOOLS[0]["function"], "strict": False}]


def last_prompt(server):
    """From the log, which is written after the response."""
    server.http.get("/v1/models")
    wait_until(lambda: "GET /v1/models" in server.log.splitlines()[-1])
    return next(line for line in reversed(server.log.splitlines()) if "generated; " in line).partition("generated; ")[2]


def test_a_tool_loop_works_through_responses(server):
    # This client checks every event and response against OpenAI's types.
    responses = openai.OpenAI(base_url=server.url, api_key=KEY, _strict_response_validation=True).responses
    options = {"model": "m", "input": "Rain?", "tools": FUNCTIONS, "extra_body": {"speed_tier": "standard"}}
    with responses.stream(**options) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = "".join(event.delta for event in events if event.type == "response.function_call_arguments.delta")
    for response in (responses.create(**options, instructions="Be brief."), streamed):
        thought, *calls = response.output
        assert (response.status, thought.content[0].text) == ("completed", "Two cities.")
        assert [json.loads(call.arguments) for call in calls] == CITIES
        assert deltas == "".join(call.arguments for call in calls)
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens == 9

        results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Dry"} for call in calls]
        references = [{"type": "item_reference", "id": item.id} for item in response.output]
        for earlier in (None, response.output, references):
            later = {"input": [*ASKED, *earlier, *results]} if earlier else {"input": results}
            responses.create(**options | later, previous_response_id=None if earlier else response.id)
            assert last_prompt(server).endswith(
                "}]<s>user: Rain?</s><s>assistant:  weather(Köln) weather(Oslo)</s><s>tool: Dry</s><s>tool: Dry</s><s>'"
            )
    cut = responses.create(**options, max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", "")


def test_stored_responses_belong_to_their_key_and_are_bounded(server):
    def create(**options):
        return server.client.responses.create(model="m", input="Rain?", **options)

    def is_gone(response, client=server.client):
        with pytest.raises(openai.NotFoundError, match="there is no response"):
            client.responses.create(model="m", input="And?", previous_response_id=response.id)
        return True

    first = create()
    used = create()
    deleted = create()
    other = server.client.with_options(api_key="another")
    assert server.client.responses.retrieve(first.id) == first
    assert is_gone(first, other) and is_gone(create(store=False))
    for forbidden in (other.responses.retrieve, other.responses.delete):
        with pytest.raises(openai.NotFoundError):
            forbidden(deleted.id)
    server.client.responses.delete(deleted.id)
    assert is_gone(deleted)
    for _ in range(20):
        create()
        server.client.responses.retrieve(used.id)
    assert is_gone(first)


def test_a_tool_loop_works_through_anthropic_s_messages(server):
    client = anthropic.Anthropic(base_url=server.root, api_key=KEY, _strict_response_validation=True)
    options = {"model": "m", "messages": ASKED, "tools": [{"name": "weather", "input_schema": {"type": "object"}}]}
    with client.messages.stream(**options, max_tokens=99) as stream:
        streamed = stream.get_final_message()
    for message in (client.messages.create(**options, max_tokens=99, extra_body={"speed_tier": "standard"}), streamed):
        thought, *calls = message.content
        usage = message.usage
        assert (message.stop_reason, thought.thinking, [call.input for call in calls]) == (
            "tool_use",
            "Two cities.",
            CITIES,
        )
        assert (
            usage.input_tokens + usage.cache_read_input_tokens == client.messages.count_tokens(**options).input_tokens
        )

        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Dry"} for call in calls]
        history = [*ASKED, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
        client.messages.create(**options | {"messages": history}, max_tokens=1, system="Be brief.")
        assert last_prompt(server).endswith(
            "<s>system: Be brief.</s><s>user: Rain?</s><s>assistant:  weather(Köln) weather(Oslo)</s>"
            "<s>tool: Dry</s><s>tool: Dry</s><s>'"
        )
    with client.messages.stream(**options, max_tokens=99, stop_sequences=["Oslo"]) as stream:
        cut = stream.get_final_message()
    assert (cut.stop_reason, cut.stop_sequence) == ("stop_sequence", "Oslo")

    with pytest.raises(anthropic.AuthenticationError) as refusal:
        client.with_options(api_key="wrong").messages.count_tokens(**options)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "authentication_error")
    picture = [{"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": "data:,"}}]}]
    with pytest.raises(anthropic.BadRequestError, match=r"a part of type .*image.*, which is not supported"):
        client.messages.create(**options | {"messages": picture}, max_tokens=1)


CALLED = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"function": {"name": "weather", "arguments": {"city": "Oslo"}}}],
}
HISTORY = [*ASKED, CALLED, {"role": "tool", "content": "Dry"}]


def test_tools_reach_the_template_as_in_transformers(scripted):
    theirs = PreTrainedTokenizerFast.from_pretrained(scripted).apply_chat_template(
        HISTORY, TOOLS, tokenize=False, mood="!"
    )
    assert find_tokenizer(open_source(scripted)).render_chat(HISTORY, TOOLS, {"mood": "!"}) == theirs
    assert "weather(Oslo)" in theirs


def test_a_template_without_tools_gets_them_spelt_out(tiny):
    system, _, call, result, _ = find_tokenizer(open_source(tiny)).render_chat(HISTORY, TOOLS).split("</s>\n")
    assert json.dumps(TOOLS) in system
    assert call == '<s>assistant: <tool_call>[{"name": "weather", "arguments": {"city": "Oslo"}}]</tool_call>'
    assert result == "<s>user: The function returned: Dry\nAnswer in plain words if that is enough."


@pytest.mark.slow
def test_a_real_model_calls_a_tool_and_uses_its_result(tmp_path):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "Get the current weather in a city", "parameters": parameters}
    asked = {"model": "m", "tools": [{"type": "function", "function": function}], "temperature": 0, "max_tokens": 60}
    options = "--quant", "int8", "--draft", "none", "--max-batch", 1, "--cache-tokens", 512
    with Server(tmp_path, "-m", DEFAULT_MODEL, *options) as server:
        for city in ("Lima", "Paris", "Nairobi"):
            messages = [{"role": "user", "content": f"What is the weather in {city}?"}]
            with server.client.chat.completions.stream(messages=messages, **asked) as stream:
                message = stream.get_final_completion().choices[0].message
            (call,) = message.tool_calls
            assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": city})
            messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "18 C, sunny"}]
            answer = server.client.chat.completions.create(messages=messages, **asked).choices[0].message.content
            assert "18" in answer
            assert "<" not in answer
