import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxinfer.text.parsers.call_format import Function
from jaxinfer.text.parsers.events import Arguments, CallEnd, CallStart, Content
from jaxinfer.text.parsers.reply import ReplyParser
from jaxinfer.text.parsers.reply_spec import ReplySpec
from tests.text.constraints import parsed_if_allowed
from tests.text.replies import FORMATS, FUNCTIONS, events_of, parse, parts_of, tokenizer_for

WRITTEN = '{"city": "7", "days": 2}'
CALL = f'{{"name": "f", "arguments": {WRITTEN}}}'
CALLED = ("f", {"city": "7", "days": 2})
XML = "<function=f>\n<parameter=city>\n7\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"


def in_chunks(chunks, spec):
    parser = ReplyParser(tokenizer_for("hermes"), spec)
    return parts_of([*map(parser.push, chunks), parser.push("", last=True)])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" plain <b> text \n", ("", " plain <b> text \n", [])),
        ("<think>\nHm.\n</think>\n\nYes.", ("Hm.", "Yes.", [])),
        ("<think>\nHm.\n</think>\n<think>\nSo.\n</think>\nYes.", ("Hm.\n\nSo.", "Yes.", [])),
        ("<think>Hm.</think>\n</think>\n\nYes, </think> ends it.", ("Hm.", "Yes, </think> ends it.", [])),
        ("<think>cut off </th", ("cut off </th", "", [])),
        (
            f"<think>Use <tool_call>.</think>Wait.\n<tool_call>\n{CALL}\n</tool_call>\n",
            ("Use <tool_call>.", "Wait.", [CALLED]),
        ),
        (f"<tool_call>{CALL}</tool_call>\n<tool_call>[{CALL}, {CALL}]", ("", "", [CALLED] * 3)),
        (f"<tool_call>\n{XML}\n</tool_call>", ("", "", [CALLED])),
        (f"Let me see.\n{XML}\n</tool_call>", ("", "Let me see.", [CALLED])),  # as Qwen3-Coder often writes it
        ("Write <function=name></function>.", ("", "Write <function=name></function>.", [])),
        (CALL.replace("arguments", "parameters"), ("", "", [CALLED])),
        (f'<tool_call>{{"arguments": {WRITTEN}, "id": 1, "name": "f"}}</tool_call>', ("", "", [CALLED])),
        (f'<tool_call>{{"name": "f", "arguments": {json.dumps(WRITTEN)}}}</tool_call>', ("", "", [CALLED])),
        ('<tool_call>{"name": "f"}</tool_call>', ("", "", [("f", {})])),
        (
            r'<tool_call>{"name": "f", "arguments": {"city": "</tool_call>}\"\\"}}</tool_call>',
            ("", "", [("f", {"city": '</tool_call>}"\\'})]),
        ),
        (f"[{CALL}]", ("", "", [CALLED])),
        ('{"name": "Ada"}', ("", '{"name": "Ada"}', [])),
    ],
)
def test_a_reply_is_parsed_whole_or_a_letter_at_a_time(text, expected):
    assert in_chunks([text], ReplySpec(FUNCTIONS)) == parse(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        'So <tool_call>{"name": </tool_call>!',
        '<tool_call>{"name": "f", "arguments": {"city": Oslo}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"days": NaN}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"city": "Os',
        "<tool_call>\n<function=f>\n<parameter=city>\nOs",
        "<tool_call>\n<function=f>\n<parameter=city>\nOslo\n</parameter>\n",
    ],
)
def test_a_malformed_or_cut_off_call_is_content(text):
    assert parse(text) == ("", text, [])


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        ("mistral", f"[TOOL_CALLS]f[ARGS]{WRITTEN}[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{WRITTEN}", 2),
        ("old mistral", f"[TOOL_CALLS] [{CALL}, {CALL}]", 2),
        ("granite", f"<|tool_call|>[{CALL}]", 1),
        (
            "gemma",
            f'<|tool_call>call:f{{city:<|"|>7<|"|>,days:2}}<tool_call|><|tool_call>call:f{WRITTEN}<tool_call|>',
            2,
        ),
        ("special tags", f"<tool_call>\n{CALL}\n</tool_call>", 1),
    ],
)
def test_calls_between_special_tokens(name, text, calls):
    assert parse(f"One moment.{text}", name) == ("", "One moment.", [CALLED] * calls)
    assert parse(text, name, parallel_calls=False) == ("", "", [CALLED])


