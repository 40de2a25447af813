"""The body of a request to /v1/responses."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, PrivateAttr

from jaxinfer.server.content import for_template
from jaxinfer.server.fields import CONSTRAINT_NAMES, Fields, Json
from jaxinfer.server.responses_items import LOADED_TOOLS, Input, ItemReference, as_messages, loaded_tools
from jaxinfer.server.responses_tools import ResponsesTool
from jaxinfer.server.schema import Count, GenerationBody, Items, OutputFormat
from jaxinfer.server.tools import Toolbox
from jaxinfer.text.conversation import Conversation

# OpenAI's limits.
_METADATA_PAIRS = 16
_METADATA_KEY_LENGTH = 64
_METADATA_VALUE_LENGTH = 512

# What `include` may ask for. Each belongs to a hosted tool, a picture or hidden reasoning, which no response here has.
_Extra = Literal[
    "reasoning.encrypted_content",
    "file_search_call.results",
    "web_search_call.results",
    "web_search_call.action.sources",
    "message.input_image.image_url",
    "computer_call_output.output.image_url",
    "code_interpreter_call.outputs",
]


class _ReasoningOptions(Fields):
    effort: str | None = None

    # The reasoning is returned in full, and the chat template decides how much earlier reasoning the model sees.
    unused = {"summary", "generate_summary", "context", "mode", "experimental"}


class _TextOptions(Fields):
    format: OutputFormat | None = None

    unused = {"verbosity"}  # a hint that only OpenAI's models were trained on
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


class ResponsesBody(GenerationBody, Input):
    """The body of a request to /v1/responses."""

    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Count | None = None
    tools: Items[ResponsesTool] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: _ReasoningOptions = _ReasoningOptions()
    text: _TextOptions = _TextOptions()
    chat_template_kwargs: Json = {}
    store: bool = True
    metadata: Annotated[Json, AfterValidator(_check_metadata_limits)] = {}
    include: Items[_Extra] = []
    _given_tools: list[Any] = PrivateAttr([])

    # `max_tool_calls` counts only calls of hosted tools. `context_management` only allows compaction.
    unused = GenerationBody.unused | {"max_tool_calls", "context_management", "storage_routing", "client_metadata"}
    unused |= {"access_programs", "background_options", "image"}
    unsupported = {**GenerationBody.unsupported, "background": False, "truncation": "disabled", "top_logprobs": 0}
    unsupported |= {"conversation": None, "prompt": None}

    @classmethod
    def parse(cls, fields: Json) -> Self:
        body = super().parse(fields)
        body._given_tools = fields.get("tools") or []
        return body

    @property
    def echoed_tools(self) -> list[Json]:
        """The tools as the client sent them. In a response, OpenAI's types want two more fields for a function."""
        defaults = {"parameters": None, "strict": False}
        return [defaults | tool if tool.get("type") == "function" else tool for tool in self._given_tools]

    @property
    def formats(self) -> list[Any]:
        return [*super().formats, self.text.format]

    def messages(self, find_item: Callable[[str], Json]) -> list[Json]:
        """The input as messages. `find_item` returns a stored item by its id."""

        def resolve(item: Any) -> Any:
            return Input.parse({"input": [find_item(item.id)]}).input[0] if isinstance(item, ItemReference) else item

        return as_messages(map(resolve, self.input))

    def toolbox(self, messages: Sequence[Json]) -> Toolbox:
        has_search = any(tool.kind == "tool_search" for given in self.tools for tool in given.client_tools())
        return Toolbox(self.tools, loaded_tools(messages), can_load=has_search)

    def conversation(self, messages: Sequence[Json], toolbox: Toolbox) -> Conversation:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        plain = [{key: value for key, value in message.items() if key != LOADED_TOOLS} for message in messages]
        conversation = Conversation(
            for_template([*system, *plain], self._pictures),
            tool_choice=toolbox.openai_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
        )
        return toolbox.add_to(conversation)
