"""OLMo 2, with norms after each half of a layer and across all heads; and OLMo 3, which adds windows."""

from collections.abc import Mapping
from typing import Any

from jaxinfer.models.config import Config
from jaxinfer.models.families.common import NAMES, Family, read_decoder, update_blocks, with_window
from jaxinfer.models.rope import read_rope, ropes_by_layer_type
from jaxinfer.models.settings import Settings

_DEFAULTS = {"rms_norm_eps": 1e-5}
_NAMES = NAMES | {
    "attention_out_norm": ["post_attention_layernorm.weight"],
    "mlp_out_norm": ["post_feedforward_layernorm.weight"],
}


def read_olmo2(settings: Settings, rope: Mapping[str, Any] | None = None) -> Config:
    return update_blocks(read_decoder(settings, rope=rope, normed_across_heads=True), norms="after")


def read_olmo3(settings: Settings) -> Config:
    settings.expect("partial_rotary_factor", 1)
    theta = {"rope_theta": settings.get("rope_theta", 500_000)}
    full, local = ropes_by_layer_type(settings, theta, theta)
    config = read_olmo2(settings, full)
    head_size = settings.positive_int("head_dim", config.hidden_size // settings.positive_int("num_attention_heads"))
    rope, _ = read_rope(local, head_size, config.context_length)
    return with_window(config, settings, lambda layer: (layer + 1) % 4 > 0, rope=rope)


FAMILIES = {
    "olmo2": Family(read_olmo2, _DEFAULTS, [_NAMES]),
    "olmo3": Family(read_olmo3, _DEFAULTS | {"sliding_window": 4096}, [_NAMES]),
}
