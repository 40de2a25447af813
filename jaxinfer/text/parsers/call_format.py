"""The interface of a format of tool calls."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxinfer.text.grammar import GrammarBuilder
from jaxinfer.text.parsers.reader import Parse, Reader


class Function(NamedTuple):
    """A tool that the model may call."""

    name: str
    parameters: Mapping[str, Any]  # a JSON Schema
    strict: bool  # the schema must be enforced whole, or refused


class CallFormat(ABC):
    """One way to write tool calls: how to parse it, and its grammar."""

    openings: tuple[str, ...]  # what a call may begin with, anywhere in the content; with none, it begins the content
    trigger: str  # the text, or the control token, that makes what follows a call
    lead = ""  # what a model usually writes before the trigger

    @abstractmethod
    def parse(self, reader: Reader, functions: Mapping[str, Function]) -> Parse[None]:
        """Reads calls, from their opening on. Whatever it leaves uncommitted is read again as content."""

    @abstractmethod
    def grammar(self, builder: GrammarBuilder, functions: Sequence[Function], *, parallel: bool) -> str:
        """The expression for all that follows the trigger: one call, or with `parallel`, one or more."""


def arguments_grammar(builder: GrammarBuilder, function: Function) -> str:
    """A function's arguments, as a JSON object."""
    schema, description = {**function.parameters, "type": "object"}, f"the parameters of {function.name}"
    if function.strict:
        return builder.json(schema, description)
    return builder.json_if_possible(schema, description, otherwise={"type": "object"})
