"""Checks a conversation's messages, and puts them in the form that chat templates expect."""

import itertools
import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxinfer.errors import RequestError

Message = Mapping[str, Any]

MEDIA_KEYS = ("images", "image", "image_url", "videos", "audios", "files", "attachments")

# Stands for a picture in a message's text, so that all else can treat content as text. No client can guess it.
PICTURE_MARK = secrets.token_hex(8)

_PICTURES = "_pictures"  # a message's key, inside `split_off_pictures`


def normalized(messages: object) -> Sequence[Message]:
    """Checks messages of text, and converts OpenAI's roles and fields to the forms that templates expect."""
    texts, pictures = split_off_pictures(messages)
    if pictures:
        raise RequestError("a message has a picture, and only text can be used here")
    return texts


def split_off_pictures(messages: object) -> tuple[list[Message], list[Any]]:
    """As `normalized`, with `PICTURE_MARK` in each picture's place. Also returns the pictures as given, in order."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError(f"messages must be a non-empty list of dicts with role and content, not {messages!r:.80}")
    ordered = _with_results_in_order([_normalize_message(index, message) for index, message in enumerate(messages)])
    pictures = [picture for message in ordered for picture in message[_PICTURES]]
    return [{key: value for key, value in message.items() if key != _PICTURES} for message in ordered], pictures


def with_marks_replaced(messages: Sequence[Message], texts: Iterable[str]) -> list[Message]:
    """Puts the texts, in order, in the places of the messages' pictures."""
    remaining = iter(texts)
    return [
        {**message, "content": re.sub(PICTURE_MARK, lambda _: next(remaining), message["content"])}
        for message in messages
    ]


def as_parts(message: Message) -> Message:
    """Gives a message the content that a template for pictures takes: a list of texts and pictures."""
    first, *later_texts = message["content"].split(PICTURE_MARK)
    parts = [{"type": "text", "text": first}] if first or not later_texts else []
    for text in later_texts:
        parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return {**message, "content": parts}


def _join_parts(index: int, parts: Sequence[Any]) -> tuple[str, list[Any]]:
    """Returns the content as one text, and its pictures. A newline goes between two texts."""
    pieces: list[str] = []
    pictures = []
    for part in parts:
        match part:
            case {"type": "text", "text": str(text)}:
                follows_text = pieces and pieces[-1] != PICTURE_MARK
                pieces.append(f"\n{text}" if follows_text else text)
            case (
                {"type": "image", "image": picture}
                | {"type": "image", "path": picture}
                | {"type": "image", "url": picture}
                | {"type": "image_url", "image_url": {"url": picture}}
            ):
                pieces.append(PICTURE_MARK)
                pictures.append(picture)
            case _:
                forms = '{"type": "text", "text": ...} or {"type": "image", "image": ...}'
                raise RequestError(f"each part of message {index} must be {forms}, not {part!r:.80}")
    return "".join(pieces), pictures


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
    message[_PICTURES] = []
    if isinstance(message.get("content"), list | tuple):
        message["content"], message[_PICTURES] = _join_parts(index, message["content"])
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
