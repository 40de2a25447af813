"""Finds the family that a config.json belongs to."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxinfer.errors import ModelError
from jaxinfer.models import llama
from jaxinfer.models.config import Config, Settings

logger = logging.getLogger(__name__)


class Family(NamedTuple):
    read_config: Callable[[Settings], Config]
    tensor_rows: Callable[[Config, str, int | None], dict[str, int]]


FAMILIES = {"llama": Family(llama.read_config, llama.tensor_rows)}

# Keys that say nothing about the forward pass.
_INERT = re.compile(
    r"_.*|.*_token_id|.*dropout|.*_version|transformers.*|architectures|(torch_)?dtype"
    r"|initializer_range|is_llama_config|pretraining_tp|(quantization|compression)_config|use_cache"
)


def text_settings(raw: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of the language model, which a multimodal config nests in text_config."""
    nested = {key: value for key, value in Settings(raw).section("text_config").items() if value is not None}
    return {key: value for key, value in raw.items() if key != "text_config"} | nested


def read_family(raw: Mapping[str, Any]) -> tuple[Family, Config]:
    settings = Settings(text_settings(raw))
    name = settings.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise ModelError(f"config.json: model_type {name!r} is not supported; supported: {', '.join(FAMILIES)}")
    config = FAMILIES[name].read_config(settings)
    if unknown := sorted(key for key in settings.unread if not _INERT.fullmatch(key)):
        logger.warning("Ignoring keys of config.json that a %s model does not have: %s", name, ", ".join(unknown))
    return FAMILIES[name], config
