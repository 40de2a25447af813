"""Checkpoints that other tools quantized. Their codes are moved into our layout, and never rounded again."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxinfer.errors import ModelError
from jaxinfer.loading.foreign import awq, compressed, fp8, gptq, mxfp4
from jaxinfer.loading.foreign.module import Scheme
from jaxinfer.loading.source import Source
from jaxinfer.models.families import text_settings
from jaxinfer.models.settings import Settings

_SCHEMES: dict[str, Callable[[Settings], Scheme]] = {
    "gptq": gptq.read_scheme,
    "awq": awq.read_scheme,
    "compressed-tensors": compressed.read_scheme,
    "fp8": fp8.read_scheme,
    "fbgemm_fp8": fp8.read_scheme,
    "mxfp4": mxfp4.read_scheme,
}


def find_scheme(source: Source, raw: Mapping[str, Any]) -> Scheme | None:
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
    return _SCHEMES[method](Settings(stated))
