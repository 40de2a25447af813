"""/v1/chat/completions."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from jaxinfer.engine.input_processor import InputProcessor
from jaxinfer.engine.output_processor import RequestOutput
from jaxinfer.engine.request import Token
from jaxinfer.server.choices import ChoicesBody, ChoicesBuilder
from jaxinfer.server.fields import TOOL_SCHEMA_NAMES, Fields, Json
from jaxinfer.server.schema import Count, Items, JsonObject, TextParts, TopLogprobs, join_text_parts
from jaxinfer.text.conversation import Conversation
from jaxinfer.text.history import MEDIA_KEYS
from jaxinfer.text.parsers.events import Arguments, CallEnd, CallStart, Content, Reasoning


class _CalledFunction(Fields):
    name: str
    arguments: JsonObject

    unused = {"parsed_arguments"}  # OpenAI's clients add such fields to a reply


class _ToolCall(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction

    unused = {"index"}


class ChatMessage(Fields):
    """A message of a chat."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: TextParts | None = None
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

    def for_template(self) -> Json:
        fields = self.model_dump(
            exclude_none=True, exclude={"reasoning"} | (set() if self.tool_calls else {"tool_calls"})
        )
        reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return reasoning | fields | {"content": join_text_parts(self.content)}


class FunctionDefinition(Fields):
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    unsupported = {"defer_loading": False}
    elsewhere = {*TOOL_SCHEMA_NAMES, "schema", "function"}

    def as_tool(self) -> Json:
        return {"type": "function", "function": self.model_dump(exclude_none=True, exclude={"type"})}


class _Tool(Fields):
    type: Literal["function"]
    function: FunctionDefinition
    strict: bool = False  # where the Responses API has it

    elsewhere = {*TOOL_SCHEMA_NAMES, "description"}

    def as_tool(self) -> Json:
        return self.function.model_copy(update={"strict": self.strict or self.function.strict}).as_tool()


class ConversationFields(Fields):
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

    def conversation(self) -> Conversation:
        return Conversation(
            [message.for_template() for message in self.messages],
            [tool.as_tool() for tool in self.tools],
            self.tool_choice,
            self.parallel_tool_calls,
            ({"documents": self.documents} if self.documents else {}) | self.chat_template_kwargs,
            self.reasoning_effort,
            self.add_generation_prompt,
            self.continue_final_message,
        )


class ChatBody(ChoicesBody, ConversationFields):
    """The body of a request to /v1/chat/completions."""

    max_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    include_reasoning: bool = True
    modalities: Items[Literal["text"]] = []

    unused = ChoicesBody.unused | {"prediction", "store"}
    unsupported = {**ChoicesBody.unsupported, "echo": False, "add_special_tokens": False, "verbosity": "medium"}
    unsupported |= dict.fromkeys(["audio", "functions", "function_call", "web_search_options"])

    @model_validator(mode="after")
    def _check_top_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self


class ChatResponseBuilder(ChoicesBuilder):
    """Turns a chat request into engine requests, and their outputs into OpenAI's chat completion."""

    id_prefix = "chatcmpl"
    kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"
    body: ChatBody

    def __init__(self, body: ChatBody, inputs: InputProcessor, model: str) -> None:
        max_tokens = body.max_completion_tokens or body.max_tokens or inputs.max_sequence_length
        params = body.sampling(body.n, max_tokens=max_tokens, top_logprobs=body.top_logprobs)
        super().__init__(body, inputs.requests(body.conversation(), params), model)
        self._tokenizer = inputs.tokenizer
        self._calls = [0] * body.n
        self._with_broken_call: set[int] = set()  # the choices that have streamed a malformed call

    def choice(self, index: int, output: RequestOutput) -> Json:
        reply = output.completion
        assert reply is not None
        message: Json = {
            "role": "assistant",
            "content": reply.content or (None if reply.tool_calls else ""),
            "refusal": None,
        }
        if reply.reasoning and self.body.include_reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["tool_calls"] = [_call(call.id, call.name, call.arguments) for call in reply.tool_calls]
        return {"index": index, "message": message, **self._logprobs_and_finish_reason(index, output)}

    def opening(self) -> Iterable[Json]:
        """An empty chunk for each choice. OpenAI's clients expect the choices to open in order, and empty."""
        opening = {"delta": {"role": "assistant", "content": None}, "logprobs": None, "finish_reason": None}
        return [self.chunk({"index": index, **opening}) for index in range(self.body.n)]

    def piece(self, index: int, output: RequestOutput) -> Json | None:
        reasoning = ""
        content = ""
        calls = dict[int, Json]()
        for event in output.events:
            match event:
                case Reasoning(text) if self.body.include_reasoning:
                    reasoning += text
                case Content(text):
                    content += text
                case CallStart(id, name):
                    calls[self._calls[index]] = _call(id, name, "")
                    self._calls[index] += 1
                case Arguments(text):
                    call = calls.setdefault(self._calls[index] - 1, {"function": {"arguments": ""}})
                    call["function"]["arguments"] += text
                case CallEnd(malformed=str()):
                    self._with_broken_call.add(index)
        indexed_calls = [{"index": call_index, **call} for call_index, call in calls.items()]
        delta = {"reasoning_content": reasoning, "content": content, "tool_calls": indexed_calls}
        delta = {key: value for key, value in delta.items() if value}
        is_empty = not (delta or output.completion or self.body.logprobs)
        return None if is_empty else {"index": index, "delta": delta, **self._logprobs_and_finish_reason(index, output)}

    def _logprobs_and_finish_reason(self, index: int, output: RequestOutput) -> Json:
        reply = output.completion
        is_broken = index in self._with_broken_call  # on "tool_calls", a client would run the malformed call too
        has_called = reply and reply.finish_reason == "stop" and reply.tool_calls and not is_broken
        return {
            "logprobs": {"content": [self._logprobs_entry(token) for token in output.tokens]}
            if self.body.logprobs
            else None,
            "finish_reason": "tool_calls" if has_called else reply and reply.finish_reason,
        }

    def _logprobs_entry(self, token: Token) -> Json:
        def entry(token_id: int, logprob: float) -> Json:
            spelling = self._tokenizer.spell(token_id)
            return {"token": spelling.decode(errors="backslashreplace"), "bytes": list(spelling), "logprob": logprob}

        return entry(token.id, token.logprob) | {
            "top_logprobs": [entry(*alternative) for alternative in token.top_logprobs.items()]
        }


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
