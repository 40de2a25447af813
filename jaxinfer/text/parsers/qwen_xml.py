"""The calls of Qwen3-Coder and Qwen3.5: `<function=f><parameter=city>Oslo</parameter></function>`, in `<tool_call>`.

Strings are not quoted, so only the tool's schema tells "94110" from 94110.
"""

import functools
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxinfer.text.grammar import GrammarBuilder
from jaxinfer.text.json_schema import lists_string, schema_of_property, stated_types
from jaxinfer.text.parsers.call_format import CallFormat, Function
from jaxinfer.text.parsers.events import Arguments
from jaxinfer.text.parsers.reader import Emit, Parse, Reader, parse_json
from jaxinfer.text.parsers.xml_grammar import (
    END_PARAMETER,
    PARAMETER,
    PYTHON_CONSTANTS,
    UNSUPPORTED,
    parameters_grammar,
)
from jaxinfer.text.schema.validation import Validator

_CALL = "<tool_call>"
_END_CALL = "</tool_call>"
_FUNCTION = "<function="
_END_FUNCTION = "</function>"
_CALL_TAGS = _END_FUNCTION, _END_CALL, _FUNCTION  # each of them ends a function's parameters
_NULLS = [f"{null}{newline}</" for null in ("null", "None") for newline in ("", "\n")]
_MOST_READINGS = 64  # the most combinations of its values' JSON readings that are tried for one call
_JSON_STARTS = {"null": _NULLS, "array": ["["], "object": ["{"]}


@dataclass(frozen=True)
class XmlCalls(CallFormat):
    """Calls in Qwen's XML. Their arguments are turned into JSON as they come."""

    is_constrained: bool = False  # then a grammar has held each value to its schema, and closed it

    openings = (_CALL, _FUNCTION)
    trigger = _FUNCTION
    lead = f"{_CALL}\n"
    unsupported = UNSUPPORTED
    ends_thought = True

    def parse(self, reader: Reader, functions: Mapping[str, Function]) -> Parse[None]:
        is_tagged = yield from reader.take(_CALL)
        calls_before = reader.calls
        while (yield from reader.take(_FUNCTION)):
            name, _ = yield from reader.until(">", "\n")
            if not (reader.consume(1) == ">" and (is_tagged or name in functions)):
                return
            yield from reader.skip_space()
            if not (yield from reader.peek(PARAMETER, _END_FUNCTION)):
                return
            reader.start_call(name)
            yield from self._parse_arguments(reader, functions[name].parameters if name in functions else {})
            if not reader.end_call():
                return
        if reader.calls > calls_before and (yield from reader.take(_END_CALL)):
            reader.commit()

    def grammar(self, builder: GrammarBuilder, functions: Sequence[Function], *, parallel: bool) -> str:
        text = builder.text
        calls = (
            builder.literal(f"{function.name}>\n") + " " + parameters_grammar(builder, function)
            for function in functions
        )
        ending = text(f"{_END_FUNCTION}\n{_END_CALL}")
        next_call = text(f"\n{self.lead}{_FUNCTION}")
        call = builder.rule(f"({' | '.join(calls)}) {ending}")
        return f"{call} ({next_call} {call})*" if parallel else call

    def _parse_arguments(self, reader: Reader, schema: Mapping[str, Any]) -> Parse[None]:
        """Emits the parameters as a JSON object.

        The object is left unclosed if the reply ends first, so that a call that was cut off counts as malformed.
        """
        # Where schemas are combined, one value's type may depend on another value, so all values are read first.
        reads_all_first = self.is_constrained and any(key in schema for key in ("anyOf", "oneOf", "allOf"))
        reader.emit(Arguments, "{")
        separator = ""
        readings = list[list[str]]()
        while (yield from reader.take(PARAMETER)):
            key, _ = yield from reader.until(">")
            reader.consume(1)
            has_own_lines = bool(reader.consume(len((yield from reader.peek("\n")))))
            read_text = functools.partial(self._parse_text, reader, has_own_lines=has_own_lines)
            head = f"{separator}{_to_json(key)}: "
            value_schema = schema_of_property(schema, key)
            if reads_all_first:
                readings.append(
                    [head + value for value in _json_readings((yield from read_text()), value_schema, schema)]
                )
            else:
                reader.emit(Arguments, head)
                yield from self._parse_value(reader, read_text, value_schema, schema)
            reader.consume(len((yield from reader.peek(f"\n{END_PARAMETER}", END_PARAMETER))))
            separator = ", "
        if readings:
            candidates = list(map("".join, itertools.islice(itertools.product(*readings), _MOST_READINGS)))
            validator = Validator(schema)
            valid = (candidate for candidate in candidates if not validator.fault_in_text(f"{{{candidate}}}"))
            reader.emit(Arguments, next(valid, candidates[0]))
        if (yield from reader.take(_END_FUNCTION)) or (yield from reader.peek(_END_CALL, _FUNCTION)):
            reader.emit(Arguments, "}")

    def _parse_value(
        self, reader: Reader, read_text: Callable[..., Parse[str]], schema: Any, root: Mapping[str, Any]
    ) -> Parse[None]:
        """Reads one value and emits it as JSON. A value that can only be a string is streamed as it is written."""
        types = stated_types(schema, root)
        json_starts = [start for name, starts in _JSON_STARTS.items() if name in types for start in starts]
        may_be_json = types & {"number", "integer", "boolean"} or (yield from reader.peek(*json_starts))
        if "string" in types and not may_be_json:
            reader.emit(Arguments, '"')
            yield from read_text(lambda text: Arguments(_to_json(text)[1:-1]))
            reader.emit(Arguments, '"')
            return
        readings = _json_readings((yield from read_text()), schema, root)
        if self.is_constrained and len(readings) > 1:
            validator = Validator(root)
            readings = [text for text in readings if validator.filter_valid([json.loads(text)], schema)] or readings
        reader.emit(Arguments, readings[0])

    def _parse_text(self, reader: Reader, emit: Emit = None, *, has_own_lines: bool) -> Parse[str]:
        """Reads the text of a value.

        If its closing tag is missing, the value ends at the next parameter or at the end of the call.
        """
        if self.is_constrained:
            return (yield from reader.until(f"\n{END_PARAMETER}", emit=emit))[0]
        ends = (END_PARAMETER, *_CALL_TAGS)
        value = ""
        while True:
            text, tag = yield from reader.until(*ends, *(f"\n{end}" for end in (*ends, PARAMETER)), emit=emit)
            value += text
            if not (tag and (yield from _is_quoted(reader, tag, has_own_lines=has_own_lines))):
                return value
            value += reader.consume(len(tag), emit)


