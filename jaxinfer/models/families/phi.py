"""Phi-3, Phi-3.5 and Phi-4: a Llama with stacked matrices, and with LongRoPE in the models for long contexts."""

from jaxinfer.models.config import Config
from jaxinfer.models.families.common import NAMES, Family, read_decoder, with_window
from jaxinfer.models.rope import rope_settings
from jaxinfer.models.settings import Settings

_DEFAULTS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
_NAMES = NAMES | {"qkv": ["self_attn.qkv_proj.weight"] * 3, "gate_up": ["mlp.gate_up_proj.weight"] * 2}


def read_config(settings: Settings) -> Config:
    for key in ("attention_bias", "mlp_bias", "lm_head_bias"):
        settings.expect(key, False)
    settings.ignore("full_attn_mod", "interpolate_factor")  # Phi-4-mini states them, and its code reads neither
    rope = rope_settings(settings)
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # LongRoPE's earlier names in this family
        rope["rope_type"] = "longrope"
    return with_window(read_decoder(settings, rope=rope, partial_rope=True), settings, lambda layer: True)


FAMILIES = {"phi3": Family(read_config, _DEFAULTS, [_NAMES])}
