"""Chat templates, rendered in a sandbox with the names that transformers gives them."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxinfer.errors import ModelError, RequestError
from jaxinfer.loading.tools import spell_out

Message = Mapping[str, Any]
Tool = Mapping[str, Any]


class ChatTemplate:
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
            messages = messages if self.knows_tools else spell_out(messages, tools)
            return self._template.render({"documents": None, **variables, **fixed, "messages": messages})
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise RequestError(f"the chat template refused the messages: {error}") from error


def _check_messages(messages: object) -> None:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError(
            f"messages must be a list of one or more dicts with a role and a content, not {messages!r:.80}"
        )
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
