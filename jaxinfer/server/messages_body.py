"""The body of a request to /v1/messages."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from jaxinfer.server.content import TextPart, as_text_parts, for_template, join_texts
from jaxinfer.server.fields import CONSTRAINT_NAMES, Fields, Json
from jaxinfer.server.messages_content import Message, Transcript
from jaxinfer.server.messages_tools import MessagesTool
from jaxinfer.server.schema import Count, GenerationBody, Items, OutputFormat, Stops
from jaxinfer.server.tools import Toolbox
from jaxinfer.text.conversation import Conversation
from jaxinfer.text.parsers.reader import parse_json

# Claude Code puts this line before its system prompt, for Anthropic's servers. It can differ in each request.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_USER_WITH_SESSION = re.compile(r"(user_[^_]+_account_[^_]*)_session_[\w-]+")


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
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]

    # In Anthropic's API too, the budget is only a target, and `max_tokens` is the limit.
    unused = {"budget_tokens", "display", "block_binding"}


class _OutputConfig(Fields):
    effort: str | None = None
    format: OutputFormat | None = None

    unused = {"task_budget"}
    elsewhere = set(CONSTRAINT_NAMES)


class CountTokensBody(GenerationBody):
    """The body of a request to /v1/messages/count_tokens."""

    messages: Annotated[Items[Message], Field(min_length=1)]
    system: Annotated[Items[TextPart], BeforeValidator(as_text_parts)] = []
    tools: Items[MessagesTool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: OutputFormat | None = None  # its place in the beta API
    chat_template_kwargs: Json = {}
    max_tokens: Count | None = None  # these two change no count
    stop_sequences: Stops = []

    unused = GenerationBody.unused | {"cache_control", "speed", "inference_geo", "diagnostics", "billing_policy"}
    unused |= {"fallbacks", "fallback_credit_token", "resumption", "server_timeout_minutes"}
    unused |= {"context_management"}  # it allows the server to drop old blocks, and none is dropped here
    unsupported = {**GenerationBody.unsupported, "container": None, "mcp_servers": [], "parallel_tool_calls": True}
    unsupported |= {"compaction": None}

    @property
    def formats(self) -> list[Any]:
        return [*super().formats, self.output_config.format, self.output_format]

    def conversation(self) -> Conversation:
        tools = [tool for given in self.tools for tool in given.client_tools()]
        transcript = Transcript(self.messages, tools)
        # In this API any function may load tools, so only a function's name can tell that it does.
        has_search = any("search" in tool.name.lower() and not tool.is_deferred for tool in tools)
        toolbox = Toolbox(self.tools, transcript.loaded.values(), can_load=has_search)
        system_text = _BILLING_HEADER.sub("", join_texts(self.system))
        system = [{"role": "system", "content": system_text}] if system_text else []
        messages = for_template([*system, *transcript.messages], self._pictures)
        thinking = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        efforts = [self.output_config.effort, *(message.output_config.effort for message in self.messages)]
        conversation = Conversation(
            messages,
            tool_choice=self._choice_among(toolbox, transcript.removed),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            chat_template_kwargs=thinking | self.chat_template_kwargs,
            reasoning_effort=next(filter(None, reversed(efforts)), None),
            continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
            user_preamble=transcript.user_preamble,
        )
        return toolbox.add_to(conversation)

    def _choice_among(self, toolbox: Toolbox, removed: set[str]) -> Any:
        choice = self.tool_choice
        if choice.type == "tool":
            return toolbox.named(choice.name)
        mode = "required" if choice.type == "any" else choice.type
        if removed and mode != "none":
            remaining = [{"type": "function", "name": name} for name in toolbox.names if name not in removed]
            return toolbox.allowed(mode, remaining)
        return mode


class MessagesBody(CountTokensBody):
    """The body of a request to /v1/messages."""

    max_tokens: Count
    metadata: Json = {}
    thread: Any = None

    @property
    def client_names(self) -> list[Any]:
        return [self.cache_salt, self.safety_identifier, self.user or _without_session(self.metadata.get("user_id"))]


def _without_session(user_id: Any) -> Any:
    """Claude Code's `user_id` names the session too. Without that part, one user's sessions share their cached prompt.

    An id of any other form is kept whole, as the session may be all that tells two users apart.
    """
    if not isinstance(user_id, str):
        return user_id
    if found := _USER_WITH_SESSION.fullmatch(user_id):
        return found[1]
    fields = parse_json(user_id)
    if isinstance(fields, dict) and (fields.get("device_id") or fields.get("account_uuid")):
        return sorted(item for item in fields.items() if not item[0].endswith("session_id"))
    return user_id