def _json_readings(text: str, schema: Any, root: Mapping[str, Any]) -> list[str]:
    """The JSON values that a parameter's text may stand for, with the likelier first."""
    as_string = _to_json(text)
    if text in PYTHON_CONSTANTS:
        value = PYTHON_CONSTANTS[text]
        as_json = json.dumps(PYTHON_CONSTANTS[text])
    elif (value := parse_json(text, otherwise=text)) is text:
        return [as_string]
    else:
        as_json = text.strip()  # a float may not hold the number
    is_scalar = isinstance(value, int | float | str)
    return [as_string, as_json] if is_scalar and lists_string(text, schema, root) else [as_json, as_string]


def _is_quoted(reader: Reader, tag: str, *, has_own_lines: bool) -> Parse[bool]:
    """Whether the next tag is literal text inside a value, as it is if the value's closing tag is still to come."""
    if tag.strip() == PARAMETER:
        return False
    if tag.strip() != END_PARAMETER:
        return (yield from reader.first_of(END_PARAMETER, PARAMETER, after=len(tag))) == END_PARAMETER
    if not (yield from reader.follows(len(tag), PARAMETER, *_CALL_TAGS)):
        return (yield from reader.first_of(END_PARAMETER, after=len(tag))) != ""
    # Where a value has lines of its own, tags that share a line with its text and with each other are quoted.
    if not has_own_lines or tag.startswith("\n") or reader.pending[len(tag)] == "\n":
        return False
    return (
        yield from reader.first_of(END_PARAMETER, f"\n{PARAMETER}", f"\n{_FUNCTION}", after=len(tag))
    ) == END_PARAMETER


def _to_json(value: Any) -> str:
    """Dumps JSON with non-ASCII text unescaped, except half a surrogate pair, which stays an escape."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
