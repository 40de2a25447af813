"""Checks a conversation's messages, and puts them in the form that chat templates expect."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxinfer.errors import RequestError

Message = Mapping[str, Any]

MEDIA_KEYS = ("images", "image", "image_url", "videos", "audios", "files", "attachments")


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
