"""A conversation in a data file: OpenAI's messages, or ShareGPT's turns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.inputs.row_settings import from_cell
from jaxinfer.inputs.tables import column_key

Message = dict[str, Any]

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant")
_ROLES |= {"human": "user", "observation": "tool"}


def read_messages(key: str, value: Any) -> list[Message]:
    """Converts a cell of OpenAI's messages or ShareGPT's turns to messages. `key` names the column in errors."""
    if not (
        isinstance(value := from_cell(value), list) and value and all(isinstance(element, dict) for element in value)
    ):
        raise RequestError(f'"{key}" must be a list of objects with a role and a content, not {value!r:.80}')
    messages = []
    unanswered_call_ids = list[str]()
    for index, given in enumerate(value):
        fields = {column_key(name): field for name, field in given.items() if field is not None}
        role = fields.pop("role", fields.pop("from", None))
        content = fields.pop("content", fields.pop("value", None))
        if column_key(role) == "function_call":
            fields["tool_calls"] = _calls(content, index)
            content = None
            unanswered_call_ids = [call["id"] for call in fields["tool_calls"]]
        elif column_key(role) == "observation" and unanswered_call_ids:
            fields = {"tool_call_id": unanswered_call_ids.pop(0)} | fields
        messages.append(_message(role, content, fields))
    return messages


def as_openai_tools(tools: Any) -> Any:
    """Wraps the bare functions that ShareGPT's files list in OpenAI's tool format."""
    if not isinstance(tools, list):
        return tools
    return [
        {"type": "function", "function": tool} if isinstance(tool, dict) and "name" in tool else tool for tool in tools
    ]


def _message(role: Any, content: Any, fields: Mapping[str, Any]) -> Message:
    if column_key(role) not in _ROLES:
        raise RequestError(f"a message's role must be system, user, assistant or tool, not {role!r:.80}")
    if isinstance(content, list):
        content = list(map(_part, content))
        if all(part["type"] == "text" for part in content):
            content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str | list) and not (content is None and fields.get("tool_calls")):
        raise RequestError(f"a message's content must be text, not {content!r:.80}")
    return {"role": _ROLES[column_key(role)], "content": content or "", **fields}


def _part(part: Any) -> dict[str, Any]:
    match part:
        case {"text": str(text)}:
            return {"type": "text", "text": text}
        case (
            {"image": cell}
            | {"image_url": {"url": cell}}
            | {"type": "image", "url": cell}
            | {"type": "image", "path": cell}
        ):
            return {"type": "image", "image": picture_in_cell(cell)}
        case {"type": "image"}:
            return {"type": "image"}  # the picture is in a column of its own
    raise RequestError(f"only text and pictures are supported in a message, not {part!r:.80}")


def picture_in_cell(cell: Any) -> str | bytes:
    """A path, a `data:` URL or bytes. Hugging Face's datasets have an object with the bytes or the path."""
    match cell:
        case {"bytes": bytes(picture)} | {"path": str(picture)} | bytes(picture) | str(picture):
            return picture
    raise RequestError(f"a picture must be a path, a data: URL or bytes, not {cell!r:.80}")


def with_pictures(messages: Sequence[Message], pictures: Sequence[Any]) -> list[Message]:
    """Puts the pictures in the messages' parts that await one. With no such part, they open the first user message."""
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    if awaiting := sum(part == {"type": "image"} for part in parts):
        if awaiting != len(pictures):
            raise RequestError(f"the messages have places for {awaiting} pictures, and the row has {len(pictures)}")
        remaining = iter(pictures)
        return map_parts(
            messages, lambda part: part | {"image": next(remaining)} if part == {"type": "image"} else part
        )
    if not pictures:
        return list(messages)
    first = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    if first is None:
        raise RequestError("the row has a picture, and no user message to put it in")
    content = messages[first]["content"]
    content = [{"type": "text", "text": content}] if isinstance(content, str) else content
    opened = messages[first] | {"content": [*({"type": "image", "image": picture} for picture in pictures), *content]}
    return [*messages[:first], opened, *messages[first + 1 :]]


def map_parts(messages: Sequence[Message], change: Callable[[dict[str, Any]], dict[str, Any]]) -> list[Message]:
    return [
        message | {"content": list(map(change, message["content"]))}
        if isinstance(message["content"], list)
        else message
        for message in messages
    ]


def _calls(written: Any, turn: int) -> list[dict[str, Any]]:
    """Converts a `function_call` turn, a JSON call or a list of calls, to OpenAI's `tool_calls`.

    The ids have 9 characters, as Mistral's templates need.
    """
    calls = calls if isinstance(calls := from_cell(written), list) else [calls]
    if not calls or not all(isinstance(call, dict) and isinstance(call.get("name"), str) for call in calls):
        raise RequestError(f"a function_call must be JSON with a name and arguments, not {written!r:.80}")
    functions = [
        {"name": call["name"], "arguments": call.get("arguments", call.get("parameters", {}))} for call in calls
    ]
    return [
        {"id": f"c{turn:05}{index:03}", "type": "function", "function": function}
        for index, function in enumerate(functions)
    ]
