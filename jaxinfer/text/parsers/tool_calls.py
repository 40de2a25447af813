"""Reads tool calls as models write them: JSON in one of a few spellings, or Qwen's XML."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


class ToolCall(NamedTuple):
    """A call that the model made: a function's name, and its arguments."""

    name: str
    arguments: str  # a JSON object


def read_calls(text: str, tools: Sequence[Mapping[str, Any]]) -> list[ToolCall]:
    """Returns all the calls in the text, or none if it holds anything else."""
    if tagged := _FUNCTION.fullmatch(text):
        name, parameters = tagged.groups()
        value = {key: _typed(one, name, key, tools) for key, one in _PARAMETER.findall(parameters)}
        return [_call(name, value)]
    value = _parsed(text)
    calls = [_from_json(item) for item in (value if isinstance(value, list) else [value])]
    return [call for call in calls if call] if all(calls) else []


def _from_json(item: Any) -> ToolCall | None:
    match item:
        case {"name": str(name), "arguments": arguments} | {"name": str(name), "parameters": arguments}:
            arguments = _parsed(arguments) if isinstance(arguments, str) else arguments
            return _call(name, arguments) if isinstance(arguments, dict) else None
        case {"name": str(name), **rest} if not rest:
            return _call(name, {})
    return None


def _call(name: str, arguments: dict[str, Any]) -> ToolCall:
    return ToolCall(name, json.dumps(arguments, ensure_ascii=False))


def _typed(text: str, name: str, parameter: str, tools: Sequence[Mapping[str, Any]]) -> Any:
    """XML does not quote strings, so only the tool's schema tells "7" from 7."""
    for tool in tools:
        match tool["function"]:
            case {"name": offered, "parameters": {"properties": dict(properties)}} if offered == name:
                if isinstance(schema := properties.get(parameter), dict) and schema.get("type") == "string":
                    return text
    return _parsed({"True": "true", "False": "false", "None": "null"}.get(text, text), otherwise=text)


def _parsed(text: str, otherwise: Any = None) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return otherwise
