"""/v1/messages: Anthropic's API."""

import json
import uuid
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from jaxinfer.engine.input_processor import InputProcessor
from jaxinfer.outputs import Completion
from jaxinfer.server.blocks import Block, BlocksBuilder
from jaxinfer.server.chat import FunctionDefinition
from jaxinfer.server.errors import ApiError
from jaxinfer.server.fields import CONSTRAINT_NAMES, Fields, Json
from jaxinfer.server.schema import (
    Count,
    GenerationBody,
    Items,
    OutputFormat,
    Stops,
    TextPart,
    TextParts,
    as_text_parts,
    join_text_parts,
)
from jaxinfer.text.conversation import Conversation
from jaxinfer.text.history import MEDIA_KEYS

# For each kind of block: the type of its deltas, and the key of their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Thought(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""

    unused = {"signature", "data"}


class _ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json

    unused = {"cache_control", "caller"}


class _ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: TextParts = []
    is_error: bool = False

    unused = {"cache_control"}


_Part = Annotated[TextPart | _Thought | _ToolUse | _ToolResult, Field(discriminator="type")]


class _Message(Fields):
    role: Literal["system", "user", "assistant"]
    content: Annotated[Items[_Part], BeforeValidator(as_text_parts)]

    elsewhere = {*MEDIA_KEYS, "tool_calls"}

    def for_template(self) -> Iterator[Json]:
        """Yields the messages for the chat template. Each tool result becomes a message of its own."""
        message: Json = {
            "role": self.role,
            "content": join_text_parts([part for part in self.content if isinstance(part, TextPart)]),
        }
        for part in self.content:
            if isinstance(part, _ToolResult):
                result = join_text_parts(part.content)
                if part.is_error:
                    result = f"Error: {result}"
                yield {"role": "tool", "tool_call_id": part.tool_use_id, "content": result}
            elif isinstance(part, _ToolUse):
                call = {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": part.input}}
                message.setdefault("tool_calls", []).append(call)
            elif isinstance(part, _Thought):
                message["reasoning_content"] = message.get("reasoning_content", "") + part.thinking
        if not self.content or not all(isinstance(part, _ToolResult) for part in self.content):
            yield message


class _Tool(FunctionDefinition):
    type: Literal["custom"] = "custom"  # other types of tool run on Anthropic's servers
    parameters: Json | None = Field(None, alias="input_schema")

    unused = {"cache_control", "eager_input_streaming"}
    unsupported = {"defer_loading": False, "input_examples": [], "allowed_callers": ["direct"]}


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    elsewhere = {"function"}

    @model_validator(mode="after")
    def _names_only_a_chosen_tool(self) -> Self:
        if self.name and self.type != "tool":
            raise ValueError('a name needs the type "tool"')
        return self


class _Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]

    # In Anthropic's API too, the budget is only a target, and `max_tokens` is the limit.
    unused = {"budget_tokens", "display"}


class _OutputConfig(Fields):
    effort: str | None = None
    format: OutputFormat | None = None

    elsewhere = set(CONSTRAINT_NAMES)


class CountTokensBody(GenerationBody):
    """The body of a request to /v1/messages/count_tokens."""

    messages: Annotated[Items[_Message], Field(min_length=1)]
    system: TextParts = []
    tools: Items[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: OutputFormat | None = None  # its place in the beta API
    chat_template_kwargs: Json = {}
    max_tokens: Count | None = None  # these two change no count
    stop_sequences: Stops = []

    unused = GenerationBody.unused | {"cache_control", "speed", "inference_geo", "diagnostics"}
    unsupported = {**GenerationBody.unsupported, "container": None, "mcp_servers": [], "parallel_tool_calls": True}

    @property
    def formats(self) -> list[Any]:
        return [*super().formats, self.output_config.format, self.output_format]

    def conversation(self) -> Conversation:
        system = [{"role": "system", "content": join_text_parts(self.system)}] if join_text_parts(self.system) else []
        choice = self.tool_choice
        last = self.messages[-1]
        named = {"type": "function", "function": {"name": choice.name}}
        thinking = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        return Conversation(
            [*system, *(turn for message in self.messages for turn in message.for_template())],
            [tool.as_tool() for tool in self.tools],
            named if choice.type == "tool" else "required" if choice.type == "any" else choice.type,
            not choice.disable_parallel_tool_use,
            thinking | self.chat_template_kwargs,
            self.output_config.effort,
            continue_final_message=last.role == "assistant",
        )


class MessagesBody(CountTokensBody):
    """The body of a request to /v1/messages."""

    max_tokens: Count
    metadata: Json = {}
    thread: Any = None

    @property
    def client_names(self) -> list[Any]:
        return [self.cache_salt, self.safety_identifier, self.user or self.metadata.get("user_id")]


def count_tokens(body: CountTokensBody, inputs: InputProcessor) -> Json:
    ids, _ = body.conversation().encode(inputs.tokenizer, body.sampling()[0].json_schema)
    return {"input_tokens": len(ids)}


class MessagesResponseBuilder(BlocksBuilder):
    """Turns a request to /v1/messages into an engine request, and its output into Anthropic's message."""

    def __init__(self, body: MessagesBody, inputs: InputProcessor, model: str) -> None:
        super().__init__()
        if body.thread is not None:  # on this error code, Anthropic's client sends the whole conversation instead
            raise ApiError(400, "thread is not supported", code="thread_unsupported_request")
        params = body.sampling(max_tokens=body.max_tokens, stop=[*body.stop, *body.stop_sequences])
        self.body = body
        self.requests = inputs.requests(body.conversation(), params)
        self._envelope = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}

    def opening(self) -> Iterable[Json]:
        usage = {"input_tokens": self.requests[0].prompt_length, "output_tokens": 0}
        message: Json = {**self._envelope, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": message}]

    def block_opened(self, block: Block) -> Iterable[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block)}]

    def block_grew(self, block: Block, text: str) -> Iterable[Json]:
        kind, key = _DELTAS[block.kind]
        return [{"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}]

    def block_closed(self, block: Block) -> Iterable[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def finished(self, completion: Completion) -> Json:
        stop = completion.stop_reason
        cached = completion.stats.cached_tokens
        if completion.finish_reason == "length":
            reason = "max_tokens"
        elif completion.tool_calls and not any(block.is_malformed for block in self.blocks):
            reason = "tool_use"  # not beside a broken call, as clients complete its JSON and would run it
        else:
            reason = "stop_sequence" if isinstance(stop, str) else "end_turn"
        usage = {"input_tokens": len(completion.prompt_token_ids) - cached, "output_tokens": len(completion.token_ids)}
        return {
            **self._envelope,
            "content": [_content(block) for block in self.blocks if not block.is_malformed],
            "stop_reason": reason,
            "stop_sequence": stop if reason == "stop_sequence" else None,
            "usage": usage | {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0},
        }

    def last_events(self, response: Json) -> Iterable[Json]:
        delta = {key: response[key] for key in ("stop_reason", "stop_sequence")}
        return [{"type": "message_delta", "delta": delta, "usage": response["usage"]}, {"type": "message_stop"}]


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": json.loads(block.text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}
