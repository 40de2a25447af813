"""What some chat templates get wrong about tools. Each test has a small template with the fault, and the real one."""

import re
from pathlib import Path

import pytest

from jaxinfer import ModelError
from jaxinfer.hub import open_source
from jaxinfer.text.tokenizer import require_tokenizer
from tests.loading import llama_cpp

SMALL_GEMMA = """
{%- macro show(schema) %}{% for name, inner in (schema.properties or {}) | items if name != 'description' %}
{{- name }}:{{ show(inner) }}{% endfor %}{{ schema.enum | join(',') }}{{ schema.type | upper }} {% endmacro %}
{%- for tool in tools or [] %}{{ show(tool.function.parameters) }}{% endfor %}
{%- for m in messages %}
{%- if m.role == 'user' %}<|turn>user
{{ m.content }}<turn|>
{% elif m.role == 'assistant' %}{{ '<|turn>model\\n' if loop.previtem.role == 'user' }}
{%- for c in m.tool_calls or [] %}<|tool_call>call:{{ c.function.name }}{}<tool_call|><|tool_response>response:
{{- c.function.name }}{value:<|"|>{{ messages[messages.index(m) + 1].content }}<|"|>}<tool_response|>{% endfor %}
{{- m.content + '<turn|>\\n' if m.content }}{% endif %}{% endfor %}"""
SMALL_HARMONY = """
{%- macro show(schema) %}{% for name, inner in (schema.properties or {}) | items %}
{{- name }}:{{ show(inner) }}{% endfor %}
{%- for option in schema.oneOf %}{{ show(option) }}{% endfor %}{{ schema.enum | join(',') }}{{ schema.type }}
{{- ' default ' + schema.default if schema.enum and schema.default is defined }} {% endmacro %}
{%- for tool in tools or [] %}{{ show(tool.function.parameters) }}{% endfor %}{{ messages[0].content }}"""
SMALL_QWEN = """{{ tools or '' }}{% for m in messages %}
{{- raise_exception('no') if m.role == 'system' and not loop.first }}
{{- m.reasoning_content if 'user' not in messages[loop.index :] | map(attribute='role') }}{{ m.content }}
{{- m.tool_calls }}{% endfor %}"""
SMALL_MISTRAL = """{{ tools or '' }}{% for m in messages %}{{ m.content }}
{%- for id in m.tool_calls | map(attribute='id') | list + [m.tool_call_id] | select | list %}
{{- raise_exception('nine') if id | length != 9 }} "{{ id }}" {% endfor %}
{%- for c in m.tool_calls %}{{ c.function.name }}{% endfor %}{% endfor %}"""


def with_real(small, name):
    marks = pytest.mark.slow, pytest.mark.skipif(not llama_cpp.SOURCE, reason="JAXINFER_TEST_LLAMA_CPP is not set")
    real = Path(llama_cpp.SOURCE or "", "models", "templates", f"{name}.jinja")
    return [pytest.param(small, id=f"like {name}"), pytest.param(real, id=name, marks=marks)]


GEMMA = with_real(SMALL_GEMMA, "google-gemma-4-31B-it")
HARMONY = with_real(SMALL_HARMONY, "openai-gpt-oss-120b")
ASKED = {"role": "user", "content": "Paint it."}


@pytest.fixture
def render(tiny, template):
    text = template.read_text() if isinstance(template, Path) else template
    tokenizer = require_tokenizer(open_source(tiny), text.replace("eos_token", "''"))
    return tokenizer.render_chat


def step(text, call_id):
    call = {"id": call_id, "type": "function", "function": {"name": "look", "arguments": {}}}
    result = {"role": "tool", "tool_call_id": call_id, "content": "Grey"}
    return [{"role": "assistant", "content": text, "tool_calls": [call]}, result]


@pytest.mark.parametrize("template", GEMMA)
def test_gemma_s_text_comes_before_its_call_and_its_turn_stays_open(render):
    exchange = '<|tool_call>call:look{}<tool_call|><|tool_response>response:look{value:<|"|>Grey<|"|>}<tool_response|>'
    history = [ASKED, *step("First.", "a"), *step("Second.", "b")]
    turn = f"<|turn>model\nFirst.{exchange}Second.{exchange}"
    assert render(history).endswith(turn)
    assert f"{turn}<turn|>\n<|turn>user\n" in render([*history, ASKED])


