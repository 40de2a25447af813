"""Checkpoints that other tools quantized. Their codes are moved into our layout, and never rounded again."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxinfer.errors import ModelError
from jaxinfer.hub import Source
from jaxinfer.loading.foreign import awq, compressed, fp8, gptq, mxfp4
from jaxinfer.loading.foreign.module import QuantizationScheme
from jaxinfer.models.families import text_settings
from jaxinfer.models.settings import Settings

_SCHEMES: dict[str, Callable[[Settings], QuantizationScheme]] = {
    "gptq": gptq.read_scheme,
    "awq": awq.read_scheme,
    "compressed-tensors": compressed.read_scheme,
    "fp8": fp8.read_scheme,
    "fbgemm_fp8": fp8.read_scheme,
    "mxfp4": mxfp4.read_scheme,
}


def find_scheme(source: Source, raw: Mapping[str, Any]) -> QuantizationScheme | None:
    settings = Settings(text_settings(raw))
    stated = settings.section("quantization_config") or settings.section("compression_config")
    if not stated and source.has("quantize_config.json"):  # where early GPTQ checkpoints keep it
        stated = {"quant_method": "gptq"} | source.read_json("quantize_config.json")
    if not stated:
        return None
    method = stated.get("quant_method")
    if not isinstance(method, str) or method not in _SCHEMES:
        raise ModelError(
            f"config.json: quantization_config with quant_method {method!r} is not supported; "
            f"supported: {', '.join(_SCHEMES)}"
        )
    return _SCHEMES[method](Settings(stated))._replace(exceptions=tuple(_exceptions(Settings(stated))))


def _exceptions(settings: Settings) -> Iterator[str]:
    """Lists the modules that are left unquantized. Each tool names them in its own way."""
    lists = (settings.get(key, []) for key in ("modules_to_not_convert", "ignored_layers", "ignore", "dynamic"))
    for entry in (str(one) for listed in lists if isinstance(listed, list | dict) for one in listed):
        kind, marked, pattern = entry.replace("language_model.", "").partition(":")
        if entry in settings.section("dynamic") and kind != "-":
            continue
        with contextlib.suppress(re.error):
            yield re.compile(f"^(?:{pattern})" if marked else rf"(^|\.){re.escape(kind)}(\.|$)").pattern
