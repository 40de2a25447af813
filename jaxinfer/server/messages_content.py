"""The messages of Anthropic's API, and how their blocks become chat messages."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field

from jaxinfer.server.content import (
    CallArguments,
    MediaPart,
    Parts,
    TextPart,
    as_text_parts,
    hosted_step_note,
    join_texts,
    message_of,
    tool_call,
    with_opening,
)
from jaxinfer.server.fields import Fields, Json
from jaxinfer.server.messages_tools import MessagesTool
from jaxinfer.server.schema import Items
from jaxinfer.server.tools import ClientTool, describe_loaded
from jaxinfer.text.messages import MEDIA_KEYS


class _Text(NamedTuple):
    text: str


class _DocumentSource(BaseModel):
    type: str
    data: str = ""
    content: Parts = []


class _Document(Fields):
    type: Literal["document"]
    source: _DocumentSource
    title: str = ""
    context: str = ""

    unused = {"cache_control", "citations"}

    def parts(self) -> list[Any]:
        heading = [_Text(text) for text in (self.title, self.context) if text]
        if self.source.type == "text":
            return [*heading, _Text(self.source.data)]
        return [*heading, *(self.source.content if self.source.type == "content" else [MediaPart(type="file")])]


class _SearchResult(Fields):
    type: Literal["search_result"]
    source: str
    title: str
    content: Parts

    unused = {"cache_control", "citations"}

    def parts(self) -> list[Any]:
        return [_Text(f"{self.title} ({self.source})"), *self.content]


class _HostedBlock(BaseModel):
    """A step of a server tool, in a conversation that began on another server."""

    type: Literal[
        "server_tool_use",
        "web_search_tool_result",
        "web_fetch_tool_result",
        "advisor_tool_result",
        "code_execution_tool_result",
        "bash_code_execution_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "mcp_tool_use",
        "mcp_tool_result",
        "mcp_tool_listing",
        "browser_state",
    ]

    @property
    def text(self) -> str:
        return hosted_step_note(self.type)


class _ToolReference(Fields):
    type: Literal["tool_reference"]
    tool_name: str

    unused = {"cache_control"}


class _ChangedTool(BaseModel):
    name: str = ""  # of one of the request's tools
    definition: MessagesTool | None = None


class _ToolChange(Fields):
    type: Literal["tool_addition", "tool_removal"]
    tool: _ChangedTool

    unused = {"cache_control"}


class _Thought(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""

    unused = {"signature", "data"}


class _ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: CallArguments

    unused = {"cache_control", "caller", "toolset_name"}


_Content = TextPart | MediaPart | _Document | _SearchResult | _HostedBlock | _ToolReference


class _ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[Annotated[_Content, Field(discriminator="type")]], BeforeValidator(as_text_parts)] = []
    is_error: bool = False
    status: str = "completed"

    unused = {"cache_control", "toolset_name"}


_Block = Annotated[_Content | _Thought | _ToolUse | _ToolResult | _ToolChange, Field(discriminator="type")]


class _MessageConfig(Fields):
    effort: str | None = None


class Message(Fields):
    """A message in a request."""

    role: Literal["system", "user", "assistant"]
    content: Annotated[Items[_Block], BeforeValidator(as_text_parts)] = []
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: _MessageConfig = _MessageConfig()

    elsewhere = {*MEDIA_KEYS, "tool_calls"}


class Transcript:
    """Converts a request's messages to chat messages, and notes which tools they load and remove."""

    def __init__(self, messages: Sequence[Message], tools: Sequence[ClientTool]) -> None:
        self._offered = {tool.name: tool for tool in tools}
        self.loaded: dict[str, ClientTool] = {}
        self.removed: set[str] = set()
        self.user_preamble = ""  # all the blocks of the last user message but its last
        self.messages: list[Json] = []
        last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
        for index, message in enumerate(messages):
            if message.clear_at == "never" or index > last_user:
                self.messages += self._convert(message)

    def _convert(self, message: Message) -> Iterator[Json]:
        """Each tool result becomes a message of its own."""
        parts = []
        fields: Json = {}
        for block in message.content:
            if isinstance(block, _ToolResult):
                result = message_of("tool", [part for inner in block.content for part in self._parts_of(inner)])
                if block.is_error or block.status == "failed":
                    result = with_opening(result, "Error: ")
                yield result | {"tool_call_id": block.tool_use_id}
            elif isinstance(block, _ToolUse):
                fields.setdefault("tool_calls", []).append(tool_call(block.id, block.name, block.input))
            elif isinstance(block, _Thought):
                fields["reasoning_content"] = fields.get("reasoning_content", "") + block.thinking
            else:
                parts += self._parts_of(block)
        if message.role == "user":
            self.user_preamble = join_texts(parts[:-1])
        # A system message may have only settings, and a user message only results. Any other empty message is a turn.
        is_empty_turn = not message.content and message.role != "system"
        if parts or fields or is_empty_turn:
            yield message_of(message.role, parts) | fields

    def _parts_of(self, block: Any) -> list[Any]:
        if isinstance(block, _Document | _SearchResult):
            return block.parts()
        if isinstance(block, _ToolReference):
            return [_Text(self._load_by_name(block.tool_name))]
        if not isinstance(block, _ToolChange):
            return [block]
        if block.type == "tool_removal":
            self.removed.add(block.tool.name)
            return [_Text(f"The function {block.tool.name} can no longer be called.")]
        if block.tool.definition:
            return [_Text(self._load(block.tool.definition.client_tools()))]
        return [_Text(self._load_by_name(block.tool.name))]

    def _load_by_name(self, name: str) -> str:
        if name not in self._offered:
            return f"The function {name} is not available."
        if name in self.loaded or not self._offered[name].is_deferred:  # the model has seen its definition
            self.removed.discard(name)
            return f"You can now call the function {name}."
        return self._load([self._offered[name]])

    def _load(self, tools: list[ClientTool]) -> str:
        for tool in tools:
            self.loaded[tool.name] = tool
            self.removed.discard(tool.name)
        return describe_loaded(tools)
