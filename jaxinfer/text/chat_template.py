"""Renders conversations with a model's chat template, and keeps control tokens in messages from forging a turn.

`escape` puts a marker inside each spelling of a control token before the template sees it. What then still spells a
control token was written by the template. The codec removes the markers, and encodes the marked spellings as
ordinary text.
"""

import json
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, Literal, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxinfer.errors import ModelError, RequestError
from jaxinfer.text.efforts import EFFORTS
from jaxinfer.text.gemma_turns import GEMMA_CALL, with_corrected_turns, with_text_in_call_name
from jaxinfer.text.history import HistoryFitter, with_alternating_roles
from jaxinfer.text.messages import PICTURE_MARK, Message, as_parts
from jaxinfer.text.tool_schemas import NAME_SUFFIX, Tool, ToolFitter

# How a prompt ends: with the opening of the assistant's turn, after the last message, or inside it.
Ending = Literal["new turn", "closed", "open"]

_RENDERING_ERRORS = TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError
_PROBE_MESSAGES = ({"role": "user", "content": "probe7f3a"},)
_USUAL_VARIABLES: dict[str, Any] = {"add_generation_prompt": True, "tools": None}

MARKER = secrets.token_hex(8)  # no client can guess it, and a template's `tojson` and `trim` leave it whole
_OPEN_END = secrets.token_hex(8)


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
            variables = {node.name for node in parsed.find_all(nodes.Name)}
            self.knows_tools = "tools" in variables
            self._knows_documents = "documents" in variables
            self._template = environment.from_string(parsed, globals={**names, **special_tokens})
        except TemplateSyntaxError as error:
            raise ModelError(f"the chat template is not valid at line {error.lineno}: {error.message}") from error
        self._history = HistoryFitter(self._try_render, text)
        self._tools = ToolFitter(lambda tools: self._try_render(_PROBE_MESSAGES, tools=tools), text)
        self._has_gemma_calls = GEMMA_CALL in text

    @cached_property
    def efforts(self) -> list[str]:
        """The values of `reasoning_effort` that the template does not refuse."""
        return [
            effort
            for effort in EFFORTS
            if self._try_render(_PROBE_MESSAGES, reasoning_effort=effort, enable_thinking=effort != "none")
        ]

    @property
    def shows_messages(self) -> bool:
        """False for a text that is not a chat template at all."""
        return _PROBE_MESSAGES[0]["content"] in self._try_render(_PROBE_MESSAGES)

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool], variables: Mapping[str, Any], ending: Ending
    ) -> str:
        """The conversation as text. The messages must have passed through `normalized`."""
        fixed_variables = {
            "add_generation_prompt": ending == "new turn",
            "tools": list(map(self._tools.fit, tools)) if tools and self.knows_tools else None,
        }
        if reserved := variables.keys() & {"messages", *fixed_variables, *self._template.globals}:
            raise RequestError(f"the chat template's {min(reserved)} cannot be set")
        if variables.get("documents") and not self._knows_documents:
            raise RequestError("this model's chat template has no place for documents; put them in a message")
        if ending == "open":
            messages = [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + _OPEN_END}]
        variables = {"documents": None, **variables, **fixed_variables}
        messages = self._history.fit(messages)
        if self._has_gemma_calls and self._history.puts_text_after_results:
            messages = list(map(with_text_in_call_name, messages))
        try:
            text = self._template.render(variables, messages=self._as_taken(messages))
        except _RENDERING_ERRORS as error:
            if not (text := self._try_render(with_alternating_roles(messages), **variables)):
                raise RequestError(f"the chat template refused the messages: {error}") from error
        if self._has_gemma_calls:
            text = with_corrected_turns(text)
        if ending == "open" and _OPEN_END not in text:
            raise RequestError("the chat template leaves the last message out, so it cannot be continued")
        return text.partition(_OPEN_END)[0].replace(NAME_SUFFIX, "")

    def _try_render(self, messages: Sequence[Message], /, **variables: Any) -> str:
        """Renders the messages, or returns "" if the template refuses them."""
        try:
            return self._template.render(_USUAL_VARIABLES | variables, messages=self._as_taken(messages))
        except _RENDERING_ERRORS:
            return ""

    def _as_taken(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Splits a message's content into parts if it has a picture, or if the template shows nothing but parts."""
        return [
            as_parts(message) if self._needs_parts or PICTURE_MARK in message.get("content", "") else message
            for message in messages
        ]

    @cached_property
    def _needs_parts(self) -> bool:
        def shows(message: Message) -> bool:
            try:
                return _PROBE_MESSAGES[0]["content"] in self._template.render(_USUAL_VARIABLES, messages=[message])
            except _RENDERING_ERRORS:
                return False

        return not shows(_PROBE_MESSAGES[0]) and shows(as_parts(_PROBE_MESSAGES[0]))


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


def escape(value: Any, spellings: Iterable[str]) -> Any:
    """Puts `MARKER` inside each of the spellings, in every string of a JSON-like value."""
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
