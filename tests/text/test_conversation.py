"""The templates here treat system messages as gpt-oss's, Qwen3.5's and Gemma's do."""

import pytest

from jaxinfer import RequestError
from jaxinfer.hub import open_source
from jaxinfer.text.conversation import Conversation
from jaxinfer.text.tokenizer import require_tokenizer
from tests.checkpoints import edit_json
from tests.text.replies import tokenizer_for

ROLES = ("system", "developer", "user", "assistant", "developer", "user")
MESSAGES = [{"role": role, "content": str(number)} for number, role in enumerate(ROLES)]
SHOW = "{{ m.role[0] }}{{ m.content }} "
TOOLS = [{"type": "function", "function": {"name": "f", "strict": True}}]


def prompt_of(tokenizer, *arguments, answer_schema=None, **options):
    ids, spec = Conversation(*arguments, **options).encode(tokenizer, answer_schema)
    return tokenizer.decode(ids), spec


def with_template(folder, template):
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return require_tokenizer(open_source(folder))


@pytest.mark.parametrize(
    ("message_template", "expected"),
    [
        (SHOW, "s0 s1 u2 a3 s4 u5 "),
        (f"{{% if loop.first or m.role != 'system' %}}{SHOW}{{% endif %}}", "s0\n\n1 u2 a3 u4 u5 "),
        ("{{ raise_exception('no') if m.role == 'system' and not loop.first }}" + SHOW, "s0\n\n1 u2 a3 u4 u5 "),
        ("{{ raise_exception('no') if m.role == 'system' }}" + SHOW, "u0\n\n1\n\n2 a3 u4 u5 "),
    ],
    ids=["shows all", "drops later ones", "refuses later ones", "refuses any"],
)
def test_every_system_and_developer_message_reaches_the_model(editable, message_template, expected):
    tokenizer = with_template(editable, f"{{% for m in messages %}}{message_template}{{% endfor %}}")
    assert prompt_of(tokenizer, MESSAGES)[0] == expected


CALLS = [{"id": name, "function": {"name": name, "arguments": '{"x": 1}'}} for name in "fg"]
RESULTS = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "gf"]
HISTORY = [MESSAGES[2], {"role": "assistant", "content": None, "tool_calls": CALLS}, *RESULTS, MESSAGES[5]]
EACH_CALL = "{% for c in (m.tool_calls or [])[:MOST] %}{{ c.function.name }}{{ c.function.arguments.x }} {% endfor %}"
ALTERNATES = "{{ raise_exception('no') if m.role == 'user' and not loop.first and loop.previtem.role == 'tool' }}"


@pytest.mark.parametrize(
    ("message_template", "expected"),
    [
        (SHOW + EACH_CALL.replace("MOST", "9"), "u2 a f1 g1 tF tG u5 "),
        (SHOW + EACH_CALL.replace("MOST", "1"), "u2 a f1 tF a g1 tG u5 "),
        (SHOW, 'u2 a[{"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {"x": 1}}] tF tG u5 '),
        (
            "{# <tool_call> #}" + SHOW,
            'u2 a<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>\n'
            '<tool_call>\n{"name": "g", "arguments": {"x": 1}}\n</tool_call> tF tG u5 ',
        ),
        (ALTERNATES + SHOW + EACH_CALL.replace("MOST", "9"), "u2 a f1 g1 tF tG\n\n5 "),
    ],
    ids=["shows all", "shows one call", "shows no call", "only asks for tags", "refuses a user after a result"],
)
def test_every_earlier_call_and_result_reaches_the_model(editable, message_template, expected):
    tokenizer = with_template(
        editable, f"{{{{ tools or '' }}}}{{% for m in messages %}}{message_template}{{% endfor %}}"
    )
    assert prompt_of(tokenizer, HISTORY)[0] == expected


def test_reasoning_effort_reaches_the_template_and_the_prompt_says_where_the_reply_starts(editable):
    tokenizer = with_template(editable, "{{ reasoning_effort }}<think>{{ '</think>' if enable_thinking is false }} ")
    for effort, starts_in in (("high", "reasoning"), ("none", "content")):
        prompt, spec = prompt_of(tokenizer, MESSAGES, reasoning_effort=effort)
        assert (prompt.partition("<")[0], spec.starts_in) == (effort, starts_in)
    with pytest.raises(RequestError, match="cannot be continued"):
        prompt_of(tokenizer, MESSAGES, continue_final_message=True)


@pytest.mark.parametrize("name", ["hermes", "no tools"])
def test_a_model_with_tools_is_told_the_answer_s_schema_as_text(name):
    tokenizer = tokenizer_for(name)
    schema = {"title": "</s>"}
    prompt, spec = prompt_of(tokenizer, MESSAGES, TOOLS, answer_schema=schema)
    assert ('{"title": "</s>"}' in prompt, "strict" in prompt, spec.constrains_calls) == (True, False, True)
    assert "title" not in prompt_of(tokenizer, MESSAGES, answer_schema=schema)[0]


ONLY_TWO_ROLES = (
    f"{{{{ tools or '' }}}}{{% for m in messages if m.role in ('user', 'assistant') %}}{SHOW}{{% endfor %}}"
)


def test_a_result_reaches_a_template_that_has_no_branch_for_it(editable):
    assert prompt_of(with_template(editable, ONLY_TWO_ROLES), HISTORY)[0].endswith("uF uG u5 ")


@pytest.mark.parametrize(
    ("message", "options", "cause"),
    [
        ({"role": "User"}, {}, "leaves out messages whose role is 'User'"),
        ({"images": ["a.png"]}, {}, "has images, which is not supported"),
        ({}, {"chat_template_kwargs": {"documents": [{"text": "a"}]}}, "no place for documents"),
    ],
)
def test_what_the_template_would_leave_out_is_refused(editable, message, options, cause):
    with pytest.raises(RequestError, match=cause):
        prompt_of(with_template(editable, ONLY_TWO_ROLES), [MESSAGES[2] | message], **options)
