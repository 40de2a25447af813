"""Reshapes a conversation where a chat template would drop or refuse some of its messages."""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from jaxinfer.errors import RequestError

Message = Mapping[str, Any]

MEDIA_KEYS = ("images", "image", "image_url", "videos", "audios", "files", "attachments")

_PROBE = "probe7f3a"
_CALLS_TOKEN = "<|tool_call|>"  # Granite's, whose template takes calls only as content


def normalized(messages: object) -> Sequence[Message]:
    """Checks messages, and converts OpenAI's roles and fields to the forms that templates expect."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError(f"messages must be a non-empty list of dicts with role and content, not {messages!r:.80}")
    return _with_results_in_order([_normalize_message(index, message) for index, message in enumerate(messages)])


def _with_results_in_order(messages: Sequence[Message]) -> list[Message]:
    """Sorts tool results into the order of their calls. Most templates show no ids, so only the order pairs them."""
    ordered: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        calls = (ordered[-1].get("tool_calls") or ()) if ordered and are_results else ()
        call_positions = {str(call["id"]): position for position, call in enumerate(calls) if call.get("id")}
        ordered += sorted(run, key=lambda result: call_positions.get(str(result.get("tool_call_id")), len(calls)))
    return ordered


class HistoryFitter:
    """Learns what one template cannot show by rendering a few made-up conversations, and works around that."""

    def __init__(self, render: Callable[[Sequence[Message]], str], template_text: str) -> None:
        """`render` gives "" if the template refuses the messages."""
        self._render = render
        self._calls_token = _CALLS_TOKEN * (_CALLS_TOKEN in template_text)
        self._asks_for_tags = "<tool_call>" in template_text  # as SmolLM3's does, which takes calls only as content

    def fit(self, messages: Sequence[Message]) -> Sequence[Message]:
        for role in {message["role"] for message in messages} - {"system", "user", "assistant", "tool"}:
            if self._drops_role(role):
                raise RequestError(f"the chat template leaves out messages whose role is {role!r:.80}")
        if any(message["role"] == "tool" for message in messages) and self._drops_results:
            messages = [{**message, "role": "user"} if message["role"] == "tool" else message for message in messages]
        if any(message["role"] == "system" for message in messages) and not self._shows_any_system_message:
            messages = self._with_one_system_message(messages)
        most_calls = max(len(message.get("tool_calls") or ()) for message in messages)
        if most_calls and not self._shows_a_call and self._asks_for_tags:
            return list(map(_with_calls_in_tags, messages))
        if most_calls and not self._shows_a_call:
            return [with_calls_as_text(message, self._calls_token) for message in messages]
        return _with_one_call_a_turn(messages) if most_calls > 1 and not self._shows_two_calls else messages

    def _with_one_system_message(self, messages: Sequence[Message]) -> list[Message]:
        system_text = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
        non_system = [message for message in messages if message["role"] != "system"]
        if self._shows_first_system_message or not non_system or non_system[0]["role"] != "user":
            return [{"role": "system", "content": system_text}, *non_system]
        return [{**non_system[0], "content": f"{system_text}\n\n{non_system[0]['content']}"}, *non_system[1:]]

    @cached_property
    def _shows_any_system_message(self) -> bool:
        return self._shows_messages("system", "system", "user", "assistant", "system", "user")

    @cached_property
    def _shows_first_system_message(self) -> bool:
        return self._shows_messages("system", "user")

    @cached_property
    def _shows_a_call(self) -> bool:
        """Whether the template renders tool calls. Also true if it refuses the made-up call: it may take real calls."""
        text = self._render_calls(1)
        return not text or f"{_PROBE}0" in text

    @cached_property
    def _shows_two_calls(self) -> bool:
        return f"{_PROBE}1" in self._render_calls(2) or not self._render_calls(1)

    @cached_property
    def _drops_results(self) -> bool:
        text = self._render_calls(1)
        return bool(text) and f"{_PROBE}result" not in text

    def _drops_role(self, role: str) -> bool:
        """Whether the template omits messages of that role in silence. A refusal of the role raises its own error."""
        text_as_last = self._render([{"role": "user", "content": "go"}, {"role": role, "content": _PROBE}])
        text_as_first = self._render([{"role": role, "content": _PROBE}, {"role": "user", "content": "go"}])
        return bool(text_as_last) and _PROBE not in text_as_last + text_as_first

    def _shows_messages(self, *roles: str) -> bool:
        messages = [{"role": role, "content": f"{_PROBE}{index}"} for index, role in enumerate(roles)]
        text = self._render(messages)
        return all(message["content"] in text for message in messages)

    def _render_calls(self, count: int) -> str:
        ids = [f"call0000{index}" for index in range(count)]
        functions = [{"name": f"{_PROBE}{index}", "arguments": {}} for index in range(count)]
        calls = [
            {"id": call_id, "type": "function", "function": function}
            for call_id, function in zip(ids, functions, strict=True)
        ]
        assistant_message = {"role": "assistant", "content": "", "tool_calls": calls}
        results = [{"role": "tool", "tool_call_id": call_id, "content": f"{_PROBE}result"} for call_id in ids]
        return self._render([{"role": "user", "content": "go"}, assistant_message, *results])


def with_alternating_roles(messages: Sequence[Message]) -> list[Message]:
    """Joins each user message to a user message or tool result just before it.

    This is for a template that refuses a user message in those places.
    """
    joined: list[Message] = []
    for message in messages:
        if joined and message["role"] == "user" and joined[-1]["role"] in ("user", "tool"):
            joined[-1] = {**joined[-1], "content": f"{joined[-1]['content']}\n\n{message['content']}"}
        else:
            joined.append(message)
    return joined


def with_calls_as_text(message: Message, opening: str, closing: str = "") -> Message:
    if not message.get("tool_calls"):
        return message
    calls = json.dumps([call.get("function", call) for call in message["tool_calls"]], ensure_ascii=False)
    return {"role": message["role"], "content": f"{message['content']}{opening}{calls}{closing}"}


def _with_calls_in_tags(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    calls = (json.dumps(call.get("function", call), ensure_ascii=False) for call in message["tool_calls"])
    parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return {"role": message["role"], "content": "\n".join(filter(None, parts))}


def _with_one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Splits a message with several calls into one message for each call, each followed by its result."""
    waiting = list(messages)
    split = []
    while waiting:
        if len(calls := (message := waiting.pop(0)).get("tool_calls") or ()) < 2:
            split.append(message)
            continue
        results = []
        while waiting and waiting[0]["role"] == "tool":
            results.append(waiting.pop(0))
        for index, call in enumerate(calls):
            split.append({**({"role": "assistant", "content": ""} if index else message), "tool_calls": [call]})
            split += results[index : index + 1]
        split += results[len(calls) :]
    return split


