"""The typed events that a reply is parsed into."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from jaxinfer.outputs import ToolCall


@dataclass(frozen=True)
class TextDelta:
    """More text of some part of a reply."""

    text: str


class Reasoning(TextDelta):
    """More of the model's thinking."""


class Content(TextDelta):
    """More of the answer."""


class Arguments(TextDelta):
    """More of the open call's arguments, in JSON."""


@dataclass(frozen=True)
class CallStart:
    """A tool call has begun, and its name is known."""

    id: str
    name: str


@dataclass(frozen=True)
class CallEnd:
    """The open call has ended."""

    malformed: str | None = None  # the call's raw text, if its arguments are cut off or are not a JSON object


Event = Reasoning | Content | Arguments | CallStart | CallEnd


class Reply(NamedTuple):
    """A whole reply's parts."""

    reasoning: str
    content: str
    tool_calls: list[ToolCall]

    @classmethod
    def of(cls, events: Iterable[Event]) -> "Reply":
        """Joins the events. A malformed call counts as content."""
        reasoning = []
        content = []
        calls = []
        arguments = list[str]()
        for event in events:
            match event:
                case Reasoning(text):
                    reasoning.append(text)
                case Content(text) | CallEnd(str(text)):
                    content.append(text)
                case CallStart():
                    start = event
                    arguments = []
                case Arguments(text):
                    arguments.append(text)
                case CallEnd():
                    calls.append(ToolCall(start.name, "".join(arguments), start.id))
        return cls("".join(reasoning), "".join(content), calls)
