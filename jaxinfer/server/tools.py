"""The tools of all three chat APIs. Whatever form a tool has for its client, the model sees a function."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Discriminator, Tag

from jaxinfer.errors import RequestError
from jaxinfer.server.fields import TOOL_SCHEMA_NAMES, Fields, Json, warn_once
from jaxinfer.text.conversation import Conversation
from jaxinfer.text.parsers.reader import parse_json

STRING = {"type": "string"}
INTEGER = {"type": "integer"}


class ClientTool(NamedTuple):
    """A tool that the client runs. It can be serialized as JSON, for a stored response."""

    kind: str  # "function", "custom", or a type of the Responses API that has its own form of call
    function: Json  # as the model sees it, but with the client's name
    namespace: str | None = None
    is_deferred: bool = False  # the conversation may load it later

    @property
    def name(self) -> str:
        """The name by which the model calls it."""
        return qualified_name(self.function["name"], self.namespace)

    def for_template(self) -> Json:
        return {"type": "function", "function": self.function | {"name": self.name}}


def qualified_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def object_schema(properties: Json, *required: str) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


class ToolDefinition(Fields):
    """The fields that every tool may have."""

    name: str
    description: str | None = None
    defer_loading: bool = False
    allowed_callers: list[str] = ["direct"]

    unused = {"async", "output_schema", "cache_control"}

    def client_tools(self) -> list[ClientTool]:
        """Empty if only a hosted tool may call this tool."""
        if "direct" not in self.allowed_callers:
            return HostedTool(type="function", name=self.name).client_tools()
        kind, function = self.as_function()
        function = {key: value for key, value in function.items() if value is not None}
        return [ClientTool(kind, function, is_deferred=self.defer_loading)]

    def as_function(self) -> tuple[str, Json]:
        """The tool's kind, and the function that stands for it."""
        raise NotImplementedError


class FunctionDefinition(ToolDefinition):
    """A function that the model may call."""

    parameters: Json | None = None
    strict: bool = False

    elsewhere = {*TOOL_SCHEMA_NAMES, "schema", "function"}

    def as_function(self) -> tuple[str, Json]:
        return "function", self.model_dump(include={"name", "description", "parameters", "strict"})


class _Grammar(Fields):
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _InputFormat(_Grammar):
    type: Literal["text", "grammar"]
    grammar: _Grammar | None = None  # the chat API has the grammar's fields one level down


class CustomDefinition(ToolDefinition):
    """One of OpenAI's custom tools, which takes a text. The model sees a function with one string, `input`."""

    format: _InputFormat = _InputFormat(type="text")

    elsewhere = set(TOOL_SCHEMA_NAMES)

    def as_function(self) -> tuple[str, Json]:
        grammar = self.format.grammar or self.format
        is_regex = bool(grammar.definition) and grammar.syntax == "regex"
        text: Json = STRING | {"description": "The tool's whole input, as plain text."}
        if is_regex:
            text["pattern"] = f"^(?:{grammar.definition})$"
        if grammar.definition:
            text["description"] += (
                f" It must match this {'regex' if is_regex else 'Lark grammar'}:\n{grammar.definition}"
            )
        if grammar.definition and not is_regex:
            warn_once("The model is shown the Lark grammar of the tool %a, and is not held to it", self.name)
        parameters = object_schema({"input": text}, "input") | {"additionalProperties": False}
        return "custom", {
            "name": self.name,
            "description": self.description,
            "parameters": parameters,
            "strict": is_regex,
        }


def custom_input(arguments: str) -> str:
    """The text of a call to a custom tool. Empty if the call is broken, as half a command must not be run."""
    parsed = parse_json(arguments)
    if not isinstance(parsed, dict):
        return ""
    value = parsed.get("input", next(iter(parsed.values())) if len(parsed) == 1 else parsed)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class HostedTool(BaseModel):
    """A tool that the API's own servers would run, or that works by screenshots. It is left out."""

    type: str
    name: str = ""

    def client_tools(self) -> list[ClientTool]:
        warn_once("Leaving out the tool %a, which this server cannot provide", self.name or self.type)
        return []


def tool_union(models: dict[str, Any], kind_of: Callable[[Json], str]) -> Any:
    """The type of a request's tool. `kind_of` maps a tool's fields to a key of `models`, "hosted", or any other text.

    A tool of an unknown kind counts as hosted, unless it has a schema. Then its type is more likely misspelled, and the
    first of the models refuses it.
    """

    def tag(fields: Any) -> str | None:
        if not isinstance(fields, dict):
            return None
        if (kind := kind_of(fields)) in models:
            return kind
        has_schema = not fields.keys().isdisjoint({*TOOL_SCHEMA_NAMES, "function"})
        is_hosted = kind == "hosted" or ("type" in fields and not has_schema)
        return "hosted" if is_hosted else next(iter(models))

    union: Any = Annotated[HostedTool, Tag("hosted")]
    for kind, model in models.items():
        union |= Annotated[model, Tag(kind)]
    complaint = "a tool must be an object"
    return Annotated[union, Discriminator(tag, custom_error_type="tool", custom_error_message=complaint)]


