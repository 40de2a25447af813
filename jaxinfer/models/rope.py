"""Rotary position embeddings: from a config's settings to the frequency of each pair of dimensions."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxinfer.errors import ModelError
from jaxinfer.models.mixers.attention import Rope
from jaxinfer.models.settings import Settings

logger = logging.getLogger(__name__)

_KINDS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")


def rope_settings(config: Settings) -> dict[str, Any]:
    """Collects a config's RoPE settings in one dict.

    Older configs keep them at the top level and in rope_scaling. Newer configs gather them in rope_parameters.
    """
    top_level = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    stated = top_level | config.section("rope_parameters") | config.section("rope_scaling")
    if (trained := config.get("original_max_position_embeddings")) is not None:  # in transformers, the top level wins
        stated["original_max_position_embeddings"] = trained
    return stated


def ropes_by_layer_type(
    settings: Settings, full: Mapping[str, Any], sliding: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Returns the RoPE settings of the full-attention layers and of the sliding layers.

    `full` and `sliding` are the defaults. rope_scaling applies only to the full-attention layers.
    """
    ropes = Settings(settings.section("rope_parameters"))
    stated = ropes.section("full_attention") | settings.section("rope_scaling"), ropes.section("sliding_attention")
    for key in sorted(ropes.unread):
        ropes.expect(key, None)
    return [{**full, **stated[0]}, {**sliding, **stated[1]}]


def read_rope(
    stated: Mapping[str, Any], head_size: int, context_length: int, max_model_len: int | None = None
) -> tuple[Rope, int]:
    """Returns the `Rope` for the `stated` settings, and the context length.

    YaRN may extend the context length, and LongRoPE may shorten it.
    """
    rope = Settings(stated)
    magnitude = 1.0
    kind = rope.get("rope_type", rope.get("type", "default"))
    theta = rope.number("rope_theta", 10_000)
    rotary_dim = int(head_size * rope.number("partial_rotary_factor", 1))
    size = head_size if kind == "proportional" else rotary_dim
    if size % 2 or not 0 < size <= head_size:
        raise ModelError(f"config.json: head_dim and partial_rotary_factor must turn an even number, not {size}")
    trained_len = rope.positive_int("original_max_position_embeddings", context_length)

    # Rounded where transformers rounds: at position 100,000, a frequency's last bit is a visible angle.
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    wavelengths = (theta ** exponents.astype(np.float64)).astype(np.float32)  # over 2 pi
    frequencies = 1 / wavelengths
    if kind == "linear":
        frequencies /= rope.number("factor")
    elif kind == "llama3":
        frequencies = _interpolate(frequencies, _llama3_ramp(frequencies, rope, trained_len), rope.number("factor"))
    elif kind == "yarn":
        factor = rope.number("factor", context_length / trained_len)
        frequencies = _interpolate(frequencies, _yarn_ramp(len(frequencies), rope, theta, trained_len), factor)
        magnitude = rope.number("attention_factor", _yarn_magnitude(rope, factor))
        context_length = max(context_length, int(factor * trained_len))
    elif kind == "longrope":
        # transformers switches to the long factors in mid-sequence. Cached keys cannot be rotated again, so the
        # choice of factors is made once, here.
        short, long = (_factors(rope, key, len(frequencies)) for key in ("short_factor", "long_factor"))
        growth = math.log(max(rope.number("factor", context_length / trained_len), 1)) / math.log(max(trained_len, 2))
        magnitude = rope.number("attention_factor", math.sqrt(1 + growth))
        is_long = (max_model_len or 0) > trained_len
        frequencies = 1 / (wavelengths * (long if is_long else short))
        context_length = context_length if is_long else min(trained_len, context_length)
    elif kind == "proportional":  # only the fastest pairs rotate, at their frequencies in a full-width RoPE
        frequencies = np.where(np.arange(len(frequencies)) < rotary_dim // 2, frequencies / rope.number("factor", 1), 0)
    elif kind == "dynamic":  # it differs from the default only past the context length, where nothing runs
        rope.number("factor")
    elif kind != "default":
        raise ModelError(f"config.json: rope_type {kind!r} is not supported; supported: {', '.join(_KINDS)}")

    if unknown := sorted(rope.unread):
        logger.warning("Ignoring keys of config.json that %s RoPE does not have: %s", kind, ", ".join(unknown))
    return Rope(tuple(frequencies.tolist()), magnitude), context_length


def _factors(rope: Settings, key: str, count: int) -> np.ndarray:
    if not isinstance(factors := rope.get(key), list) or len(factors) != count:
        raise ModelError(f"config.json: longrope needs {count} numbers in {key}, not {factors!r:.80}")
    return np.array([Settings({key: factor}).number(key) for factor in factors], np.float32)


def _yarn_magnitude(rope: Settings, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    keys = ("mscale", "mscale_all_dim")
    rope.ignore(*keys)
    mscale, mscale_all_dim = map(rope.number, keys) if all(map(rope.get, keys)) else (1, 0)
    return (1 + mscale * growth) / (1 + mscale_all_dim * growth)


def _interpolate(frequencies: np.ndarray, kept: np.ndarray, factor: float) -> np.ndarray:
    """Divides the low frequencies by `factor`, keeps the high frequencies, and blends those in between.

    `kept` is each frequency's blend weight, from 0 (divided) to 1 (unchanged). A frequency is low if it completes few
    rotations within the original training length.
    """
    return ((1 - kept) * frequencies / factor + kept * frequencies).astype(np.float32)


def _llama3_ramp(frequencies: np.ndarray, rope: Settings, trained: int) -> np.ndarray:
    """Llama 3's blend weights for `_interpolate`, which are linear in the rotations within the original context."""
    rotations = frequencies * trained / (2 * math.pi)
    low = rope.number("low_freq_factor")
    high = rope.number("high_freq_factor")
    return np.clip((rotations - low) / (high - low), 0, 1) if high > low else rotations >= low


def _yarn_ramp(pairs: int, rope: Settings, theta: float, trained: int) -> np.ndarray:
    """YaRN's blend weights for `_interpolate` (Peng et al., arXiv 2309.00071), which are linear in the pair's index."""
    if theta <= 1:
        raise ModelError(f"config.json: YaRN needs a rope_theta above 1, not {theta}")
    rotations = rope.number("beta_fast", 32), rope.number("beta_slow", 1)
    fast, slow = (pairs * math.log(trained / (2 * math.pi * count), theta) for count in rotations)
    if rope.flag("truncate", True):
        fast = math.floor(fast)
        slow = math.ceil(slow)
    fast = max(fast, 0)
    slow = min(slow, 2 * pairs - 1)
    return 1 - np.clip((np.arange(pairs, dtype=np.float32) - fast) / (slow - fast or 1e-3), 0, 1)
