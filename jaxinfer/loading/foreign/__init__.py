"""Checkpoints that other tools quantized. Their codes are moved into our layout, and never rounded again."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxinfer.errors import ModelError
from jaxinfer.hub import Source
from jaxinfer.loading.foreign import awq, compressed, fp8, gptq, modelopt, mxfp4
from jaxinfer.loading.foreign.module import QuantizationScheme
from jaxinfer.models.families import text_settings
from jaxinfer.models.settings import Settings

_SCHEMES: dict[str, Callable[[Settings], QuantizationScheme]] = {
    "gptq": gptq.read_scheme,
    "awq": awq.read_scheme,
    "compressed-tensors": compressed.read_scheme,
    "fp8": fp8.read_scheme,
    "fbgemm_fp8": fp8.read_scheme,
    "modelopt": modelopt.read_scheme,
    "mxfp4": mxfp4.read_scheme,
}


def find_scheme(source: Source, raw: Mapping[str, Any]) -> QuantizationScheme | None:
    if not (stated := _quantization_config(source, Settings(text_settings(raw)))):
        return None
    method = stated.get("quant_method")
    if not isinstance(method, str) or method not in _SCHEMES:
        raise ModelError(
            f"config.json: quantization_config with quant_method {method!r} is not supported; "
            f"supported: {', '.join(_SCHEMES)}"
        )
    return _SCHEMES[method](Settings(stated))._replace(exceptions=tuple(_unquantized_patterns(Settings(stated))))


def _quantization_config(source: Source, settings: Settings) -> dict[str, Any]:
    """Returns the quantization_config, from config.json or from a tool's own file. Empty if the weights are plain."""
    stated = settings.section("quantization_config") or settings.section("compression_config")
    if source.has("hf_quant_config.json") and str(stated.get("quant_method", "modelopt")).startswith("modelopt"):
        file = Settings(content := source.read_json("hf_quant_config.json"))
        stated = stated | (file.section("quantization") or content)
        return (
            stated | {"quant_method": "modelopt"} if stated.get("quant_algo") else {}
        )  # with no quant_algo, only the cache is quantized
    if stated:
        return {"quant_method": "modelopt"} | stated if "quant_algo" in stated else stated
    if source.has("quantize_config.json"):  # early GPTQ checkpoints
        return {"quant_method": "gptq"} | source.read_json("quantize_config.json")
    if source.has("quant_config.json"):  # early AWQ checkpoints
        content = source.read_json("quant_config.json")
        return {
            "quant_method": "awq",
            "bits": content.get("w_bit"),
            "group_size": content.get("q_group_size"),
        } | content
    if settings.get("quantization"):
        raise ModelError("config.json: MLX's quantization is not supported; choose the original model, with --quant")
    return {}


def _unquantized_patterns(settings: Settings) -> Iterator[str]:
    """Yields a regex for each module that is left unquantized. Each tool names those modules in its own way."""
    lists = (
        settings.get(key, [])
        for key in ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "dynamic")
    )
    for entry in (str(module) for listed in lists if isinstance(listed, list | dict) for module in listed):
        kind, colon, pattern = entry.replace("language_model.", "").partition(":")
        if entry in settings.section("dynamic") and kind != "-":
            continue
        with contextlib.suppress(re.error):
            glob = ".*".join(map(re.escape, kind.split("*")))
            yield re.compile(f"^(?:{pattern})" if colon else rf"(^|\.){glob}(\.|$)").pattern