def test_only_mistral_s_own_tokens_open_a_call():
    tokenizer = tokenizer_for("mistral")
    text = f"Write [TOOL_CALLS]f[ARGS]{WRITTEN}"
    assert parts_of(events_of(tokenizer, tokenizer.encode_content(text), ReplySpec(FUNCTIONS))[1]) == ("", text, [])


def test_gemma_s_thought_and_nested_arguments():
    written = '{a:[1,{b c:<|"|>x,"y":}\n<|"|>},[]],<|"|>d<|"|>:{},e:true,f:None,g:-1.5}'
    arguments = {"a": [1, {"b c": 'x,"y":}\n'}, []], "d": {}, "e": True, "f": None, "g": -1.5}
    text = f"<|channel>thought\nHm.\n<channel|><|tool_call>call:f{written}<tool_call|>"
    assert parse(text, "gemma") == ("Hm.", "", [("f", arguments)])
    assert parse('<|tool_call>call:f{city:<|"|>Os', "gemma")[2] == []


STRING = {"type": "string"}
NULL = {"type": "null"}


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        *(
            (schema, text, text)
            for text in ("94110", "3.10")
            for schema in [
                {"anyOf": [STRING, NULL]},
                {"type": ["string", "null"]},
                {"enum": ["94110", "3.10"]},
                {"$ref": "#/$defs/Code"},
                {"allOf": [{"oneOf": [NULL, {"$ref": "#/$defs/Code"}]}]},
            ]
        ),
        ({"anyOf": [STRING, NULL]}, "None", None),
        ({"anyOf": [STRING, NULL]}, "null and void", "null and void"),
        (STRING, "null", "null"),
        (STRING, ' say "hi"\n', ' say "hi"\n'),
        ({"enum": ["a", 1]}, "1", 1),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '["a", 1]', ["a", 1]),
        ({"$ref": "#/$defs/Loop"}, "7", 7),
    ],
)
def test_an_xml_argument_has_its_schema_s_type(schema, written, value):
    definitions = {"Code": STRING, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}]}}
    functions = [Function("f", {"properties": {"x": schema}, "$defs": definitions}, False)]
    text = f"<tool_call>\n<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert parse(text, functions=functions) == ("", "", [("f", {"x": value})])


@pytest.mark.parametrize("schema", [{"allOf": [{"properties": {"x": STRING}}]}, {"additionalProperties": STRING}])
def test_a_string_may_be_declared_outside_properties(schema):
    text = "<function=f>\n<parameter=x>\n3.10\n</parameter>\n</function>"
    assert parse(text, functions=[Function("f", schema, False)])[2] == [("f", {"x": "3.10"})]


def test_a_thought_s_token_is_text_inside_the_content():
    assert parse("Write <think> first") == ("", "Write <think> first", [])


@pytest.mark.parametrize("lost", ["", "\n</parameter>\n</function>"])
def test_two_functions_in_one_block_are_two_calls(lost):
    first, second = (f"<function={f}>\n<parameter=path>\n{x}\n</parameter>\n</function>" for f, x in ("ra", "db"))
    assert parse(f"<tool_call>\n{first.removesuffix(lost)}\n{second}\n</tool_call>")[2] == [
        ("r", {"path": "a"}),
        ("d", {"path": "b"}),
    ]


@pytest.mark.parametrize("missing", [0, 1])
def test_a_parameter_that_never_closes_is_kept(missing):
    parts = XML.split("\n</parameter>")
    text = parts[0] + "\n</parameter>" * missing + parts[1] + "\n</parameter>" * (1 - missing) + parts[2]
    assert parse(f"<tool_call>\n{text}\n</tool_call>") == ("", "", [CALLED])


