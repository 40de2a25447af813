"""A schema's masks allow the values that fit it, and no others. `jsonschema`, pydantic and Python are the oracles."""

import base64
import calendar
import datetime
import json
import random
import re
import uuid
from ipaddress import IPv4Address, IPv6Address

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxinfer import SamplingParams
from jaxinfer.text.parsers.call_format import Function
from jaxinfer.text.parsers.reply_spec import ReplySpec
from jaxinfer.text.schema.normalize import normalized
from jaxinfer.text.schema.validation import Validator
from tests.text.constraints import allows, babble, constraint_for, parsed_if_allowed
from tests.text.replies import tokenizer_for

BIG = 1234567890123456789
STRING = {"type": "string"}
NULL = {"type": "null"}
INTEGER = {"type": "integer"}


def masks(schema):
    return constraint_for("no tools", json_schema=schema)


def written(schema, count=30):
    constraint = masks(schema)
    rng = random.Random(0)
    return [json.loads(tokenizer_for("no tools").decode(babble("no tools", constraint, rng))) for _ in range(count)]


def closed(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "integer", "enum": [BIG]}, BIG),
        ({"const": -(10**30) - 1}, -(10**30) - 1),
        ({"type": "integer", "exclusiveMinimum": BIG - 1, "exclusiveMaximum": BIG + 1}, BIG),
        ({"enum": [BIG, BIG + 1, "a"], "type": "number", "minimum": BIG + 1}, BIG + 1),
        ({"const": {"ids": [BIG, 0.1]}}, {"ids": [BIG, 0.1]}),
        ({"type": "array", "items": {"const": BIG}, "minItems": 2, "maxItems": 2}, [BIG, BIG]),
        (
            closed(["id"], id={"$ref": "#/$defs/Id"}) | {"$defs": {"Id": {"allOf": [INTEGER, {"const": BIG}]}}},
            {"id": BIG},
        ),
    ],
)
def test_a_large_number_is_exact(schema, value):
    assert written(schema, 3) == [value] * 3


NUMBERS = [0, 1, -1, 0.1, -0.1, 0.95, 2.5, 100, 99.9, 1e-7, 3.14159, -180, 2**63, 2**64 - 1, 1.7976931348623157e308]
BOUNDS = st.dictionaries(
    st.sampled_from(["minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"]),
    st.sampled_from(NUMBERS),
    max_size=2,
)


@settings(max_examples=120)
@given(st.sampled_from(["number", "integer"]), BOUNDS)
def test_bounds_allow_just_the_numbers_within_them(kind, bounds):
    schema = {"anyOf": [NULL, {"type": kind, **bounds}]}
    constraint = masks(schema)
    oracle = jsonschema.Draft202012Validator(schema)
    near = [bound + step for bound in (0, *bounds.values()) if abs(bound) < 1e30 for step in (-1, 0, 1)]
    texts = [
        *map(str, near),
        "0.0000001",
        "0.9",
        "3.1",
        "0.0",
        "1e-05",
        "2.5e+01",
        "0.10",
        "0.100001",
        "-0.05",
        "99.90001",
    ]
    for text in texts:
        value = json.loads(text)
        if kind == "number" or isinstance(value, int):
            mantissa = json.loads(text.partition("e")[0])
            assert allows(constraint, text) == (oracle.is_valid(value) and oracle.is_valid(mantissa)), text


@pytest.mark.parametrize("step", [{}, {"multipleOf": 0.05}])
def test_an_exclusive_bound_holds_after_rounding_to_a_float(step):
    constraint = masks({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 0.3} | step)
    assert allows(constraint, "0.25")
    assert not any(allows(constraint, text) for text in ("0", "-0", "0.0", "0.3", "0.29999999999999999", "1e-999"))


def test_a_model_that_wants_a_forbidden_number_cannot_write_digits_for_ever():
    constraint = masks({"type": "number", "exclusiveMinimum": 0, "maximum": 0.95})
    zero, two = (tokenizer_for("no tools").encode(digit, add_special_tokens=False)[0] for digit in "02")
    assert not constraint.allows(two)
    for token in tokenizer_for("no tools").encode("0." + "0" * 21, add_special_tokens=False):
        constraint = constraint.after(token)
    assert constraint.allows(two) and not constraint.allows(zero)


