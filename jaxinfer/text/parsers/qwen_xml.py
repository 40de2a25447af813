"""The calls of Qwen3-Coder and Qwen3.5: `<function=f><parameter=city>Oslo</parameter></function>`, in `<tool_call>`.

Strings are not quoted, so only the tool's schema tells "94110" from 94110.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.text.grammar import GrammarBuilder
from jaxinfer.text.json_schema import (
    as_list,
    constraining_keywords,
    may_be,
    part_of,
    properties_of,
    resolved,
    schema_of_property,
)
from jaxinfer.text.parsers.call_format import CallFormat, Function
from jaxinfer.text.parsers.events import Arguments
from jaxinfer.text.parsers.reader import Emit, Parse, Reader, parse_json

_CALL, _END_CALL = "<tool_call>", "</tool_call>"
_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # which the templates write
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}


@dataclass(frozen=True)
class XmlCalls(CallFormat):
    """Calls in Qwen's XML. Their arguments are turned into JSON as they come."""

    is_constrained: bool = False  # then every value but a plain string is written in JSON, which a grammar can check

    openings, trigger, lead = (_CALL, _FUNCTION), _FUNCTION, f"{_CALL}\n"

    def parse(self, reader: Reader, functions: Mapping[str, Function]) -> Parse[None]:
        is_tagged, calls = (yield from reader.take(_CALL)), reader.calls
        while (yield from reader.take(_FUNCTION)):
            name, _ = yield from reader.until(">", "\n")
            if not (reader.consume(1) == ">" and (is_tagged or name in functions)):
                return
            yield from reader.skip_space()
            if not (yield from reader.peek(_PARAMETER, _END_FUNCTION)):
                return
            reader.start_call(name)
            yield from self._parse_arguments(reader, functions[name].parameters if name in functions else {})
            if not reader.end_call():
                return
        if reader.calls > calls and (yield from reader.take(_END_CALL)):
            reader.commit()

    def grammar(self, builder: GrammarBuilder, functions: Sequence[Function], *, parallel: bool) -> str:
        text = builder.text
        each = (builder.literal(f"{one.name}>\n") + " " + _arguments_grammar(builder, one) for one in functions)
        ending, next_call = text(f"{_END_FUNCTION}\n{_END_CALL}"), text(f"\n{self.lead}{_FUNCTION}")
        call = builder.rule(f"({' | '.join(each)}) {ending}")
        return f"{call} ({next_call} {call})*" if parallel else call

    def _parse_arguments(self, reader: Reader, schema: Mapping[str, Any]) -> Parse[None]:
        """The object is left open if the reply ends first, so that a call that was cut off is no call."""
        reader.emit(Arguments, "{")
        separator = ""
        while (yield from reader.take(_PARAMETER)):
            key, _ = yield from reader.until(">")
            reader.consume(1)
            reader.consume(len((yield from reader.peek("\n"))))
            reader.emit(Arguments, f"{separator}{_to_json(key)}: ")
            if self.is_constrained and key in (listed := properties_of(schema)) and not _is_plain_string(listed[key]):
                reader.emit(Arguments, (yield from self._parse_text(reader)))
            else:
                yield from self._parse_value(reader, schema_of_property(schema, key), schema)
            reader.consume(len((yield from reader.peek(f"\n{_END_PARAMETER}", _END_PARAMETER))))
            separator = ", "
        if (yield from reader.take(_END_FUNCTION)) or (yield from reader.peek(_END_CALL, _FUNCTION)):
            reader.emit(Arguments, "}")

    def _parse_value(self, reader: Reader, schema: Any, root: Mapping[str, Any]) -> Parse[None]:
        nulls = [f"{null}{newline}</" for null in ("null", "None") for newline in ("", "\n")]
        may_be_null = may_be(None, schema, root) and (yield from reader.peek(*nulls))
        if may_be(str, schema, root) and not may_be_null:
            reader.emit(Arguments, '"')
            yield from self._parse_text(reader, lambda text: Arguments(_to_json(text)[1:-1]))
            reader.emit(Arguments, '"')
            return
        text = yield from self._parse_text(reader)
        value = parse_json(_PYTHON_CONSTANTS.get(text, text), otherwise=text)
        is_listed_string = value is not None and may_be(text, schema, root)
        reader.emit(Arguments, _to_json(text if is_listed_string else value))

    def _parse_text(self, reader: Reader, emit: Emit = None) -> Parse[str]:
        """Reads a value. If its closing tag is missing, it ends at the next parameter or at the end of the call."""
        if self.is_constrained:
            return (yield from reader.until(f"\n{_END_PARAMETER}", emit=emit))[0]
        ends, value = (_END_PARAMETER, _END_FUNCTION, _END_CALL, _FUNCTION), ""
        while True:
            text, tag = yield from reader.until(*ends, *(f"\n{end}" for end in (*ends, _PARAMETER)), emit=emit)
            value += text
            # A value may quote the end of a call. It does so if its own closing tag comes before the next parameter.
            may_be_quoted = tag.strip() in (_END_FUNCTION, _END_CALL, _FUNCTION)
            if not may_be_quoted or (yield from reader.first_of(_END_PARAMETER, _PARAMETER)) != _END_PARAMETER:
                return value
            value += reader.consume(len(tag), emit)


def _to_json(value: Any) -> str:
    """Half a surrogate pair, which an escape can spell, stays an escape."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _is_plain_string(schema: Any) -> bool:
    return constraining_keywords(schema) == {"type"} and schema["type"] == "string"


def _arguments_grammar(builder: GrammarBuilder, function: Function) -> str:
    """The listed parameters, in their order; and then any others, if the schema may have more that cannot be listed."""
    whole = resolved(function.parameters, function.parameters)
    required, properties = as_list(whole.get("required")), properties_of(function.parameters)
    unknown = constraining_keywords(whole) - _OBJECT_KEYWORDS
    if not properties and whole.get("additionalProperties", True) is not False and "properties" not in whole:
        unknown.add("no properties")
    if function.strict and (unknown or not all(key in list(properties) for key in required)):
        cause = min(unknown) if unknown else "a required name that is not among its properties"
        raise RequestError(
            f"the parameters of {function.name} cannot be enforced in this model's XML: they have {cause}"
        )
    if unwritable := [name for name in (function.name, *properties) if ">" in name or "\n" in name]:
        raise RequestError(f"this model's XML cannot hold the name {unwritable[0]!r:.80}")
    parts = []
    for key, schema in properties.items():
        closing, own = f"\n{_END_PARAMETER}", part_of(function.parameters, schema)
        description = f"the parameter {key} of {function.name}"
        if _is_plain_string(schema):
            value = builder.text_ending_in(closing)
        elif function.strict:
            value = f"{builder.json(own, description)} {builder.text(closing)}"
        else:
            value = f"{builder.json_if_possible(own, description, otherwise={})} {builder.text(closing)}"
        opening, newline = builder.literal(f"{_PARAMETER}{key}>\n"), builder.text("\n")
        parts.append(f"({opening} {value} {newline})" + ("" if key in required else "?"))
    if unknown or (not function.strict and whole.get("additionalProperties")):
        any_value = builder.text_ending_in(f"\n{_END_PARAMETER}")
        parts.append(rf'({builder.text(_PARAMETER)} /[^>\n]+/ ">\n" {any_value} "\n")*')
    return " ".join(parts)
