"""Tool calls and thinking through OpenAI's client, from a model whose weights spell out one reply."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from jaxinfer.defaults import DEFAULT_MODEL
from jaxinfer.hub import open_source
from jaxinfer.text.tokenizer import find_tokenizer
from tests.checkpoints import BYTE_TOKENS, edit_json, edit_tensors, write_byte_tokenizer, write_model
from tests.server.running import Server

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
ASKED = [{"role": "user", "content": "Rain?"}]


@pytest.fixture
def scripted(tmp_path):
    """Its layers do nothing, and its head maps <s> to the reply's first piece, and each piece to the next."""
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


def test_calls_and_thinking_come_back_apart_and_go_in_again(scripted):
    with Server(scripted, "-m", scripted, "--draft", "none", "--max-batch", 1) as server:
        chat, options = server.client.chat.completions, {"model": "m", "messages": ASKED, "tools": TOOLS}
        with chat.stream(**options) as stream:
            streamed = stream.get_final_completion()
        for choice in (chat.create(**options).choices[0], streamed.choices[0]):
            message, calls = choice.message, choice.message.tool_calls
            assert (choice.finish_reason, message.reasoning_content, message.content) == (
                "tool_calls",
                "Two cities.",
                None,
            )
            assert [json.loads(call.function.arguments) for call in calls] == [{"city": "Köln"}, {"city": "Oslo"}]
            assert calls[0].id != calls[1].id

            results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in calls]
            later = chat.create(**options | {"messages": [*ASKED, message, *results]})
            assert later.usage.prompt_tokens_details.cached_tokens > 64
        assert len(chat.create(**options, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
        assert chat.create(**options, tool_choice="none").choices[0].message.content.startswith("<tool_call>")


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
