"""The sampling settings that a model's makers recommend."""

from typing import Any

from jaxinfer.decode.limits import check_sampling_value
from jaxinfer.errors import ModelError, RequestError
from jaxinfer.loading.source import Source

_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")


def read_sampling_defaults(source: Source) -> dict[str, Any]:
    """Those that generation_config.json states, as fields of `SamplingParams`."""
    stated = source.read_json("generation_config.json", optional=True)
    settings = {name: stated[name] for name in _SETTINGS if stated.get(name) is not None}
    if settings.get("top_k") == -1:  # vLLM's spelling of off
        settings["top_k"] = 0
    if stated.get("do_sample") is False:
        settings["temperature"] = 0.0
    elif stated.get("do_sample") or settings.keys() & {"top_k", "top_p", "min_p"}:
        settings = {"temperature": 1.0} | settings
    for name, value in settings.items():
        try:
            check_sampling_value(name, value)
        except RequestError as error:
            raise ModelError(f"generation_config.json of {source.name}: {error}") from None
    return settings