def describe_loaded(tools: Sequence[ClientTool]) -> str:
    """The text that shows the model tools in the middle of a conversation."""
    if not tools:
        return "No tool was loaded."
    functions = (
        {key: value for key, value in tool.for_template()["function"].items() if key != "strict"} for tool in tools
    )
    lines = (json.dumps(function, ensure_ascii=False) for function in functions)
    return "\n".join(["You can now call these functions too:", *lines])


class Toolbox:
    """A request's tools, and those that its conversation has loaded.

    A loaded tool is described where it was loaded. Adding it to the tools at the start of the prompt would change the
    prefix of every cached page. A deferred tool is not shown until it is loaded, unless nothing can load it.
    """

    def __init__(
        self, definitions: Sequence[Any], loaded: Iterable[ClientTool] = (), *, can_load: bool = False
    ) -> None:
        """With `can_load`, one of the tools is a search with which the model can load the deferred tools."""
        offered = []
        self._left_out = set[str]()  # their types and names
        for definition in definitions:
            offered += definition.client_tools()
            if isinstance(definition, HostedTool):
                self._left_out |= {definition.type, definition.name} - {""}
        loaded_by_name = {tool.name: tool for tool in loaded}
        self._by_name = loaded_by_name | {tool.name: tool for tool in offered}
        has_hosted_search = any(name.startswith("tool_search") for name in self._left_out)
        hides_deferred = can_load and not has_hosted_search
        self._shown = [
            tool for tool in offered if not (tool.is_deferred and (hides_deferred or tool.name in loaded_by_name))
        ]
        for tool in offered:
            if self._by_name[tool.name].namespace != tool.namespace:
                raise RequestError(f"two tools would both be named {tool.name!r:.80}; rename one")

    @property
    def names(self) -> list[str]:
        return list(self._by_name)

    def find(self, name: str) -> ClientTool:
        """The tool that the model called. A name that the model made up counts as a function's."""
        return self._by_name.get(name) or ClientTool("function", {"name": name})

    def named(self, name: Any, namespace: Any = None) -> Json:
        """The `tool_choice` that forces a call of that tool."""
        if not isinstance(name, str):
            raise RequestError(f"tool_choice must name a tool, and has {name!r:.80}")
        name = qualified_name(name, namespace)
        if name not in self._by_name and name.startswith(tuple(self._left_out)):
            raise RequestError(f"tool_choice forces the tool {name!r:.80}, which this server cannot provide")
        return {"type": "function", "function": {"name": name}}

    def allowed(self, mode: Any, references: Any) -> Json:
        """The `tool_choice` that allows only some tools. A reference may name a tool, a namespace or a type."""
        if not (isinstance(references, list) and all(isinstance(reference, dict) for reference in references)):
            raise RequestError(f"allowed_tools must have a list of tools, not {references!r:.80}")
        namespaces = {str(reference.get("name")) for reference in references if reference.get("type") == "namespace"}
        choices = [self.named(tool.name) for tool in self._by_name.values() if tool.namespace in namespaces]
        for reference in references:
            kind = str(reference.get("type"))
            if kind in ("function", "custom") or kind in self._by_name:
                choices.append(self.referenced(reference))
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": choices}}

    def referenced(self, reference: Json) -> Json:
        """As `named`, for one of OpenAI's references. The chat API has the name one level down."""
        kind = str(reference.get("type", "function"))
        fields = inner if isinstance(inner := reference.get(kind), dict) else reference
        return self.named(fields.get("name") if kind in ("function", "custom") else kind, fields.get("namespace"))

    def openai_choice(self, choice: Any) -> Any:
        """The `tool_choice` of either of OpenAI's APIs, as a `Conversation` takes it."""
        if not isinstance(choice, dict):
            return choice
        if choice.get("type") != "allowed_tools":
            return self.referenced(choice)
        fields = inner if isinstance(inner := choice.get("allowed_tools"), dict) else choice
        return self.allowed(fields.get("mode"), fields.get("tools"))

    def add_to(self, conversation: Conversation) -> Conversation:
        if conversation.tool_choice == "required" and self._left_out and not self._by_name:
            raise RequestError("tool_choice requires a call, and this server cannot provide any of the tools")
        shown = self._shown or list(self._by_name.values())[:1]  # with no tool, a template does not say how to call
        shown_names = {tool.name for tool in shown}
        loaded = [tool.for_template() for name, tool in self._by_name.items() if name not in shown_names]
        return replace(conversation, tools=[tool.for_template() for tool in shown], loaded_tools=loaded)
