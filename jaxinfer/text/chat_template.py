"""Renders conversations with a model's chat template, and keeps control tokens in messages from forging a turn.

`escape` puts a marker inside each spelling of a control token before the template sees it. What then still spells a
control token was written by the template. The codec removes the markers, and encodes what they were in as ordinary
text.
"""

import itertools
import json
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxinfer.errors import ModelError, RequestError

Message = Mapping[str, Any]
Tool = Mapping[str, Any]

_INSTRUCTIONS = """You can call these functions:
<tools>{tools}</tools>

Answer in plain words when you have the results, or need no function. To call functions, reply with nothing but this:
<tool_call>[{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}]</tool_call>"""
# In words, as a small model copies any tag that it sees.
_RESULT, _AFTER_RESULTS = "The function returned: {content}\n", "Answer in plain words if that is enough."

MARKER = secrets.token_hex(8)  # no client can guess it, and a template's `tojson` and `trim` leave it whole


class ChatTemplate:
    """A model's Jinja chat template, rendered in a sandbox with the names that transformers gives it."""

    def __init__(self, text: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
        try:
            parsed = environment.parse(text)
            self.knows_tools = any(node.name == "tools" for node in parsed.find_all(nodes.Name))
            # gpt-oss's adds it to a string. OpenAI's API lets a tool go without.
            self._needs_descriptions = "+ tool.description" in text
            self._template = environment.from_string(parsed, globals={**names, **special_tokens})
        except TemplateSyntaxError as error:
            raise ModelError(f"the chat template is not valid at line {error.lineno}: {error.message}") from error

    def render(self, messages: Sequence[Message], tools: Sequence[Tool], variables: Mapping[str, Any]) -> str:
        """The conversation as text, up to where the assistant speaks next."""
        _check_messages(messages)
        if self._needs_descriptions:
            tools = [{**tool, "function": {"description": "", **tool["function"]}} for tool in tools]
        fixed = {"add_generation_prompt": True, "tools": tools if tools and self.knows_tools else None}
        if taken := variables.keys() & {"messages", *fixed, *self._template.globals}:
            raise RequestError(f"the chat template's {min(taken)} cannot be set")
        try:
            messages = messages if self.knows_tools else tools_as_plain_messages(messages, tools)
            return self._template.render({"documents": None, **variables, **fixed, "messages": messages})
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise RequestError(f"the chat template refused the messages: {error}") from error


def _check_messages(messages: object) -> None:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError(f"messages must be a non-empty list of dicts with role and content, not {messages!r:.80}")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise RequestError(f"message {index} needs a role and a content, both text, and is {message!r:.80}")


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's words for training. Here it only passes them through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def tools_as_plain_messages(
    messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]]
) -> list[Mapping[str, Any]]:
    """Writes tools, their calls and their results as text, for a chat template that knows no tools."""
    plain: list[Mapping[str, Any]] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = "".join(_RESULT.format(content=message["content"]) for message in run)
            plain.append({"role": "user", "content": results + _AFTER_RESULTS})
        else:
            plain += map(_with_calls_as_text, run)
    if not tools:
        return plain
    instructions = _INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False))
    if plain[0]["role"] == "system":
        return [{**plain[0], "content": f"{plain[0]['content']}\n\n{instructions}"}, *plain[1:]]
    return [{"role": "system", "content": instructions}, *plain]


def _with_calls_as_text(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not message.get("tool_calls"):
        return message
    calls = json.dumps([call.get("function", call) for call in message["tool_calls"]], ensure_ascii=False)
    return {"role": message["role"], "content": f"{message['content']}<tool_call>{calls}</tool_call>"}


def escape(value: Any, spellings: Iterable[str]) -> Any:
    """Marks those spellings in every string of a JSON-like value."""
    strings: list[str] = []
    _map_strings(strings.append, value)
    everything = "\n".join(strings)
    present = [spelling for spelling in spellings if spelling in everything]

    def mark(text: str) -> str:
        for spelling in present:
            text = text.replace(spelling, spelling[0] + MARKER + spelling[1:])
        return text

    return _map_strings(mark, value) if present else value


def unescape(text: str) -> str:
    return text.replace(MARKER, "")


def _map_strings(function: Callable[[str], Any], value: Any) -> Any:
    if isinstance(value, str):
        return function(value)
    if isinstance(value, Mapping):
        return {_map_strings(function, key): _map_strings(function, item) for key, item in value.items()}
    return [_map_strings(function, item) for item in value] if isinstance(value, Sequence) else value