def tool(**parameters):
    return [{"type": "function", "function": {"name": "paint", "parameters": {"type": "object", **parameters}}}]


@pytest.mark.parametrize("template", GEMMA + HARMONY)
def test_types_behind_references_and_unions_reach_the_model(render):
    """The schema is as pydantic writes it."""
    definitions = {
        "Finish": {"type": "string", "enum": ["matt", "gloss"]},
        "Wall": {"type": "object", "properties": {"height": {"type": "number"}, "next": {"$ref": "#/$defs/Wall"}}},
    }
    properties = {
        "finish": {"anyOf": [{"$ref": "#/$defs/Finish"}, {"type": "null"}], "default": None},
        "wall": {"allOf": [{"$ref": "#/$defs/Wall"}]},
        "coats": {"anyOf": [{"type": "boolean"}, {"type": "object", "properties": {"undercoat": {"type": "string"}}}]},
        "description": {"const": "indoor"},
    }
    prompt = render([ASKED], tool(properties=properties, **{"$defs": definitions})).lower()
    assert all(word in prompt for word in ("gloss", "height", "number", "boolean", "indoor"))
    assert re.search(r"description\??:", prompt)
    assert 'type:<|"|><|"|>' not in prompt and ": any" not in prompt


@pytest.mark.parametrize("template", HARMONY)
def test_gpt_oss_is_told_of_null(render):
    properties = {"coats": {"type": ["integer", "null"]}, "finish": {"enum": ["matt", "gloss", None]}}
    prompt = render([ASKED], tool(properties=properties))
    assert prompt.count("null") == 2 and "None" not in prompt


@pytest.mark.parametrize("template", GEMMA)
def test_nested_unions_cannot_blow_up_the_prompt(render):
    schema = {"type": "string", "enum": ['"']}
    for _ in range(20):
        schema = {"anyOf": [schema, {"type": "array", "items": {"type": "integer"}}]}
    assert len(render([ASKED], tool(properties={"top": schema}))) < 1000


@pytest.mark.parametrize("template", with_real(SMALL_QWEN, "Qwen3.5-4B"))
def test_a_system_message_after_a_result_keeps_the_earlier_prompt_and_its_reasoning(render):
    thinking = [{**message, "reasoning_content": "Look first."} for message in step("", "a")]
    earlier = render([ASKED, *thinking], ending="closed")
    later = render([ASKED, *thinking, *step("", "b"), {"role": "system", "content": "Hurry."}])
    assert "Look first." in earlier and later.startswith(earlier) and "Hurry." in later


@pytest.mark.parametrize("template", [SMALL_HARMONY])
def test_references_to_references_cannot_blow_up_the_prompt(render):
    definitions = {
        str(level): {"type": "object", "properties": {name: {"$ref": f"#/$defs/{level + 1}"} for name in "abcdefgh"}}
        for level in range(9)
    }
    tools = tool(properties={"top": {"$ref": "#/$defs/0"}}, **{"$defs": definitions})
    assert len(render([ASKED], tools)) < 10 * len(str(tools))


@pytest.mark.parametrize("template", with_real(SMALL_MISTRAL, "mistralai-Mistral-Nemo-Instruct-2407"))
def test_a_client_s_call_ids_are_mapped_to_nine_characters(render):
    history = [ASKED, *step("", "toolu_01_first"), *step("", "toolu_01_second"), *step("", "abcDEF123")]
    first, first_result, second, second_result, *own = re.findall(r'"([a-zA-Z0-9]{9})"(?!:)', render(history))
    assert first == first_result != second == second_result
    assert own == ["abcDEF123"] * 2
    assert first in render(history[:3])


@pytest.mark.parametrize("text", ["", "chatml", "{% for %}"])
def test_a_chat_template_that_is_no_template_is_refused(tiny, text):
    with pytest.raises(ModelError, match="the chat template"):
        require_tokenizer(open_source(tiny), text)