def test_a_value_may_quote_the_end_of_a_call():
    quoted = "a\n</function>\n</tool_call> b"
    assert parse(XML.replace("7", "a <parameter=x> b"))[2] == [("f", {"city": "a <parameter=x> b", "days": 2})]
    assert parse(XML.replace("7", quoted))[2] == [("f", {"city": quoted, "days": 2})]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"city": "Oslo'),
        ("hermes", '{"name": "f", "parameters": {"city": "Oslo'),
        ("xml", "<tool_call>\n<function=f>\n<parameter=city>\nOslo"),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"city": "Oslo'),
        ("harmony", '<|channel|>commentary to=functions.f json<|message|>{"city": "Oslo'),
    ],
)
def test_arguments_stream_as_they_are_written(name, text):
    tokenizer = tokenizer_for(name)
    *before, at_end = events_of(tokenizer, tokenizer.encode(text), ReplySpec(FUNCTIONS))[1]
    start, *pieces = itertools.chain(*before)
    assert (type(start), start.name, pieces[-2:]) == (CallStart, "f", [Arguments("l"), Arguments("o")])
    assert "".join(piece.text for piece in pieces) == '{"city": "Oslo'
    assert isinstance(at_end[-1], CallEnd) and at_end[-1].malformed


def test_the_prompt_may_open_the_thought_and_without_tools_a_call_is_text():
    assert parse("Hm.\n</think>\nYes", starts_in="reasoning") == ("Hm.", "Yes", [])
    assert parse(f"<tool_call>{CALL}</tool_call>", functions=[]) == ("", f"<tool_call>{CALL}</tool_call>", [])


