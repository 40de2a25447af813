"""The sliding window of a Mistral or a Qwen, which llama.cpp's converter leaves out of the file."""

import contextlib
import json
import logging

from jaxinfer.gguf_files.header import Header
from jaxinfer.gguf_files.settings import Json

logger = logging.getLogger(__name__)


# For each model_type that a file is read as: the model_types with a window that the original model may have had.
_ORIGINAL_TYPES = {
    "llama": ("mistral", "ministral"),
    "mixtral": ("mixtral",),
    **{name: (name,) for name in ("qwen2", "qwen3", "qwen3_moe")},
}
_WINDOW_KEYS = ("model_type", "sliding_window", "use_sliding_window", "max_window_layers", "layer_types")
_SHAPE_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")

# The published models that have a window, by `_SHAPE_KEYS` and RoPE's base. Their fine-tunes have the same window.
_MISTRAL_7B_FIRST = (32, 4096, 14336, 32, 8, 1e4)
_MINISTRAL_8B = (36, 4096, 12288, 32, 8, 1e8)
_PUBLISHED: dict[tuple[float, ...], Json] = {
    _MISTRAL_7B_FIRST: {"model_type": "mistral", "sliding_window": 4096},
    _MINISTRAL_8B: {
        "model_type": "ministral",
        "sliding_window": 32768,
        "layer_types": ["full_attention", *["sliding_attention"] * 3] * 9,
    },
}


def with_window(config: Json, header: Header) -> Json:
    """Returns the config with the model's sliding window, if it has one.

    The window comes from the first of these: the original's config.json beside the GGUF file, the file's metadata, and
    a published model with the same shapes.
    """
    if config["model_type"] not in _ORIGINAL_TYPES or config.get("attention_bias"):
        return config
    if original := _original_beside(config, header):
        return _with_settings(config, original)
    if window := header.get("attention.sliding_window"):
        model_type = _ORIGINAL_TYPES[config["model_type"]][0]
        is_qwen = model_type.startswith("qwen")
        every_layer = {"use_sliding_window": True, "max_window_layers": 0} if is_qwen else {}
        return _with_settings(config, {"model_type": model_type, "sliding_window": window, **every_layer})
    shape = (*map(config.get, _SHAPE_KEYS), config["rope_parameters"]["rope_theta"])
    if config["model_type"] != "llama" or shape not in _PUBLISHED:
        return config
    message = "%s has the shapes of a Mistral with a window of %d tokens; a config.json beside it can say otherwise"
    logger.info(message, header.path.name, _PUBLISHED[shape]["sliding_window"])
    return _with_settings(config, _PUBLISHED[shape])


def _original_beside(config: Json, header: Header) -> Json | None:
    """The config.json beside the GGUF file, if its model type and shapes match `config`; otherwise None.

    The converter writes into the original model's folder by default.
    """
    model_types = config["model_type"], *_ORIGINAL_TYPES[config["model_type"]]
    with contextlib.suppress(OSError, ValueError):  # then it is some other file
        original = json.loads(header.path.with_name("config.json").read_bytes())
        if isinstance(original, dict) and original.get("model_type") in model_types:
            return original if all(original.get(key) == config.get(key) for key in _SHAPE_KEYS) else None
    return None


def _with_settings(config: Json, original: Json) -> Json:
    kept = {key: value for key, value in config.items() if key != "attention_bias"}
    return kept | {key: original[key] for key in _WINDOW_KEYS if key in original}