def _normalize_message(index: int, given: Any) -> Message:
    message = dict(given) if isinstance(given, Mapping) else {}
    if message.get("role") == "developer":
        message["role"] = "system"
    if message.get("role") == "assistant" and message.get("tool_calls") and message.get("content") is None:
        message["content"] = ""
    if not all(isinstance(message.get(key), str) for key in ("role", "content")):
        raise RequestError(f"message {index} needs a role and a content, both text, and is {given!r:.80}")
    if unsupported := [key for key in (*MEDIA_KEYS, "function_call") if message.get(key)]:
        raise RequestError(f"message {index} has {unsupported[0]}, which is not supported")
    if message.get("reasoning_content") and not message["content"]:
        # gpt-oss's template calls the reasoning "thinking", and refuses it beside content.
        message["thinking"] = message["reasoning_content"]
    if calls := message.get("tool_calls"):
        if not (isinstance(calls, Sequence) and all(isinstance(call, Mapping) for call in calls)):
            raise RequestError(f"the tool_calls of message {index} must be a list of dicts, not {calls!r:.80}")
        message["tool_calls"] = [_with_parsed_arguments(index, call) for call in calls]
    return message


def _with_parsed_arguments(index: int, call: Mapping[str, Any]) -> Mapping[str, Any]:
    match call:
        case {"function": {"arguments": str(text)} as function}:
            try:
                return {**call, "function": {**function, "arguments": json.loads(text or "{}")}}
            except (ValueError, RecursionError):
                raise RequestError(f"the arguments of a call in message {index} are not JSON: {text!r:.80}") from None
    return call