@pytest.mark.parametrize(("text", "shown"), [("[a link] and <t", "[a link] and"), ('{"a": 1', '{"a": 1')])
def test_content_is_not_held_back(text, shown):
    assert ReplyParser(tokenizer_for("hermes"), ReplySpec(FUNCTIONS)).push(text) == [Content(shown)]


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", CALL, *'[]{}<, \na"', '{"name": "f", "arguments": ']
FRAGMENTS += ["<function=f>", "</function>", "<parameter=city>", "<parameter=days>", "</parameter>"]


@settings(max_examples=300)
@given(st.sampled_from(list(FORMATS)), st.data())
def test_any_text_in_any_format_parses_into_calls_with_json_objects(name, data):
    words = st.sampled_from([*FRAGMENTS, *FORMATS[name][1], "call:f", "commentary to=functions.f", "final", "city:"])
    _, _, calls = parse("".join(data.draw(st.lists(words | st.text(max_size=4), max_size=12))), name)
    assert all(isinstance(arguments, dict) for _, arguments in calls)


@settings(max_examples=500)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12), st.sets(st.integers(0, 120)), st.booleans(), st.booleans())
def test_the_cuts_between_chunks_change_nothing(fragments, cuts, with_tools, is_thinking):
    text = "".join(fragments)
    spec = ReplySpec(FUNCTIONS * with_tools, starts_in="reasoning" if is_thinking else "turn")
    chunks = [text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    reasoning, content, calls = in_chunks([text], spec)
    assert in_chunks(chunks, spec) == in_chunks(text, spec) == (reasoning, content, calls)
    assert calls or is_thinking or "<think>" in text or "".join(content.split()) == "".join(text.split())


@pytest.mark.parametrize(
    "quoted",
    [
        'print("</parameter>") or so',
        "it ends in </parameter>",
        'x = "</parameter></function>"',
        "a\n</parameter> begins this line",
        't = "<parameter=a>1</parameter><parameter=b>2</parameter>"',
    ],
)
def test_a_value_may_quote_its_closing_tag(quoted):
    for text in (XML.replace("7", quoted), XML.replace("7", quoted).replace("\n</parameter>\n", "</parameter>\n")):
        assert parse(text)[1:] == ("", [("f", {"city": quoted, "days": 2})])


THOUGHT_THEN_CALL = {
    "thinking xml": f"<think>\nHm.\n<tool_call>\n{XML}\n</tool_call>",
    "gemma": f"<|channel>thought\nHm.<|tool_call>call:f{WRITTEN}<tool_call|>",
    "hermes": f"<think>\nHm.\n<tool_call>\n{CALL}\n</tool_call>\n</think>\n",
}


@pytest.mark.parametrize("name", THOUGHT_THEN_CALL)
def test_a_call_may_start_before_the_thought_is_closed(name):
    assert parse(THOUGHT_THEN_CALL[name], name) == ("Hm.", "", [CALLED])
    spec = ReplySpec([FUNCTIONS[0]._replace(strict=True)])
    assert parsed_if_allowed(name, THOUGHT_THEN_CALL[name], spec) == ("Hm.", "", [CALLED])


@pytest.mark.parametrize(
    ("after", "content", "calls"),
    [(" Or not.</think>No.", "No.", 0), ("</think>No.", "No.", 0), (f"</think><tool_call>{CALL}</tool_call>", "", 1)],
)
def test_a_call_that_a_thought_only_drafts_is_not_made(after, content, calls):
    draft = f"Maybe <tool_call>{CALL}</tool_call>"
    assert parse(f"<think>{draft}{after}") == (draft + after.partition("</think>")[0], content, [CALLED] * calls)


def test_olmo_s_calls_in_python():
    text = '<function_calls>f(city="7", days=2)\nget-all(of=[1, {"a": null}], now=True)</function_calls>'
    assert parse(f"So: {text}") == ("", "So:", [CALLED, ("get-all", {"of": [1, {"a": None}], "now": True})])
    for broken in ("f(city=open('x'))", "f(1)", "f(a=1)(b=2)", "f(a="):
        text = f"<function_calls>{broken}</function_calls>"
        assert parse(text) == ("", text, [])


@pytest.mark.parametrize("name", ["hermes", "special tags", "xml"])
@pytest.mark.parametrize(
    ("text", "kept", "expected"),
    [
        (
            "<think>\nOne.\nTwo.\n</think>\n\nYes.\nNo.",
            "<think>\nOne.\nTwo.\n</think>\n\nYes.",
            ("One.\nTwo.", "Yes.", []),
        ),
        (" Yes.\nNo.", " Yes.", ("", " Yes.", [])),
        ("<th\nink>", "<th", ("", "<th", [])),
        (f"{CALL}\nSo", CALL, ("", "", [CALLED])),
    ],
)
def test_a_stop_string_applies_to_the_answer(name, text, kept, expected):
    tokenizer = tokenizer_for(name)
    shown, events = events_of(tokenizer, tokenizer.encode(text), ReplySpec(FUNCTIONS), stop=["\n"])
    assert (shown, parts_of(events)) == (tokenizer.decode(tokenizer.encode(kept)), expected)


@settings(max_examples=200)
@given(st.sampled_from(list(FORMATS)), st.data())
def test_a_stop_string_that_never_comes_changes_nothing(name, data):
    words = data.draw(st.lists(st.sampled_from([*FRAGMENTS, *FORMATS[name][1]]), max_size=10))
    tokenizer = tokenizer_for(name)
    spec = ReplySpec(FUNCTIONS)
    free, stopped = (events_of(tokenizer, tokenizer.encode("".join(words)), spec, stop=s) for s in ([], ["\n<!"]))
    assert (stopped[0], parts_of(stopped[1])) == (free[0], parts_of(free[1]))


def test_a_closing_tag_after_a_call_on_one_line_is_content():
    text = "<function=f><parameter=city>a</parameter></function> I closed </parameter> properly"
    assert parse(text) == ("", "I closed </parameter> properly", [("f", {"city": "a"})])


def test_a_call_that_a_thought_begins_and_never_finishes_is_not_made():
    thought = "As in <tool_call>\n<function=f>\n<parameter=city>\n..."
    text = f"<think>{thought}\n</think>\n\n<tool_call>\n{XML}\n</tool_call>"
    assert parse(text, "thinking xml") == (thought, "", [CALLED])


@pytest.mark.parametrize(
    ("name", "thought", "content"),
    [
        ("thinking xml", f"Draft: <tool_call>\n{XML}\n</tool_call> or not.", "No."),
        ("thinking xml", "Hm <function=f>\n</function>", ""),
        ("hermes", 'Maybe <tool_call>{"name": "f", "arguments": {"days": "x"}}</tool_call>', ""),
    ],
)
def test_a_thought_may_draft_a_call_under_a_grammar_too(name, thought, content):
    spec = ReplySpec([FUNCTIONS[0]._replace(strict=True)])
    assert parsed_if_allowed(name, f"<think>{thought}</think>{content}", spec) == (thought, content, [])