def test_every_day_of_february_in_the_calendar():
    constraint = masks({"type": "string", "format": "date"})
    for year in (0, 4, 100, 400, 1900, 2000, 2024, 2025, 2100):
        for month in range(1, 13):
            days = [day for day in (0, 28, 29, 30, 31, 32) if allows(constraint, f'"{year:04}-{month:02}-{day:02}"')]
            assert days == (list(range(28, calendar.monthrange(year, month)[1] + 1)) if year else [])


@pytest.mark.parametrize(
    ("name", "parse", "example"),
    [
        ("date", datetime.date.fromisoformat, "2024-02-29"),
        ("date-time", pydantic.TypeAdapter(pydantic.AwareDatetime).validate_python, "2024-02-29T23:59:59.5+01:00"),
        ("time", pydantic.TypeAdapter(datetime.time).validate_python, "08:30:00Z"),
        ("uuid", uuid.UUID, "123e4567-e89b-12d3-a456-426614174000"),
        ("uuid4", pydantic.TypeAdapter(pydantic.UUID4).validate_python, "123e4567-e89b-42d3-a456-426614174000"),
        ("ipv4", IPv4Address, "192.168.0.1"),
        ("ipv6", IPv6Address, "2001:db8::1"),
        ("base64", lambda text: base64.b64decode(text, validate=True), "amF4aQ=="),
    ],
)
def test_a_format_gives_values_that_parse(name, parse, example):
    schema = {"type": "string", "format": name}
    for text in written(schema):
        parse(text)
    assert allows(masks(schema), f'"{example}"') and not allows(masks(schema), '"anything!"')


def test_a_format_of_integers_is_their_range():
    constraint = masks({"type": "integer", "format": "int64", "minimum": 0})
    assert [allows(constraint, str(number)) for number in (-1, 2**63 - 1, 2**63)] == [False, True, False]


def test_no_key_counts_twice_for_min_properties():
    constraint = masks({"type": "object", "minProperties": 2})
    assert allows(constraint, '{"a": {"a": "a", "b": ["a", "a"]}, "ab": "\\"a"}')
    assert not allows(constraint, '{"a": 1, "a": 2}')
    schema = {"type": "object", "patternProperties": {"^[ab]+$": NULL}, "additionalProperties": False}
    assert {len(value) for value in written(schema | {"minProperties": 2, "maxProperties": 2})} == {2}


@pytest.mark.parametrize(
    "keywords",
    [
        {"propertyNames": STRING},
        {"propertyNames": {"description": "any"}},
        {"uniqueItems": True},
        {"not": False},
        {"if": {"required": ["a"]}},
        {"dependentRequired": {"a": []}},
        {"unevaluatedProperties": True},
        {"maxProperties": 5},
        {"deprecated": True},
    ],
)
def test_a_keyword_that_rules_nothing_out_is_no_reason_to_refuse(keywords):
    assert allows(masks(closed(a=INTEGER) | keywords), '{"a": 1}')


@pytest.mark.parametrize("wrap", [lambda named: named, lambda named: {"type": "json_schema", "json_schema": named}])
def test_a_schema_in_openai_s_wrapper_is_that_schema(wrap):
    assert SamplingParams(json_schema=wrap({"name": "n", "schema": INTEGER})).json_schema == INTEGER


def test_free_whitespace_beside_bounded_numbers():
    style = {"whitespace_flexible": True, "item_separator": ",", "key_separator": ":"}
    schema = closed(["a"], a={"type": "number", "maximum": 0.5}, b={"type": "array"}) | {"x-guidance": style}
    assert allows(masks(schema), '{\n  "a" : 0.5,\n  "b": [ 1 ,2 ]\n}')


def call_text(name, arguments):
    if name == "hermes":
        return f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': arguments})}\n</tool_call>"
    values = {
        key: str(value) if not isinstance(value, list | dict) else json.dumps(value) for key, value in arguments.items()
    }
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def called(name, schema, arguments, strict=False):
    """The arguments that come back if a model writes them as its template would, or None if the masks forbid them."""
    reply = parsed_if_allowed(name, call_text(name, arguments), ReplySpec([Function("f", schema, strict)], True))
    return reply and reply[2][0][1]


