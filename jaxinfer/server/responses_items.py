"""The input items of the Responses API, and how they become chat messages."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from jaxinfer.server.content import CallArguments, Parts, hosted_step_note, join_texts, message_of, tool_call
from jaxinfer.server.fields import Fields, Json
from jaxinfer.server.responses_tools import BUILT_INS, ResponsesTool
from jaxinfer.server.schema import Items
from jaxinfer.server.tools import ClientTool, describe_loaded, qualified_name
from jaxinfer.text.messages import MEDIA_KEYS

LOADED_TOOLS = "loaded_tools"  # the key of a message's `ClientTool`s, which the model may call from then on


class _Item(Fields):
    id: str = ""

    unused = {"status", "phase", "encrypted_content", "summary", "parsed_arguments", "caller", "async", "execution"}
    unused |= {"created_by", "environment", "max_output_length"}


class _Message(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts

    elsewhere = {*MEDIA_KEYS, "tool_calls"}

    def as_message(self) -> Json:
        return message_of(self.role, self.content)


class _Reasoning(_Item):
    type: Literal["reasoning"]
    content: Parts = []

    def as_message(self) -> Json:
        return {"role": "assistant", "content": "", "reasoning_content": join_texts(self.content)}


class _Call(_Item):
    status: str = "completed"

    def calling(self, call_id: str | None, name: str, arguments: Json | None) -> Json:
        """The assistant's message with this call. A call that was cut off has no arguments."""
        call = tool_call(call_id, name, None if self.status == "incomplete" else arguments)
        return {"role": "assistant", "content": "", "tool_calls": [call]}


class _NamedCall(_Call):
    call_id: str
    name: str
    namespace: str | None = None

    def with_arguments(self, arguments: Json | None) -> Json:
        return self.calling(self.call_id, qualified_name(self.name, self.namespace), arguments)


class _FunctionCall(_NamedCall):
    type: Literal["function_call"]
    arguments: CallArguments

    def as_message(self) -> Json:
        return self.with_arguments(self.arguments)


class _CustomCall(_NamedCall):
    type: Literal["custom_tool_call"]
    input: str

    def as_message(self) -> Json:
        return self.with_arguments({"input": self.input})


class _BuiltInCall(_Call):
    type: Literal["tool_search_call", "shell_call", "local_shell_call", "apply_patch_call"]
    call_id: str | None = None
    arguments: CallArguments = None
    action: CallArguments = None
    operation: CallArguments = None

    def as_message(self) -> Json:
        kind = self.type.removesuffix("_call")
        return self.calling(self.call_id, kind, getattr(self, BUILT_INS[kind].key) or None)


class _CallOutput(_Item):
    type: Literal["function_call_output", "custom_tool_call_output", "local_shell_call_output"]
    call_id: str | None = None
    output: Parts

    unused = _Item.unused | {"name", "namespace"}

    def as_message(self) -> Json:
        return message_of("tool", self.output) | {"tool_call_id": self.call_id or self.id}


class _BuiltInOutput(_Item):
    type: Literal["shell_call_output", "apply_patch_call_output"]
    call_id: str
    output: Any = None
    status: str | None = None

    def as_message(self) -> Json:
        result = self.model_dump(include={"status", "output"}, exclude_none=True)
        return {"role": "tool", "tool_call_id": self.call_id, "content": json.dumps(result, ensure_ascii=False)}


class _LoadedTools(_Item):
    type: Literal["tool_search_output", "additional_tools"]
    call_id: str | None = None
    tools: Items[ResponsesTool]

    unused = _Item.unused | {"role"}

    def as_message(self) -> Json:
        tools = [tool for definition in self.tools for tool in definition.client_tools()]
        message = {"content": describe_loaded(tools), LOADED_TOOLS: tools}
        if self.type == "additional_tools":
            return {"role": "system", **message}
        return {"role": "tool", "tool_call_id": self.call_id, **message}


class _HostedItem(BaseModel):
    """A step of a hosted tool, in a conversation that began on another server."""

    type: Literal[
        "web_search_call",
        "file_search_call",
        "code_interpreter_call",
        "image_generation_call",
        "computer_call",
        "computer_call_output",
        "clock_call",
        "clock_call_output",
        "mcp_list_tools",
        "mcp_call",
        "mcp_approval_request",
        "mcp_approval_response",
    ]

    def as_message(self) -> Json:
        return {"role": "assistant", "content": hosted_step_note(self.type)}


class _TimeReminder(_Item):
    type: Literal["current_time_reminder"]
    current_time: str

    def as_message(self) -> Json:
        return {"role": "system", "content": f"The time is {self.current_time}."}


class ItemReference(_Item):
    """Stands for an item of a stored response."""

    type: Literal["item_reference"]


def _with_types(given: Any) -> Any:
    """Expands the input's shorthands: it may be one string, and a message or a reference may leave out its `type`."""

    def with_type(item: Any) -> Any:
        if not isinstance(item, dict) or item.get("type"):
            return item
        return item | {"type": "item_reference" if item.keys() - {"type"} == {"id"} else "message"}

    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    return list(map(with_type, items)) if isinstance(items, list) else items


_AnyCall = _FunctionCall | _CustomCall | _BuiltInCall
_AnyOutput = _CallOutput | _BuiltInOutput | _LoadedTools
_AnyItem = _Message | _Reasoning | _AnyCall | _AnyOutput | _HostedItem | _TimeReminder | ItemReference


class Input(Fields):
    """A list of items."""

    input: Annotated[Items[Annotated[_AnyItem, Field(discriminator="type")]], BeforeValidator(_with_types)] = []


def as_messages(items: Iterable[Any]) -> list[Json]:
    """Converts items to chat messages. An assistant's reasoning, text and calls in a row make one message."""
    messages: list[Json] = []
    for item in items:
        message = item.as_message()
        if message["role"] != "assistant":
            messages.append(message)
            continue
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        turn = messages[-1]
        if "tool_calls" in message:
            turn.setdefault("tool_calls", []).extend(message["tool_calls"])
        for key in ("content", "reasoning_content"):
            if text := message.get(key):
                turn[key] = f"{turn[key]}\n{text}" if turn.get(key) else text
    return messages


def loaded_tools(messages: Iterable[Json]) -> list[ClientTool]:
    # In a stored response, JSON has turned each tool into a list.
    return [ClientTool(*tool) for message in messages for tool in message.get(LOADED_TOOLS, ())]
