"""Splits a streamed reply into reasoning, answer and tool calls. How it was cut into chunks changes nothing."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxinfer.text.parsers.tool_calls import ToolCall, read_calls

THINK, _END_THINK = "<think>", "</think>"
_CALL, _END_CALL = "<tool_call>", "</tool_call>"
_JSON_OPENING, _NOTHING_YET = re.compile(r"\s*\[?\s*\{"), re.compile(r"\s*\[?\s*")


@dataclass
class ReplyParts:
    """The reasoning, answer text and tool calls in a piece of a reply."""

    thinking: str = ""
    answer: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """A state machine that splits streamed text into `ReplyParts`. Each state is a method that consumes text."""

    def __init__(self, tools: Sequence[Mapping[str, Any]], *, thinking: bool) -> None:
        """`thinking` says that the prompt has opened the thought already."""
        self._tools = tools
        self._state: Callable[[], bool] = self._after_space(self._thought) if thinking else self._start
        self._held, self._ended, self._parts = "", False, ReplyParts()
        self._opening = ""  # of the call in progress, with the space before it

    def push(self, text: str, *, last: bool) -> ReplyParts:
        self._held, self._ended, self._parts = self._held + text, last, ReplyParts()
        while self._state():
            pass
        return self._parts

    def _start(self) -> bool:
        text = self._held.lstrip()
        if text.startswith(THINK):
            self._held = text.removeprefix(THINK)
            return self._go(self._after_space(self._thought))
        return (self._ended or not THINK.startswith(text)) and self._go(self._bare_calls)

    def _thought(self) -> bool:
        text, tag = self._up_to(_END_THINK)
        self._parts.thinking += text
        return bool(tag) and self._go(self._after_space(self._bare_calls))

    def _bare_calls(self) -> bool:
        """Llama 3 and Mistral answer with the JSON alone. Only its end can tell that from any other JSON."""
        if self._tools and not self._ended and (_NOTHING_YET.fullmatch(self._held) or _JSON_OPENING.match(self._held)):
            return False
        calls = read_calls(self._held, self._tools) if self._tools and _JSON_OPENING.match(self._held) else []
        if calls and {call.name for call in calls} <= {tool["function"]["name"] for tool in self._tools}:
            self._parts.calls, self._held = calls, ""
        return self._go(self._answer)

    def _answer(self) -> bool:
        if not self._tools:
            self._parts.answer, self._held = self._parts.answer + self._held, ""
            return False
        text, self._opening = self._up_to(_CALL)
        self._parts.answer += text
        return bool(self._opening) and self._go(self._call)

    def _call(self) -> bool:
        inside, closing, rest = self._held.partition(_END_CALL)
        if not (closing or self._ended):
            return False
        self._held = rest
        if calls := read_calls(inside, self._tools):
            self._parts.calls += calls
            return self._go(self._after_space(self._answer))
        self._parts.answer += self._opening + inside + closing
        return self._go(self._answer)

    def _after_space(self, state: Callable[[], bool]) -> Callable[[], bool]:
        def skip() -> bool:
            self._held = self._held.lstrip()
            return bool(self._held) and self._go(state)

        return skip

    def _go(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True

    def _up_to(self, tag: str) -> tuple[str, str]:
        """Takes the text before the tag, and the tag with the space before it. It holds what may yet become those."""
        before, found, after = self._held.partition(tag)
        if found:
            text, self._held = before.rstrip(), after
            return text, before[len(text) :] + tag
        begun = next(size for size in range(len(tag) - 1, -1, -1) if before.endswith(tag[:size]))
        text = before if self._ended else before[: len(before) - begun].rstrip()
        self._held = before[len(text) :]
        return text, ""
