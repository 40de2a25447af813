"""The sampling settings and chat options that a row may state, as columns or in a line of OpenAI's batch format."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.sampling_params import SamplingParams

CHAT_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "reasoning_effort")

_FIELDS = {one.name for one in fields(SamplingParams)} - {"n", "lora", "logits_processors"}  # the library's alone
_OTHER_NAMES = dict.fromkeys(("max_completion_tokens", "max_new_tokens"), "max_tokens")
# Datasets use "choices" and "grammar" for other things, so those count only inside "sampling_params".
SETTING_COLUMNS = (*sorted(_FIELDS - {"choices", "grammar"}), *_OTHER_NAMES, "response_format", "sampling_params")

_TEXT_SETTINGS = ("regex", "grammar", "cache_salt")
_IS_RAW = {"/v1/chat/completions": False, "/v1/completions": True}
_INERT_IN_BATCH = {"model", "user", "store", "metadata", "stream", "service_tier", "logprobs", "prompt_cache_key"}


def from_cell(value: Any) -> Any:
    """A cell of a table holds a list, an object or a truth value as text."""
    if isinstance(value, str) and (value.lstrip()[:1] in ("[", "{") or value.strip().lower() in ("true", "false")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value.lower() if value.strip().isalpha() else value)
    return value


def open_batch_line(line: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
    """The request's body, and whether its prompt is raw."""
    url, body = line.get("url", "/v1/chat/completions"), line["body"]
    if url not in list(_IS_RAW) or not isinstance(body, dict):
        raise RequestError(
            f"a batch line needs an object as its body, and a url of {' or '.join(_IS_RAW)}, not {url!r:.80}"
        )
    if type(count := body.get("logprobs")) is int:  # in a chat it is a flag, beside top_logprobs
        body = {"top_logprobs": count} | body
    body = {
        key: one
        for key, one in body.items()
        if one is not None and key not in _INERT_IN_BATCH and (key, one) != ("n", 1)
    }
    if unsupported := body.keys() - {"prompt" if _IS_RAW[url] else "messages", *CHAT_OPTIONS, *SETTING_COLUMNS}:
        raise RequestError(f"{min(unsupported)!r:.80} is not supported in a batch line for {url}")
    return body, _IS_RAW[url]


def sampling_fields(stated: Mapping[str, Any]) -> dict[str, Any]:
    """Turns `DataRow.settings` into fields of `SamplingParams`, which checks their values."""
    flat = dict(stated)
    if not isinstance(nested := from_cell(flat.pop("sampling_params", {})), dict):
        raise RequestError(f'"sampling_params" must be an object, not {nested!r:.80}')
    settings = {_OTHER_NAMES.get(name, name): value for name, value in (flat | nested).items() if value is not None}
    if "response_format" in settings:
        settings["json_schema"] = _schema_of(from_cell(settings.pop("response_format")))
    if unknown := settings.keys() - _FIELDS:
        raise RequestError(f"{min(unknown)!r:.80} is not a sampling setting")
    return {name: _value(name, value) for name, value in settings.items()}


def _schema_of(form: Any) -> Any:
    match form:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return schema
    raise RequestError(
        f"response_format must be of type text, json_object, or json_schema with a schema, not {form!r:.80}"
    )


def _value(name: str, value: Any) -> Any:
    if name in _TEXT_SETTINGS:
        return value
    if name == "stop":
        return listed if isinstance(listed := from_cell(value), list) else value
    if isinstance(value := from_cell(value), str):
        is_fraction = isinstance(getattr(SamplingParams, name, None), float)  # so a comma in it is a decimal one
        with contextlib.suppress(ValueError):
            value = (
                int(value) if value.strip().isdecimal() else float(value.replace(",", ".") if is_fraction else value)
            )
    if name == "logit_bias" and isinstance(value, dict):
        return {int(token) if token.isdecimal() else token: bias for token, bias in value.items()}
    # pandas writes whole numbers as floats in a column that has gaps.
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
