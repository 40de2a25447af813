"""Rotary position embeddings: from a config's settings to the frequency of each pair of dimensions."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxinfer.errors import ModelError
from jaxinfer.models.config import Rope
from jaxinfer.models.settings import Settings

_KINDS = ("default", "linear", "dynamic", "llama3", "yarn")


def rope_settings(config: Settings) -> dict[str, Any]:
    """Older configs keep these at the top and in rope_scaling; newer ones gather them in rope_parameters."""
    top_level = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    stated = top_level | config.section("rope_parameters") | config.section("rope_scaling")
    if (trained := config.get("original_max_position_embeddings")) is not None:  # in transformers, the top level wins
        stated["original_max_position_embeddings"] = trained
    return stated


def read_rope(stated: Mapping[str, Any], head_size: int, context_length: int) -> tuple[Rope, int]:
    """Also returns the context's length, which YaRN may extend."""
    rope, magnitude = Settings(stated), 1.0
    kind, theta = rope.get("rope_type", rope.get("type", "default")), rope.number("rope_theta", 10_000)
    size = int(head_size * rope.number("partial_rotary_factor", 1))
    if size % 2 or not 0 < size <= head_size:
        raise ModelError(f"config.json: head_dim and partial_rotary_factor must turn an even number, not {size}")
    trained = rope.count("original_max_position_embeddings", context_length)

    # Rounded where transformers rounds: at position 100,000, a frequency's last bit is a visible angle.
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    frequencies = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
    if kind == "linear":
        frequencies /= rope.number("factor")
    elif kind == "llama3":
        frequencies = _slowed(frequencies, _llama3_kept(frequencies, rope, trained), rope.number("factor"))
    elif kind == "yarn":
        factor = rope.number("factor", context_length / trained)
        frequencies = _slowed(frequencies, _yarn_kept(len(frequencies), rope, theta, trained), factor)
        magnitude = rope.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
        context_length = max(context_length, int(factor * trained))
    elif kind == "dynamic":  # it differs from the default only past the context length, where nothing runs
        rope.number("factor")
    elif kind != "default":
        raise ModelError(f"config.json: rope_type {kind!r} is not supported; supported: {', '.join(_KINDS)}")

    if unknown := sorted(rope.unread):
        raise ModelError(f"config.json: the RoPE setting {', '.join(unknown)} is not supported with rope_type {kind!r}")
    return Rope(tuple(frequencies.tolist()), magnitude), context_length


def _slowed(frequencies: np.ndarray, kept: np.ndarray, factor: float) -> np.ndarray:
    """Waves that turn little within the first training length are slowed, fast ones kept, and the rest blended."""
    return ((1 - kept) * frequencies / factor + kept * frequencies).astype(np.float32)


def _llama3_kept(frequencies: np.ndarray, rope: Settings, trained: int) -> np.ndarray:
    turns = frequencies * trained / (2 * math.pi)
    few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return np.clip((turns - few) / (many - few), 0, 1) if many > few else turns >= few


def _yarn_kept(pairs: int, rope: Settings, theta: float, trained: int) -> np.ndarray:
    """Peng et al., arXiv 2309.00071. The blend is linear in the pair's index."""
    if theta <= 1:
        raise ModelError(f"config.json: YaRN needs a rope_theta above 1, not {theta}")
    turns = rope.number("beta_fast", 32), rope.number("beta_slow", 1)
    fast, slow = (pairs * math.log(trained / (2 * math.pi * count), theta) for count in turns)
    if rope.flag("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
    return 1 - np.clip((np.arange(pairs, dtype=np.float32) - fast) / (slow - fast or 1e-3), 0, 1)
