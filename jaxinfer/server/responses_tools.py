"""The tools of the Responses API, and the output item that a call of each becomes."""

from typing import Any, Literal, NamedTuple

from pydantic import Field

from jaxinfer.server.fields import Fields, Json
from jaxinfer.server.schema import Items
from jaxinfer.server.tools import (
    INTEGER,
    STRING,
    ClientTool,
    CustomDefinition,
    FunctionDefinition,
    custom_input,
    object_schema,
    tool_union,
)
from jaxinfer.text.parsers.reader import parse_json

_LONGEST_NAMESPACE = 256  # characters, which the name of each of its tools repeats
_STRINGS = {"type": "array", "items": STRING}
_DIFF = (
    "For a new file, its lines, each after a +. For an update, hunks that each start with a line of @@, "
    "in which a line starts with a space if it stays, - if it goes, and + if it is new."
)


class _BuiltIn(NamedTuple):
    """A tool whose form OpenAI defines, and that the client runs."""

    key: str  # the field of a call's item that holds the arguments
    description: str
    parameters: Json


BUILT_INS = {
    "tool_search": _BuiltIn("arguments", "Finds more tools.", object_schema({"query": STRING}, "query")),
    "shell": _BuiltIn(
        "action",
        "Runs shell commands, one after another.",
        object_schema({"commands": _STRINGS, "timeout_ms": INTEGER, "max_output_length": INTEGER}, "commands"),
    ),
    "local_shell": _BuiltIn(
        "action",
        "Runs a program. The command is a list of the program and its arguments.",
        object_schema({"command": _STRINGS, "working_directory": STRING, "timeout_ms": INTEGER}, "command"),
    ),
    "apply_patch": _BuiltIn(
        "operation",
        "Creates, updates or deletes one file.",
        object_schema(
            {
                "type": STRING | {"enum": ["create_file", "update_file", "delete_file"]},
                "path": STRING,
                "diff": STRING | {"description": _DIFF},
            },
            *("type", "path", "diff"),
        ),
    ),
}


class _Function(FunctionDefinition):
    type: Literal["function"]
    name: str = ""  # optional, so that a tool of a wrong type is refused for its type, and not for a missing name


class _Custom(CustomDefinition):
    type: Literal["custom"]


class _BuiltInTool(Fields):
    type: str
    description: str = ""  # this and the parameters are for `tool_search`
    parameters: Json | None = None

    unused = {"execution", "environment", "allowed_callers"}

    def client_tools(self) -> list[ClientTool]:
        built_in = BUILT_INS[self.type]
        function = {
            "name": self.type,
            "description": self.description or built_in.description,
            "parameters": self.parameters or built_in.parameters | {"additionalProperties": False},
            "strict": self.type != "tool_search",  # the client's types fix the fields of these calls
        }
        return [ClientTool(self.type, function)]


def _kind_of(fields: Json) -> str:
    match fields:
        case {"type": "tool_search", "execution": "client"}:
            return "built-in"
        case {"type": "tool_search"} | {
            "type": "shell",
            "environment": {"type": "container_auto" | "container_reference"},
        }:
            return "hosted"
        case {"type": str(kind)} if kind in BUILT_INS:
            return "built-in"
        case {"type": "function" | "custom" | "namespace" as kind}:
            return kind
    return "unknown"


_Member: Any = tool_union({"function": _Function, "custom": _Custom}, _kind_of)


class _Namespace(Fields):
    type: Literal["namespace"]
    name: str = Field(max_length=_LONGEST_NAMESPACE)
    description: str = ""
    tools: Items[_Member]

    def client_tools(self) -> list[ClientTool]:
        """The namespace's description goes with its first tool. Repeating it for each tool would cost many tokens."""
        tools = [tool._replace(namespace=self.name) for member in self.tools for tool in member.client_tools()]
        if tools and self.description:
            first = tools[0].function
            description = f"{first.get('description', '')}\n\nAbout the {self.name} functions: {self.description}"
            tools[0] = tools[0]._replace(function=first | {"description": description.lstrip()})
        return tools


ResponsesTool: Any = tool_union(
    {"function": _Function, "custom": _Custom, "namespace": _Namespace, "built-in": _BuiltInTool}, _kind_of
)


def call_item(tool: ClientTool, arguments: str) -> Json:
    """The type and the fields of the item for a call of the tool. `arguments` is what the model wrote."""
    name = {"name": tool.function["name"]} | ({"namespace": tool.namespace} if tool.namespace else {})
    if tool.kind == "function":
        return {"type": "function_call", **name, "arguments": arguments}
    if tool.kind == "custom":
        return {"type": "custom_tool_call", **name, "input": custom_input(arguments)}
    parsed = parse_json(arguments, otherwise={})
    if tool.kind == "local_shell":
        parsed = {**parsed, "type": "exec", "env": {}}
    execution = {"execution": "client"} if tool.kind == "tool_search" else {}
    return {"type": f"{tool.kind}_call", **execution, BUILT_INS[tool.kind].key: parsed}
