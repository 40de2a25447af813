"""The sampling settings and chat options that a row may state, as columns or in a line of OpenAI's batch format."""

import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

from jaxinfer.errors import RequestError
from jaxinfer.sampling_params import GRAMMARS, SamplingParams

CHAT_OPTIONS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "chat_template_kwargs",
    "reasoning_effort",
    "continue_final_message",
    "add_generation_prompt",
)

_LIBRARY_ONLY = {"n", "logits_processors", "interventions", "hidden_states", "prompt_hidden_states"}
_FIELDS = {field.name for field in fields(SamplingParams)} - _LIBRARY_ONLY
_OTHER_NAMES = {"max_completion_tokens": "max_tokens", "max_new_tokens": "max_tokens", "response_format": "json_schema"}
# Datasets use "choices" and "grammar" for other things, so those count only inside "sampling_params".
SETTING_COLUMNS = (*sorted(_FIELDS - {"choices", "grammar"}), *_OTHER_NAMES, "sampling_params")

_TEXT_SETTINGS = ("regex", "grammar", "cache_salt", "lora")
# A point before three digits may be a thousands separator, and a spreadsheet's exponent hides digits that it dropped.
_UNCLEAR_WHOLE_NUMBER = re.compile(r"[1-9]\d{0,2}\.\d{3}|\d\.\d+E\+\d+")
_INERT_IN_FORMAT = ("name", "description", "strict")
_IS_RAW = {"/v1/chat/completions": False, "/v1/completions": True}
_INERT_IN_BATCH = {"model", "user", "store", "metadata", "stream", "service_tier", "logprobs", "prompt_cache_key"}


def from_cell(value: Any) -> Any:
    """Parses a cell whose text is a JSON list, object or boolean. Any other value is returned unchanged."""
    if isinstance(value, str) and (value.lstrip()[:1] in ("[", "{") or value.strip().lower() in ("true", "false")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value.lower() if value.strip().isalpha() else value)
    return value


class BatchRequest(NamedTuple):
    """A line of OpenAI's batch format."""

    body: dict[str, Any]  # without the fields that change no output
    is_raw: bool
    model: str | None


def open_batch_line(line: Mapping[str, Any]) -> BatchRequest:
    url = line.get("url", "/v1/chat/completions")
    body = line["body"]
    if url not in list(_IS_RAW) or not isinstance(body, dict):
        raise RequestError(
            f"a batch line needs an object as its body, and a url of {' or '.join(_IS_RAW)}, not {url!r:.80}"
        )
    model = str(body["model"]) if body.get("model") else None
    if type(count := body.get("logprobs")) is int:  # a count in a completion, but a flag in a chat
        body = {"top_logprobs": count} | body
    body = {
        key: value
        for key, value in body.items()
        if value is not None and key not in _INERT_IN_BATCH and (key, value) != ("n", 1)
    }
    supported = {"prompt" if _IS_RAW[url] else "messages", *CHAT_OPTIONS, *SETTING_COLUMNS} - {"lora"}
    if unsupported := body.keys() - supported:
        raise RequestError(f"{min(unsupported)!r:.80} is not supported in a batch line for {url}")
    return BatchRequest(body, _IS_RAW[url], model)


def sampling_fields(stated: Mapping[str, Any]) -> dict[str, Any]:
    """Turns `DataRow.settings` into fields of `SamplingParams`, which checks their values."""
    flat = dict(stated)
    if not isinstance(nested := from_cell(flat.pop("sampling_params", {})), dict):
        raise RequestError(f'"sampling_params" must be an object, not {nested!r:.80}')
    settings: dict[str, Any] = {}
    for given_name, given in (pair for pair in (*flat.items(), *nested.items()) if pair[1] is not None):
        if (name := _OTHER_NAMES.get(given_name, given_name)) not in _FIELDS:
            raise RequestError(f"{name!r:.80} is not a sampling setting")
        value = _schema_of(from_cell(given)) if given_name == "response_format" else _value(name, given)
        if name in settings and settings[name] != value:
            raise RequestError(f"the row gives {name} twice, the second time as {given_name}; keep one")
        settings[name] = value
    return settings


def with_row_settings(params: SamplingParams, stated: Mapping[str, Any], adapter: str | None = None) -> SamplingParams:
    """A command's `params` with a row's settings on top. A row's schema or grammar replaces the command's."""
    settings = sampling_fields(stated)
    if adapter:
        settings["lora"] = adapter
    unconstrained: dict[str, Any] = {"json_schema": None, "regex": None} if settings.keys() & GRAMMARS else {}
    return replace(params, **unconstrained | settings) if settings else params


def _schema_of(form: Any) -> Any:
    """The JSON schema that an OpenAI `response_format` asks for, or None for plain text."""
    if isinstance(form, dict):
        form = {key: value for key, value in form.items() if value is not None and key not in _INERT_IN_FORMAT}
    match form:
        case {"type": "json_schema" | "json_object", "json_schema": {"schema": schema}}:
            return schema
        case {"type": "json_schema" | "json_object", "schema": schema}:
            return schema
        case {"type": "json_object" | "text" as kind, **others} if not others:
            return {"type": "object"} if kind == "json_object" else None
    raise RequestError(
        f"response_format must be of type text, json_object, or json_schema with a schema, not {form!r:.80}"
    )


def _value(name: str, value: Any) -> Any:
    """Converts a cell to the type of the sampling setting `name`, where possible. `SamplingParams` checks the rest."""
    if name in _TEXT_SETTINGS:
        return value
    if name == "stop":
        return parsed if isinstance(parsed := from_cell(value), list) else value
    if isinstance(value := from_cell(value), str):
        is_float = isinstance(getattr(SamplingParams, name, None), float)  # then a comma is a decimal comma
        if not is_float and _UNCLEAR_WHOLE_NUMBER.fullmatch(value.strip()):
            raise RequestError(f"{name} is {value!r}, which can be read in two ways; write it in digits alone")
        with contextlib.suppress(ValueError):
            value = int(value) if value.strip().isdecimal() else float(value.replace(",", ".") if is_float else value)
    if name == "logit_bias" and isinstance(value, dict):
        return {int(token) if token.isdecimal() else token: bias for token, bias in value.items()}
    # pandas writes whole numbers as floats in a column that has gaps.
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
