"""The rules for the fields of every object in a request.

A field that would change the output and is not supported is refused, and so is a misspelling or synonym of a known
field. Any other unknown field is ignored, and logged once.
"""

import functools
import logging
from collections.abc import Set
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from jaxinfer.server.errors import ApiError

logger = logging.getLogger(__name__)

Json = dict[str, Any]

# Names for one thing, in the APIs served here and in the APIs of other engines.
CONSTRAINT_NAMES = (
    *("structured_outputs", "json", "schema", "json_schema", "json_object", "regex", "choice", "choices", "grammar"),
    *("ebnf", "gbnf", "lark", "pattern", "format", "response_schema", "output_format", "guided_decoding"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "output_schema", "json_mode"),
)
TOOL_SCHEMA_NAMES = ("parameters", "input_schema", "args_schema", "arguments", "properties")
_SYNONYMS = (
    CONSTRAINT_NAMES,
    TOOL_SCHEMA_NAMES,
    (
        "model",
        "lora",
        "lora_name",
        "lora_path",
        "lora_request",
        "adapter",
        "adapter_id",
        "adapter_name",
        "lora_id",
        "lora_adapter",
    ),
    (
        "max_output_tokens",
        "max_tokens",
        "max_completion_tokens",
        "max_new_tokens",
        "max_length",
        "num_predict",
        "max_tokens_to_sample",
    ),
    ("min_tokens", "min_new_tokens", "min_length"),
    ("stop", "stop_sequences", "stop_strings", "stop_words"),
    ("seed", "random_seed"),
    ("input", "messages", "prompt"),
    ("system", "instructions", "system_prompt", "messages"),
    ("reasoning_effort", "reasoning", "thinking", "think", "enable_thinking", "output_config"),
    ("speed_tier", "speculative"),
)
SYNONYM_NAMES = {name for group in _SYNONYMS for name in group} - set(TOOL_SCHEMA_NAMES)

_SHORTEST_WITH_SLIP = 6
_MOST_WARNINGS = 200
_warnings: set[tuple[str, str]] = set()


class Fields(BaseModel):
    """An object in a request. A null counts as absent."""

    model_config = ConfigDict(extra="forbid", strict=True)

    unused: ClassVar[set[str]] = set()  # known fields that change no output
    unsupported: ClassVar[Json] = {}  # known fields that would change the output, each with its "off" value
    elsewhere: ClassVar[set[str]] = set()  # fields that would change the output, and belong in another place or API
    ignores_unknown: ClassVar[bool] = True  # false where any field can only be meant to constrain

    @classmethod
    def parse(cls, fields: Json) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as failure:
            raise _explain(failure) from None

    @model_validator(mode="before")
    @classmethod
    def _without_ignored(cls, fields: Any) -> Any:
        """Drops the fields that are ignored. An unsupported field that is turned on stays, for pydantic to refuse."""
        if not isinstance(fields, dict):
            return fields
        kept = {}
        known = _names_of(cls)
        for name, value in fields.items():
            if value is None or (name in cls.unused and name not in known):
                continue
            if name in known or (name in cls.unsupported and value != cls.unsupported[name]):
                kept[name] = value
            elif name not in cls.unsupported and not _is_empty_or_redundant(name, fields, known):
                cls._check_unknown(name)
        return kept

    @classmethod
    def _check_unknown(cls, name: str) -> None:
        meanings = _meanings_by_spelling(cls)
        meant = next((meanings[spelling] for spelling in _spellings(name[:80]) if spelling in meanings), None)
        if (meant is None and cls.ignores_unknown) or meant in cls.unused - _names_of(cls):
            warn_once("Ignoring the unknown field %a, in this request and in later ones", name)
            return
        synonyms = [synonym for group in _SYNONYMS if meant in group for synonym in group]
        advice = next((f"; use {synonym}" for synonym in (meant, *synonyms) if synonym in _names_of(cls)), "")
        raise PydanticCustomError("misplaced", "{advice}", {"name": name[:80], "advice": advice})


def _is_empty_or_redundant(name: str, fields: Json, known: Set[str]) -> bool:
    """Whether an unknown field is empty, or repeats a synonym. An empty schema or list of choices is a constraint."""
    value = fields[name]
    if value == "" or (value in ([], {}) and name not in CONSTRAINT_NAMES):
        return True
    synonyms = {synonym for group in _SYNONYMS if name in group for synonym in group}
    return any(fields.get(synonym) == value for synonym in synonyms & known)


@functools.cache
def _names_of(kind: type[Fields]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in kind.model_fields.items())


@functools.cache
def _meanings_by_spelling(kind: type[Fields]) -> dict[str, str]:
    names = [*sorted(kind.elsewhere), *kind.unsupported, *sorted(kind.unused), *sorted(_names_of(kind))]
    near_matches = {spelling: name for name in names for spelling in _spellings(name)}
    return near_matches | {_spellings(name)[0]: name for name in names}


def _spellings(name: str) -> list[str]:
    """Returns variants of a name, to match misspellings by.

    Two names share a variant if they differ only in case, in underscores, in a plural, or by one typo in a long word.
    """
    letters = name.lower().replace("_", "").replace("-", "")
    if len(letters) < _SHORTEST_WITH_SLIP:
        return [letters, letters.removesuffix("s")]
    return [letters, *(letters[:place] + letters[place + 1 :] for place in range(len(letters)))]


def warn_once(message: str, name: str) -> None:
    """Logs a warning about a name in a request, such as a field's, the first time that the name comes."""
    if (message, name[:80]) not in _warnings and len(_warnings) < _MOST_WARNINGS:
        _warnings.add((message, name[:80]))
        logger.warning(message, name[:80])


def _explain(failure: ValidationError) -> ApiError:
    error = failure.errors()[0]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"]).lstrip(".")[:200]
    reason = error["msg"].removeprefix("Value error, ")
    given = f"{error['input']!r:.80}"
    match error["type"]:
        case "extra_forbidden":
            return ApiError(400, f"{param} is not supported", param=param, code="unsupported_parameter")
        case "misplaced":
            param = f"{param}.{error['ctx']['name']}".lstrip(".")
            return ApiError(400, f"{param} is not supported{reason}", param=param, code="unsupported_parameter")
        case "literal_error":
            message = f"{param} = {given} is not supported; it must be {error['ctx']['expected']}"
            return ApiError(400, message, param=param, code="unsupported_value")
        case "union_tag_invalid":
            message = f"{param}.type = {error['ctx']['tag']!r:.80} is not supported; it must be one of "
            return ApiError(400, message + error["ctx"]["expected_tags"], param=param, code="unsupported_value")
        case "missing":
            return ApiError(400, f"{param} is required", param=param, code="missing_required_parameter")
    if not param:
        return ApiError(400, reason)
    return ApiError(400, f"{param} = {given} is not valid: {reason}", param=param, quote=f"= {given}")
