"""What the bodies of all routes share: the rules for fields, and the sampling settings.

A field that would change the output and is not supported is refused. One that nobody knows is ignored, and logged once.
"""

import hashlib
import json
import logging
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, ValidationError, model_validator

from jaxinfer.defaults import MAX_BIASED_TOKENS, MAX_TOP_LOGPROBS
from jaxinfer.errors import RequestError
from jaxinfer.sampling_params import SamplingParams, with_own_seeds
from jaxinfer.server.errors import ApiError
from jaxinfer.server.limits import MAX_DEPTH, MAX_STOP_LENGTH, MAX_STOPS, nests_too_deep

logger = logging.getLogger(__name__)

Json = dict[str, Any]

_MOST_LOGGED_FIELDS = 200
_logged_fields: set[str] = set()


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def as_text_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _as_object(text: Any) -> Any:
    """Chat templates take a call's arguments as an object, and OpenAI's API as text."""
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
Items = Annotated[list[_Item], Field(fail_fast=True)]  # or a million bad items would make a million errors
Count = Annotated[int, Field(ge=1)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
JsonObject = Annotated[Json, BeforeValidator(_as_object)]
_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[Items[_Stop], BeforeValidator(listed), Field(max_length=MAX_STOPS)]


class Fields(BaseModel):
    """An object in a request. A null counts as absent."""

    model_config = ConfigDict(extra="forbid", strict=True)

    unused: ClassVar[set[str]] = set()  # known fields that change no output
    unsupported: ClassVar[Json] = {}  # known fields that would, each with its value for off

    @classmethod
    def parse(cls, fields: Json) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as failure:
            raise _explain(failure) from None

    @model_validator(mode="before")
    @classmethod
    def _without_ignored(cls, fields: Any) -> Any:
        """What is unsupported stays, for pydantic to refuse."""
        if not isinstance(fields, dict):
            return fields
        kept, known = {}, {field.alias or name for name, field in cls.model_fields.items()}
        for name, value in fields.items():
            if value is not None and (name in known or value != cls.unsupported.get(name, value)):
                kept[name] = value
            elif value is not None and name not in cls.unsupported and name not in cls.unused:
                _log_unknown(name[:80])
        return kept


class TextPart(Fields):
    """A piece of a message's content. Pictures, sound and files are refused."""

    type: Literal["text"]
    text: str

    unused = {"cache_control", "citations"}


def joined(parts: list[TextPart] | None) -> str:
    return "\n".join(part.text for part in parts or ())


TextParts = Annotated[Items[TextPart], BeforeValidator(as_text_parts)]


class OutputFormat(Fields):
    """The form of the answer, as the Responses API and Anthropic's state it."""

    type: Literal["text", "json_object", "json_schema"] = "json_schema"
    json_schema: Json | None = Field(None, alias="schema")

    unused = {"name", "description", "strict"}

    def constraints(self) -> Json:
        if self.type == "json_schema" and self.json_schema is None:
            raise RequestError("a format of type json_schema needs a schema")
        return {"json_schema": {"text": None, "json_object": {"type": "object"}}.get(self.type, self.json_schema)}


class _ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: OutputFormat = OutputFormat(schema=None)

    def constraints(self) -> Json:
        return self.json_schema.model_copy(update={"type": self.type}).constraints()


class _StructuredOutputs(Fields):
    json_schema: Any = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choices: Items[str] | None = Field(None, alias="choice")
    grammar: str | None = None

    unused = {"disable_any_whitespace", "disable_fallback"}
    unsupported = {"structural_tag": None, "whitespace_pattern": None, "disable_additional_properties": False}

    def constraints(self) -> Json:
        any_object = {"json_schema": {"type": "object"}} if self.json_object else {}
        return any_object | self.model_dump(exclude={"json_object"}, exclude_none=True)


class _StreamOptions(Fields):
    include_usage: bool = False

    unsupported = {"include_obfuscation": False, "continuous_usage_stats": False}


class Body(Fields):
    """The body of a request."""

    model: str | None = None

    @property
    def sequences(self) -> int:
        return 1


class GenerationBody(Body):
    """The fields of every route that generates. `SamplingParams` checks the ranges of its own."""

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    speed_tier: Literal["ultrafast", "standard"] = "ultrafast"
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    response_format: _ResponseFormat | None = None
    structured_outputs: _StructuredOutputs | None = None
    # These change no output, and keep clients' caches apart.
    safety_identifier: Any = None
    user: Any = None
    # These go to `SamplingParams` as they are.
    cache_salt: str | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Annotated[dict[int, float], BeforeValidator(_by_id)] = {}
    stop: Stops = []
    stop_token_ids: Items[int] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: int = 0
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    allowed_token_ids: Items[int] | None = None
    bad_words: Items[_Stop] = []
    _lora: str | None = PrivateAttr(None)

    unused = {"metadata", "service_tier", "request_id", "session_id", "spaces_between_special_tokens"}
    unused |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    unsupported = {
        "use_beam_search": False,
        "length_penalty": 1,
        "best_of": 1,
        "priority": 0,
        "truncation_side": "left",
    }
    unsupported |= dict.fromkeys(["prompt_logprobs", "logprob_token_ids", "logits_processors", "repetition_detection"])
    unsupported |= dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"])
    unsupported |= dict.fromkeys(["grammar", "json_schema", "thinking_token_budget", "moderation", "chat_template"])
    unsupported |= {"return_token_ids": False, "return_tokens_as_token_ids": False, "watermarking": False}
    unsupported |= {"typical_p": 1, "repeat_penalty": 1, "mirostat": 0, "n": 1}

    @property
    def client_names(self) -> list[Any]:
        return [self.cache_salt, self.safety_identifier, self.user]

    @property
    def formats(self) -> list[Any]:
        """The fields that may constrain the answer."""
        return [self.response_format, self.structured_outputs]

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Fills in the fields that the client left out."""
        return self.model_copy(update={name: defaults[name] for name in defaults.keys() - self.model_fields_set})

    def scoped_to(self, api_key: str | None) -> Self:
        """Sets `cache_salt` to a hash of the API key and of the fields that identify the client."""
        names = [None if one == "" else one for one in (api_key, *self.client_names)]
        is_anonymous = all(one is None for one in names)
        salt = None if is_anonymous else hashlib.sha256(json.dumps(names).encode()).hexdigest()
        return self.model_copy(update={"cache_salt": salt})

    def with_lora(self, name: str | None) -> Self:
        body = self.model_copy()
        body._lora = name
        return body

    def sampling(self, choices: int = 1, **others: Any) -> list[SamplingParams]:
        """The settings of each choice, which differ in their seeds."""
        names = (GenerationBody.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()) - {"seed"}
        stated = [item for one in self.formats if one for item in one.constraints().items() if item[1] is not None]
        if len(stated) > 1:
            raise RequestError("the request constrains the answer in two ways; give one format")
        settings = {name: getattr(self, name) for name in names} | dict(stated) | others
        seed = None if self.seed is None else self.seed % 2**64
        first = SamplingParams(**settings, seed=seed, speculative=self.speed_tier == "ultrafast", lora=self._lora)
        return with_own_seeds(first, choices)


def _log_unknown(name: str) -> None:
    if name not in _logged_fields and len(_logged_fields) < _MOST_LOGGED_FIELDS:
        _logged_fields.add(name)
        logger.warning("Ignoring the unknown field %a, in this request and in later ones", name)


def _explain(failure: ValidationError) -> ApiError:
    error = failure.errors()[0]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"]).lstrip(".")[:200]
    reason, given = error["msg"].removeprefix("Value error, "), f"{error['input']!r:.80}"
    match error["type"]:
        case "extra_forbidden":
            advice = "; use structured_outputs" * (param.startswith("guided_") or param in ("grammar", "json_schema"))
            return ApiError(400, f"{param} is not supported{advice}", param=param, code="unsupported_parameter")
        case "literal_error":
            message = f"{param} = {given} is not supported; it must be {error['ctx']['expected']}"
            return ApiError(400, message, param=param, code="unsupported_value")
        case "union_tag_invalid":
            message = f"{param}.type = {error['ctx']['tag']!r:.80} is not supported; it must be one of "
            return ApiError(400, message + error["ctx"]["expected_tags"], param=param, code="unsupported_value")
        case "missing":
            return ApiError(400, f"{param} is required", param=param, code="missing_required_parameter")
    return ApiError(400, f"{param} = {given} is not valid: {reason}" if param else reason, param=param or None)
