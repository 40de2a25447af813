"""Rotary position embeddings: from a config's settings to the frequency of each pair of dimensions."""

import math

import numpy as np

from jaxinfer.errors import ModelError
from jaxinfer.models.config import Settings


def read_rope_frequencies(config: Settings, head_size: int, context_length: int) -> tuple[float, ...]:
    # Older configs keep these at the top and in rope_scaling; newer ones gather them in rope_parameters.
    top_level = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope = Settings(top_level | config.section("rope_parameters") | config.section("rope_scaling"))
    rope.expect("partial_rotary_factor", 1)
    kind = rope.get("rope_type", rope.get("type", "default"))

    # Rounded where transformers rounds: at position 100,000, a frequency's last bit is a visible angle.
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    frequencies = 1 / (rope.number("rope_theta", 10_000) ** exponents.astype(np.float64)).astype(np.float32)
    if kind == "linear":
        frequencies /= rope.number("factor")
    elif kind == "llama3":
        frequencies = _stretch_long_waves(frequencies, rope, context_length)
    elif kind == "dynamic":  # it differs from the default only past the context length, where nothing runs
        rope.number("factor")
    elif kind != "default":
        raise ModelError(
            f"config.json: rope_type {kind!r} is not supported; only default, linear, dynamic and llama3 are"
        )

    if unknown := sorted(rope.unread - {"original_max_position_embeddings"}):
        raise ModelError(f"config.json: the RoPE setting {', '.join(unknown)} is not supported with rope_type {kind!r}")
    return tuple(frequencies.tolist())


def _stretch_long_waves(frequencies: np.ndarray, rope: Settings, context_length: int) -> np.ndarray:
    """Llama 3 slows the waves that turn little within its first training length, and blends those between."""
    turns = frequencies * rope.count("original_max_position_embeddings", context_length) / (2 * math.pi)
    few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    kept = np.clip((turns - few) / (many - few), 0, 1) if many > few else turns >= few
    return ((1 - kept) * frequencies / rope.number("factor") + kept * frequencies).astype(np.float32)
