"""A conversation in a data file: OpenAI's messages, or ShareGPT's turns."""

from collections.abc import Mapping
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
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise RequestError(f"only text is supported in a message, not {content!r:.80}")
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str) and not (content is None and fields.get("tool_calls")):
        raise RequestError(f"a message's content must be text, not {content!r:.80}")
    return {"role": _ROLES[column_key(role)], "content": content or "", **fields}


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