@pytest.mark.parametrize("name", ["hermes", "xml"])
@pytest.mark.parametrize(
    "unenforceable",
    [
        {"pattern": r"^(?!\.).+$"},
        {"not": {"const": "x"}},
        {"$ref": "https://example.com/other.json"},
        {"oneOf": [{"minLength": 1}, {"pattern": "(?=x)"}]},
        {"minLength": "3"},
    ],
)
def test_a_tool_that_is_not_strict_loses_only_what_cannot_be_enforced(name, unenforceable):
    schema = closed(["mode", "path"], mode={"enum": ["r", "w"]}, path=STRING | {"maxLength": 4} | unenforceable)
    assert called(name, schema, {"mode": "r", "path": "a.py"}) == {"mode": "r", "path": "a.py"}
    for wrong in ({"mode": "x", "path": "a"}, {"mode": "r", "path": "too long"}, {"mode": "r"}):
        assert called(name, schema, wrong) is None


@pytest.mark.parametrize("name", ["hermes", "xml"])
@pytest.mark.parametrize("strict", [False, True])
def test_optional_arguments_come_in_any_order(name, strict):
    schema = closed(["path"], start=INTEGER, path=STRING, style=closed(bold={"type": "boolean"}, size=INTEGER))
    arguments = {"style": {"size": 2, "bold": True}, "path": "a", "start": 1}
    assert called(name, schema, arguments, strict) == arguments
    assert called(name, schema, {"start": 1}, strict) is None
    twice = call_text(name, {"start": 1, "path": "a", "again": 2}).replace("again", "start")
    assert parsed_if_allowed(name, twice, ReplySpec([Function("f", schema, strict)], True)) is None


def test_more_optional_arguments_than_a_rule_s_parameter_has_bits():
    schema = closed(["p69"], **{f"p{number}": INTEGER for number in range(70)})
    arguments = {"p68": 1, "p69": 2, "p0": 3}
    assert called("hermes", schema, arguments) == arguments


@pytest.mark.parametrize(
    ("schema", "fitting", "others"),
    [
        ({"anyOf": [STRING, NULL]}, ["Oslo", None, "7", '"quoted"', "null and void"], []),
        ({"type": ["string", "null"], "maxLength": 4}, ["Oslo", None], ["Bergen"]),
        ({"enum": ["red", "7", 8, None]}, ["red", "7", 8, None], ["blue"]),
        ({"anyOf": [STRING | {"pattern": "^[a-z]+$"}, INTEGER]}, ["abc", 12], ["A"]),
        ({"type": ["string", "null"], "format": "date"}, ["2024-02-29", None], ["2025-02-29"]),
        ({"anyOf": [STRING, {"type": "array", "items": INTEGER}]}, ["a", [1], '["b"]'], []),
        ({"anyOf": [STRING | {"maxLength": 5}, {"type": "array", "items": INTEGER}]}, ["a", [1, 2, 3]], []),
        ({"type": "boolean"}, [True, False], ["yes"]),
        ({"anyOf": [STRING | {"format": "date"}, INTEGER]}, ["2020-01-01", 2020], []),
        (STRING | {"minLength": 10, "maxLength": 4000}, ["<html>\n</html>", "Hello\nthere"], ["short"]),
        (STRING | {"pattern": "html"}, ["<html>\n</html>"], ["<p>"]),
    ],
)
def test_xml_values_are_written_as_the_template_writes_them(schema, fitting, others):
    whole = closed(["x"], x=schema)
    assert [called("xml", whole, {"x": value}, True) for value in fitting] == [{"x": value} for value in fitting]
    assert not any(called("xml", whole, {"x": value}, True) for value in others)


def test_an_answer_cannot_pass_for_a_llama_call_with_unchecked_arguments():
    def parsed(text):
        spec = ReplySpec([Function("f", closed(["a"], a=INTEGER), True)])
        return parsed_if_allowed("llama", text, spec, json_schema={"type": "object"})

    assert parsed('{"name": "f", "parameters": {"a": 1}}') == ("", "", [("f", {"a": 1})])
    assert parsed('{"name": "f", "parameters": {"a": "x"}}') is None
    for answer in ('{"name": "g", "parameters": {"a": "x"}}', '{"parameters": {"a": "x"}, "name": "f"}'):
        assert parsed(answer) == ("", answer, [])


