"""The tools of Anthropic's API."""

import json
from typing import Any, Literal

from pydantic import Field

from jaxinfer.server.fields import Json
from jaxinfer.server.schema import Items
from jaxinfer.server.tools import INTEGER, STRING, FunctionDefinition, object_schema, tool_union

_LINE_RANGE = {"type": "array", "items": INTEGER, "description": "For view: the first and the last line, from 1."}
_FILE_EDITS = {
    "path": STRING,
    "view_range": _LINE_RANGE,
    "file_text": STRING | {"description": "For create: the file's text."},
    "old_str": STRING | {"description": "For str_replace: text that occurs exactly once in the file."},
    "new_str": STRING | {"description": "For str_replace: the text to put in its place."},
    "insert_line": INTEGER | {"description": "For insert: the line after which the text goes, or 0 for the top."},
    "insert_text": STRING | {"description": "For insert: the text."},
}
_EDIT_COMMANDS = ["view", "create", "str_replace", "insert"]
_MEMORY_COMMANDS = [*_EDIT_COMMANDS, "delete", "rename"]

# Anthropic's models know these tools, so a client sends only their type. Each has a description and parameters.
_BUILT_INS: dict[str, tuple[str, Json]] = {
    "bash": (
        "Runs a command in a bash session that lasts between calls.",
        object_schema({"command": STRING, "restart": {"type": "boolean", "description": "Starts a new session."}}),
    ),
    "text_editor": (
        "Views a file or a folder, creates a file, or edits a file.",
        object_schema({"command": STRING | {"enum": _EDIT_COMMANDS}, **_FILE_EDITS}, "command", "path"),
    ),
    "memory": (
        "Keeps notes between conversations, as files in the folder /memories.",
        object_schema(
            {"command": STRING | {"enum": _MEMORY_COMMANDS}, **_FILE_EDITS, "old_path": STRING, "new_path": STRING},
            "command",
        ),
    ),
}


def _without_date(tool_type: str) -> str:
    return tool_type.rpartition("_")[0]


class _Function(FunctionDefinition):
    type: Literal["custom"] = "custom"
    parameters: Json | None = Field(None, alias="input_schema")
    input_examples: Items[Json] = []

    unused = FunctionDefinition.unused | {"eager_input_streaming"}

    def as_function(self) -> tuple[str, Json]:
        kind, function = super().as_function()
        if self.input_examples:
            examples = (json.dumps(example, ensure_ascii=False) for example in self.input_examples)
            function["description"] = "\n".join([self.description or "", "Examples of arguments:", *examples]).lstrip()
        return kind, function


class _BuiltInTool(FunctionDefinition):
    type: str
    input_examples: Items[Json] = []

    unused = FunctionDefinition.unused | {"max_characters"}

    def as_function(self) -> tuple[str, Json]:
        description, parameters = _BUILT_INS[_without_date(self.type)]
        fields = self.model_dump(include={"name", "strict", "input_examples"})
        return _Function(**fields, description=description, input_schema=parameters).as_function()


def _kind_of(fields: Json) -> str:
    kind = str(fields.get("type") or "custom")
    if _without_date(kind) in _BUILT_INS:
        return "built-in"
    return "custom" if kind == "custom" else "unknown"


MessagesTool: Any = tool_union({"custom": _Function, "built-in": _BuiltInTool}, _kind_of)
