"""The body of a request to /v1/chat/completions."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from jaxinfer.server.choices import ChoicesBody
from jaxinfer.server.content import CallArguments, Parts, for_template, message_of, tool_call
from jaxinfer.server.fields import TOOL_SCHEMA_NAMES, Fields, Json
from jaxinfer.server.schema import Body, Count, Items, TopLogprobs
from jaxinfer.server.tools import ClientTool, CustomDefinition, FunctionDefinition, Toolbox, tool_union
from jaxinfer.text.conversation import Conversation
from jaxinfer.text.messages import MEDIA_KEYS


class _CalledFunction(Fields):
    name: str
    arguments: CallArguments

    unused = {"parsed_arguments"}  # OpenAI's clients add such fields to a reply


class _CalledCustomTool(Fields):
    name: str
    input: str


class _ToolCall(Fields):
    id: str | None = None
    type: Literal["function", "custom"] = "function"
    function: _CalledFunction | None = None
    custom: _CalledCustomTool | None = None

    unused = {"index"}

    @model_validator(mode="after")
    def _check_has_fields_of_its_type(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"{self.type} is required")
        return self

    def for_template(self) -> Json:
        if self.custom:
            return tool_call(self.id, self.custom.name, {"input": self.custom.input})
        assert self.function
        return tool_call(self.id, self.function.name, self.function.arguments)


class ChatMessage(Fields):
    """A message of a chat."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts | None = None
    name: str | None = None
    tool_calls: Items[_ToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for it

    unused = {"annotations", "parsed", "type", "cache_control"}
    unsupported = {"audio": None, "function_call": None, "refusal": "", "prefix": False}
    elsewhere = {*MEDIA_KEYS, "parts"}

    @model_validator(mode="after")
    def _check_has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self

    def as_message(self) -> Json:
        message = message_of(self.role, self.content or [])
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        return message | self.model_dump(include={"name", "tool_call_id", "reasoning_content"}, exclude_none=True)


class _FunctionTool(Fields):
    type: Literal["function"]
    function: FunctionDefinition
    strict: bool = False  # where the Responses API has it

    elsewhere = {*TOOL_SCHEMA_NAMES, "description"}

    def client_tools(self) -> list[ClientTool]:
        return self.function.model_copy(update={"strict": self.strict or self.function.strict}).client_tools()


class _CustomTool(Fields):
    type: Literal["custom"]
    custom: CustomDefinition

    def client_tools(self) -> list[ClientTool]:
        return self.custom.client_tools()


_Tool: Any = tool_union({"function": _FunctionTool, "custom": _CustomTool}, lambda fields: str(fields.get("type")))


class ConversationFields(Body):
    """The fields that make a chat's prompt."""

    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    tools: Items[_Tool] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}
    documents: Items[Json] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools)

    def conversation(self) -> Conversation:
        conversation = Conversation(
            for_template([message.as_message() for message in self.messages], self._pictures),
            tool_choice=self.toolbox.openai_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=({"documents": self.documents} if self.documents else {}) | self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )
        return self.toolbox.add_to(conversation)


class ChatBody(ChoicesBody, ConversationFields):
    """The body of a request to /v1/chat/completions."""

    max_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    include_reasoning: bool = True
    modalities: Items[Literal["text"]] = []

    unused = ChoicesBody.unused | {"prediction", "store", "verbosity"}
    unsupported = {**ChoicesBody.unsupported, "echo": False, "add_special_tokens": False}
    unsupported |= dict.fromkeys(["audio", "functions", "function_call", "web_search_options"])

    @model_validator(mode="after")
    def _check_top_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self