@pytest.mark.parametrize(
    ("schema", "text", "fault"),
    [
        ({"multipleOf": 0.01}, "0.07", None),
        ({"multipleOf": 0.01}, "0.075", "not a multiple"),
        ({"pattern": r"^\p{Lu}"}, '"Éa"', None),
        ({"pattern": "^(a+)+$"}, f'"{"a" * 60}!"', "does not match"),
        ({"minimum": 1, "exclusiveMinimum": True}, "1", "less than or equal"),
        ({"items": [INTEGER]}, '["a"]', r"\$\[0\]"),
        ({"format": "date"}, '"2025-02-29"', "does not match"),
        ({"$ref": "http://localhost:1/other.json"}, "1", "could not be validated: Unresolvable"),
        ({}, '{"a": false', "not JSON"),
        ({}, "NaN", "not JSON"),
    ],
)
def test_the_validator_accepts_valid_replies_and_names_faults(schema, text, fault):
    found = Validator(normalized(schema)).fault_in_text(text)
    assert found is None if fault is None else re.search(fault, found)


def test_validating_a_deep_tree_visits_each_node_once():
    """Each branch reads the child before it fails on the operator, which is 4**30 visits with no memory."""
    branches = [closed(["of", "op"], of={"$ref": "#"}, op={"const": name}) for name in "abcd"]
    tree = None
    for _ in range(30):
        tree = {"of": tree, "op": "d"}
    assert Validator({"anyOf": [*branches, NULL]}).fault(tree) is None


def test_an_xml_value_s_type_may_depend_on_another_value():
    branches = [closed(["k", "v"], k={"const": name}, v=kind) for name, kind in (("a", STRING), ("b", INTEGER))]
    for arguments in ({"k": "a", "v": "12"}, {"k": "b", "v": 12}):
        assert called("xml", {"anyOf": branches}, arguments, True) == arguments


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "integer", "format": "int64", "multipleOf": 5}, [10], [11]),
        ({"items": [{"type": "integer", "format": "int64"}]}, [[7]], [["a"]]),
        ({"multipleOf": 0.01, "exclusiveMinimum": 0, "exclusiveMaximum": 100}, [99.9, 99.99, 5], [0, 100, 0.001]),
        ({"multipleOf": 0.25, "minimum": -0.5, "exclusiveMaximum": 1}, [-0.5, 0, 0.75], [1, 0.3]),
        ({"type": "integer", "enum": [1.0, 2.0]}, [1], [3]),
        (
            {"minProperties": 1, "maxProperties": 2, "additionalProperties": {"const": BIG}},
            [{"a": BIG}],
            [{}, {"a": 1}],
        ),
        (
            {"properties": {"ab": {}}, "patternProperties": {"^a": {"const": BIG}}, "additionalProperties": NULL},
            [{"ab": BIG, "ac": BIG, "ba": None}],
            [{"ab": None}, {"ac": None}, {"ba": BIG}],
        ),
    ],
)
def test_exact_numbers_beside_other_keywords(schema, valid, invalid):
    constraint = masks(schema)
    assert [value for value in valid + invalid if allows(constraint, json.dumps(value))] == valid


@pytest.mark.parametrize("keywords", [{"minProperties": 1}, {"patternProperties": {"^x": NULL}}])
def test_any_order_beside_other_keywords(keywords):
    schema = closed(a=STRING, b=INTEGER) | keywords
    assert called("hermes", schema, {"b": 1, "a": "x"}, True) == {"b": 1, "a": "x"}
    assert called("hermes", schema, {}, True) == (None if "minProperties" in keywords else {})


def test_a_thought_may_repeat_a_key_and_leave_a_string_open():
    def parsed(text):
        return parsed_if_allowed("hermes", text, ReplySpec(), json_schema={"type": "object", "minProperties": 2})

    assert parsed('<think>{"a": 1, "a": 2} {"b </think>{"a": 1, "b": 2}')
    assert not parsed('<think>{"b </think>{"a": 1, "a": 2}')
