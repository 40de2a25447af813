"""The bodies of requests. A field that is not listed here is refused, and so is a value that would be ignored."""

import hashlib
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from jaxinfer.defaults import MAX_BIASED_TOKENS, MAX_TOP_LOGPROBS
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.server.errors import ApiError
from jaxinfer.server.limits import MAX_DEPTH, MAX_STOP_LENGTH, MAX_STOPS, nests_too_deep

_SEED_STRIDE = 0x9E3779B97F4A7C15  # between the choices of a request, so that they miss its neighbours' seeds


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _as_prompts(value: Any) -> Any:
    return [value] if isinstance(value, list) and value and type(value[0]) is int else _listed(value)


def _as_object(text: Any) -> Any:
    """Chat templates take a call's arguments as an object, and the API as text."""
    try:
        value = json.loads(text or "{}") if isinstance(text, str) else text
        if not nests_too_deep(value):
            return value
    except (ValueError, RecursionError):
        pass
    raise ValueError(f"it must be a JSON object of at most {MAX_DEPTH} levels")


def _by_id(bias: Any) -> Any:
    if isinstance(bias, dict) and len(bias) <= MAX_BIASED_TOKENS and all(key.isdecimal() for key in bias):
        return {int(key): value for key, value in bias.items()}
    raise ValueError(f"it must be an object whose keys are at most {MAX_BIASED_TOKENS} token ids")


_Item = TypeVar("_Item")
_List = Annotated[list[_Item], Field(fail_fast=True)]  # or a million bad items would make a million errors
_Count = Annotated[int, Field(ge=1)]
_Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        return {key: one for key, one in fields.items() if one is not None} if isinstance(fields, dict) else fields


class _StreamOptions(_StrictModel):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class RequestBody(_StrictModel):
    """The fields that chat and completion requests share. `SamplingParams` checks the ranges of its own."""

    model: str | None = None
    n: _Count = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    speed_tier: Literal["ultrafast", "standard"] = "ultrafast"
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[_List[_Stop], BeforeValidator(_listed), Field(max_length=MAX_STOPS)] = []
    logit_bias: Annotated[dict[int, float], BeforeValidator(_by_id)] = {}
    ignore_eos: bool = False
    # These change no output, and keep clients' caches apart.
    cache_salt: str | None = None
    safety_identifier: Any = None
    user: Any = None

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as failure:
            raise _explain(failure) from None

    @property
    def sequences(self) -> int:
        return self.n

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Fills in the fields that the client left out."""
        return self.model_copy(update={name: defaults[name] for name in defaults.keys() - self.model_fields_set})

    def scoped_to(self, api_key: str | None) -> Self:
        """Sets `cache_salt` to a hash of the API key and of the fields that identify the client."""
        names = [None if one == "" else one for one in (api_key, self.cache_salt, self.safety_identifier, self.user)]
        is_anonymous = all(one is None for one in names)
        salt = None if is_anonymous else hashlib.sha256(json.dumps(names).encode()).hexdigest()
        return self.model_copy(update={"cache_salt": salt})

    def sampling(self, choice: int, **others: Any) -> SamplingParams:
        same = "temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"
        return SamplingParams(
            **{name: getattr(self, name) for name in (*same, "stop", "logit_bias", "cache_salt", "ignore_eos")},
            seed=None if self.seed is None else (self.seed + choice * _SEED_STRIDE) % 2**64,
            speculative=self.speed_tier == "ultrafast",
            **others,
        )


class CompletionBody(RequestBody):
    """The body of a request to /v1/completions."""

    prompt: Annotated[list[Any], BeforeValidator(_as_prompts), Field(min_length=1)]
    max_tokens: Annotated[int, Field(ge=0)] = 16
    max_completion_tokens: _Count | None = None
    echo: bool = False
    logprobs: _Top | None = None
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    @property
    def sequences(self) -> int:
        return self.n * len(self.prompt)


class _TextPart(_StrictModel):
    type: Literal["text"]
    text: str


class _CalledFunction(_StrictModel):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_as_object)]
    parsed_arguments: Any = Field(None, exclude=True)  # OpenAI's clients add such fields to a reply


class _ToolCall(_StrictModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction
    index: Any = Field(None, exclude=True)


class _Message(_StrictModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[_List[_TextPart], BeforeValidator(_as_parts)] | None = None
    name: str | None = None
    tool_calls: _List[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    annotations: Any = Field(None, exclude=True)
    parsed: Any = Field(None, exclude=True)
    type: Literal["text"] = Field("text", exclude=True)  # lm-evaluation-harness adds it

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self) -> dict[str, Any]:
        fields = self.model_dump(exclude_none=True, exclude=set() if self.tool_calls else {"tool_calls"})
        if self.reasoning_content and not any(part.text for part in self.content or ()):
            fields["thinking"] = self.reasoning_content  # gpt-oss's template calls it so, and refuses it beside content
        role = "system" if self.role == "developer" else self.role
        return fields | {"role": role, "content": "\n".join(part.text for part in self.content or ())}


class _Function(_StrictModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Literal[False] = Field(False, exclude=True)


class _Tool(_StrictModel):
    type: Literal["function"]
    function: _Function


class _TextFormat(_StrictModel):
    type: Literal["text"]


class ChatBody(RequestBody):
    """The body of a request to /v1/chat/completions."""

    messages: Annotated[_List[_Message], Field(min_length=1)]
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Top = 0
    tools: _List[_Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    response_format: _TextFormat | None = None
    modalities: _List[Literal["text"]] = []
    # These change no output.
    metadata: Any = None
    prediction: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    service_tier: Any = None
    store: Any = None

    @model_validator(mode="after")
    def _ranks_only_with_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        return [tool.model_dump(exclude_none=True) for tool in self.tools] if self.tool_choice == "auto" else []


def _explain(failure: ValidationError) -> ApiError:
    error = failure.errors()[0]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"]).lstrip(".")[:200]
    reason, given = error["msg"].removeprefix("Value error, "), f"{error['input']!r:.80}"
    match error["type"]:
        case "extra_forbidden":
            return ApiError(400, f"{param} is not supported", param=param, code="unsupported_parameter")
        case "literal_error":
            message = f"{param} = {given} is not supported; it must be {error['ctx']['expected']}"
            return ApiError(400, message, param=param, code="unsupported_value")
        case "missing":
            return ApiError(400, f"{param} is required", param=param, code="missing_required_parameter")
    return ApiError(400, f"{param} = {given} is not valid: {reason}" if param else reason, param=param or None)
