"""The body of a request to /v1/responses, and how its items become a conversation."""

from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from jaxinfer.server.chat import FunctionDefinition
from jaxinfer.server.fields import CONSTRAINT_NAMES, Fields, Json
from jaxinfer.server.schema import Count, GenerationBody, Items, JsonObject, OutputFormat, as_text_parts
from jaxinfer.text.conversation import Conversation
from jaxinfer.text.history import MEDIA_KEYS

# OpenAI's limits.
_METADATA_PAIRS = 16
_METADATA_KEY_LENGTH = 64
_METADATA_VALUE_LENGTH = 512


class _Text(Fields):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]
    text: str

    unused = {"annotations", "logprobs", "parsed"}


_Texts = Annotated[Items[_Text], BeforeValidator(as_text_parts)]


class _Item(Fields):
    id: str = ""

    unused = {"status", "phase", "encrypted_content", "summary", "parsed_arguments", "caller"}


class _Message(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Texts

    elsewhere = {*MEDIA_KEYS, "tool_calls"}


class _Reasoning(_Item):
    type: Literal["reasoning"]
    content: _Texts = []


class _Call(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: JsonObject


class _CallOutput(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: _Texts


class _Reference(_Item):
    type: Literal["item_reference"]


def _with_types(given: Any) -> Any:
    """Expands the input's shorthands: it may be one string, and a message may leave out its `type`."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [{"type": "message", **item} if isinstance(item, dict) else item for item in items]


_AnyItem = Annotated[_Message | _Reasoning | _Call | _CallOutput | _Reference, Field(discriminator="type")]


class _Input(Fields):
    input: Annotated[Items[_AnyItem], BeforeValidator(_with_types)] = []


class _Tool(FunctionDefinition):
    type: Literal["function"]  # other types of tool run on OpenAI's servers
    name: str = ""  # optional, so that another type of tool is refused for its type, and not for a missing name


class _ReasoningOptions(Fields):
    effort: str | None = None

    unused = {"summary", "generate_summary"}  # the reasoning is returned in full


class _TextOptions(Fields):
    format: OutputFormat | None = None

    unsupported = {"verbosity": "medium"}
    elsewhere = {*CONSTRAINT_NAMES, "type", "response_format"}


def _check_metadata_limits(metadata: Json) -> Json:
    fits = len(metadata) <= _METADATA_PAIRS and all(
        len(key) <= _METADATA_KEY_LENGTH and len(str(value)) <= _METADATA_VALUE_LENGTH
        for key, value in metadata.items()
    )
    if not fits:
        raise ValueError(
            f"it may have {_METADATA_PAIRS} keys of up to {_METADATA_KEY_LENGTH} characters, "
            f"with values of up to {_METADATA_VALUE_LENGTH}"
        )
    return metadata


class ResponsesBody(GenerationBody, _Input):
    """The body of a request to /v1/responses."""

    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Count | None = None
    tools: Items[_Tool] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: _ReasoningOptions = _ReasoningOptions()
    text: _TextOptions = _TextOptions()
    chat_template_kwargs: Json = {}
    store: bool = True
    metadata: Annotated[Json, AfterValidator(_check_metadata_limits)] = {}
    include: Items[Literal["reasoning.encrypted_content"]] = []

    # `max_tool_calls` counts only calls of OpenAI's own tools.
    unused = GenerationBody.unused | {"max_tool_calls", "storage_routing"}
    unsupported = {**GenerationBody.unsupported, "background": False, "truncation": "disabled", "top_logprobs": 0}
    unsupported |= {"conversation": None, "prompt": None, "context_management": []}

    @property
    def formats(self) -> list[Any]:
        return [*super().formats, self.text.format]

    def messages(self, find_item: Callable[[str], Json]) -> list[Json]:
        """The input as messages. `find_item` returns a stored item by its id."""

        def resolve(item: _Item) -> _Item:
            return _Input.parse({"input": [find_item(item.id)]}).input[0] if isinstance(item, _Reference) else item

        return _as_messages(map(resolve, self.input))

    def conversation(self, messages: Sequence[Json]) -> Conversation:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        choice = self.tool_choice
        is_named = isinstance(choice, dict) and choice.get("type") == "function"
        return Conversation(
            [*system, *messages],
            [tool.as_tool() for tool in self.tools],
            {"function": choice} if is_named else choice,
            self.parallel_tool_calls,
            self.chat_template_kwargs,
            self.reasoning.effort,
        )


def _as_messages(items: Iterable[_Item]) -> list[Json]:
    """Converts items to chat messages. An assistant's reasoning, text and calls in a row make one message."""
    messages: list[Json] = []
    for item in items:
        if isinstance(item, _CallOutput):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _join_texts(item.output)})
            continue
        if isinstance(item, _Message) and item.role != "assistant":
            messages.append({"role": item.role, "content": _join_texts(item.content)})
            continue
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        turn = messages[-1]
        if isinstance(item, _Call):
            call = {
                "id": item.call_id,
                "type": "function",
                "function": {"name": item.name, "arguments": item.arguments},
            }
            turn.setdefault("tool_calls", []).append(call)
        elif isinstance(item, _Message | _Reasoning) and (text := _join_texts(item.content)):
            key = "content" if isinstance(item, _Message) else "reasoning_content"
            turn[key] = f"{turn[key]}\n{text}" if turn.get(key) else text
    return messages


def _join_texts(parts: Iterable[_Text]) -> str:
    return "\n".join(part.text for part in parts)
