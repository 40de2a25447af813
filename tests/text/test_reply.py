import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxinfer.text.parsers.reply import ReplyParser

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": PROPERTIES}}}]
CALL, ARGUMENTS = '{"name": "f", "arguments": {"city": "7", "days": 2}}', ("f", {"city": "7", "days": 2})
XML = "<function=f>\n<parameter=city>\n7\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"


def parse(chunks, tools=TOOLS, thinking=False):
    parser = ReplyParser(tools, thinking=thinking)
    parts = [*(parser.push(chunk, last=False) for chunk in chunks), parser.push("", last=True)]
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
    return "".join(part.thinking for part in parts), "".join(part.answer for part in parts), calls


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" plain <b> text \n", ("", " plain <b> text \n", [])),
        ("<think>\nHm.\n</think>\n\nYes.", ("Hm.", "Yes.", [])),
        ("<think>cut off </th", ("cut off </th", "", [])),
        (
            f"<think>Use <tool_call>.</think>Wait.\n<tool_call>\n{CALL}\n</tool_call>\n",
            ("Use <tool_call>.", "Wait.", [ARGUMENTS]),
        ),
        (f"<tool_call>{CALL}</tool_call>\n<tool_call>[{CALL}, {CALL}]", ("", "", [ARGUMENTS] * 3)),
        (f"<tool_call>\n{XML}\n</tool_call>", ("", "", [ARGUMENTS])),
        (CALL.replace("arguments", "parameters"), ("", "", [ARGUMENTS])),
        (f"[{CALL}]", ("", "", [ARGUMENTS])),
        ('{"name": "Ada"}', ("", '{"name": "Ada"}', [])),
        ('So <tool_call>{"name": </tool_call>!', ("", 'So <tool_call>{"name": </tool_call>!', [])),
    ],
)
def test_a_reply_is_sorted_whole_or_a_letter_at_a_time(text, expected):
    assert parse([text]) == parse(text) == expected


def test_the_prompt_may_open_the_thought_and_without_tools_a_call_is_text():
    assert parse("Hm.\n</think>\nYes", thinking=True) == ("Hm.", "Yes", [])
    assert parse(f"<tool_call>{CALL}</tool_call>", tools=[]) == ("", f"<tool_call>{CALL}</tool_call>", [])


def test_plain_text_is_not_held_back():
    assert ReplyParser(TOOLS, thinking=False).push("[a link] and <t", last=False).answer == "[a link] and"


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", CALL, "[", "]", "{", "<", " ", "\n", "a"]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=9), st.sets(st.integers(0, 120)), st.booleans(), st.booleans())
def test_the_cuts_between_chunks_change_nothing(fragments, cuts, with_tools, thinking):
    text, options = "".join(fragments), (TOOLS * with_tools, thinking)
    chunks = [text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    assert parse(chunks, *options) == parse(text, *options) == parse([text], *options)
