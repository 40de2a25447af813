"""What the bodies of all routes share: formats and the sampling settings."""

import hashlib
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, PrivateAttr

from jaxinfer.defaults import MAX_BIASED_TOKENS, MAX_TOP_LOGPROBS
from jaxinfer.errors import RequestError
from jaxinfer.sampling_params import SamplingParams, merge_with_defaults, params_per_sample
from jaxinfer.server.fields import CONSTRAINT_NAMES, SYNONYM_NAMES, Fields, Json
from jaxinfer.server.limits import MAX_STOP_LENGTH, MAX_STOPS
from jaxinfer.server.picture_access import PictureAccess


def str_as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _with_int_keys(bias: Any) -> Any:
    if isinstance(bias, dict) and len(bias) <= MAX_BIASED_TOKENS and all(key.isdecimal() for key in bias):
        return {int(key): value for key, value in bias.items()}
    raise ValueError(f"it must be an object whose keys are at most {MAX_BIASED_TOKENS} token ids")


_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]  # or a million bad items would make a million errors
Count = Annotated[int, Field(ge=1)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[Items[_Stop], BeforeValidator(str_as_list), Field(max_length=MAX_STOPS)]


class OutputFormat(Fields):
    """The form of the answer, as the Responses API and Anthropic's API state it."""

    type: Literal["text", "json_object", "json_schema"] = "json_schema"
    json_schema: Json | None = Field(None, alias="schema")

    unused = {"name", "description", "strict"}
    elsewhere = {*CONSTRAINT_NAMES, "properties", "required", "enum"}

    def constraints(self) -> Json:
        if self.type == "json_schema" and self.json_schema is None:
            raise RequestError("a format of type json_schema needs a schema")
        if self.type == "text" and self.json_schema is not None:
            raise RequestError("a format of type text takes no schema; give it the type json_schema")
        is_any_object = self.type == "json_object" and self.json_schema is None
        return {"json_schema": {"type": "object"} if is_any_object else self.json_schema}


class _ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: OutputFormat = OutputFormat(schema=None)
    bare_schema: Json | None = Field(None, alias="schema")  # where llama.cpp's server takes it

    unused = OutputFormat.unused
    elsewhere = OutputFormat.elsewhere

    def constraints(self) -> Json:
        schemas = [schema for schema in (self.json_schema.json_schema, self.bare_schema) if schema is not None]
        if len(schemas) > 1 and schemas[0] != schemas[1]:
            raise RequestError("response_format has two schemas; give one")
        return OutputFormat(type=self.type, schema=schemas[0] if schemas else None).constraints()


class _StructuredOutputs(Fields):
    json_schema: Any = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choices: Items[str] | None = Field(None, alias="choice")
    grammar: str | None = None

    unused = {"disable_any_whitespace", "disable_fallback"}
    unsupported = {"structural_tag": None, "whitespace_pattern": None, "disable_additional_properties": False}
    elsewhere = set(CONSTRAINT_NAMES)
    ignores_unknown = False

    def constraints(self) -> Json:
        any_object = {"json_schema": {"type": "object"}} if self.json_object else {}
        return any_object | self.model_dump(exclude={"json_object"}, exclude_none=True)


class _StreamOptions(Fields):
    include_usage: bool = False

    unsupported = {"include_obfuscation": False, "continuous_usage_stats": False}


class Body(Fields):
    """The body of a request."""

    model: str | None = None
    _pictures: PictureAccess | None = PrivateAttr(None)

    def with_pictures(self, access: PictureAccess | None) -> Self:
        """`access` is None if the request's model reads only text."""
        body = self.model_copy()
        body._pictures = access
        return body

    @property
    def sequences(self) -> int:
        return 1


class GenerationBody(Body):
    """The fields of every route that generates. `SamplingParams` checks the ranges of the fields that go to it."""

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    speed_tier: Literal["ultrafast", "standard"] = "ultrafast"
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    response_format: _ResponseFormat | None = None
    structured_outputs: _StructuredOutputs | None = None
    grammar: str = ""  # where llama.cpp's server takes it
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
    logit_bias: Annotated[dict[int, float], BeforeValidator(_with_int_keys)] = {}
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
    unsupported |= dict.fromkeys(["structural_tag", "thinking_token_budget", "moderation", "chat_template"])
    unsupported |= {"return_token_ids": False, "return_tokens_as_token_ids": False, "watermarking": False}
    unsupported |= {"typical_p": 1, "repeat_penalty": 1, "mirostat": 0, "n": 1, "num_beams": 1, "do_sample": True}
    unsupported |= {"top_a": 0, "tfs_z": 1, "dry_multiplier": 0, "xtc_probability": 0, "dynatemp_range": 0}
    unsupported |= {"n_predict": -1, "no_repeat_ngram_size": 0, "grammar_lazy": False, "grammar_triggers": []}
    unsupported |= {"logprobs": False, "top_logprobs": 0, "echo": False, "continue_final_message": False}
    elsewhere = SYNONYM_NAMES | {"tools", "tool_choice", "chat_template_kwargs", "documents", "text"}
    elsewhere |= {"previous_response_id", "sampling_params", "generation_config", "options", "extra_body"}

    @property
    def client_names(self) -> list[Any]:
        return [self.cache_salt, self.safety_identifier, self.user]

    @property
    def formats(self) -> list[Any]:
        """The fields that may constrain the answer."""
        return [
            self.response_format,
            self.structured_outputs,
            _StructuredOutputs.parse({"grammar": self.grammar or None}),
        ]

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Fills in the fields that the client left out."""
        given = {name: getattr(self, name) for name in defaults.keys() & self.model_fields_set}
        return self.model_copy(update=merge_with_defaults(given, defaults))

    def scoped_to(self, api_key: str | None) -> Self:
        """Sets `cache_salt` to a hash of the API key and of the fields that identify the client."""
        names = [None if name == "" else name for name in (api_key, *self.client_names)]
        is_anonymous = all(name is None for name in names)
        salt = None if is_anonymous else hashlib.sha256(json.dumps(names).encode()).hexdigest()
        return self.model_copy(update={"cache_salt": salt})

    def with_lora(self, name: str | None) -> Self:
        body = self.model_copy()
        body._lora = name
        return body

    def sampling(self, choices: int = 1, **others: Any) -> list[SamplingParams]:
        """The `SamplingParams` of each choice, which differ only in their seeds."""
        names = (GenerationBody.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()) - {"seed", "grammar"}
        constraints = [
            item for form in self.formats if form for item in form.constraints().items() if item[1] is not None
        ]
        if len(constraints) > 1:
            raise RequestError("the request constrains the answer in two ways; give one format")
        settings = {name: getattr(self, name) for name in names} | dict(constraints) | others
        seed = None if self.seed is None else self.seed % 2**64
        first = SamplingParams(**settings, seed=seed, speculative=self.speed_tier == "ultrafast", lora=self._lora)
        return params_per_sample(first, choices)
