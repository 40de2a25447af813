"""Gemma 3's text model: GELU, norms around each half of a layer, and windows that have a RoPE of their own."""

from dataclasses import replace

from jaxinfer.backends.reference.layers import GELU
from jaxinfer.models.config import Config
from jaxinfer.models.families.common import NAMES, Family, read_decoder, update_blocks, with_window
from jaxinfer.models.rope import read_rope, ropes_by_layer_type
from jaxinfer.models.settings import Settings

_DEFAULTS = {  # the larger models' configs leave most of these out
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
GEMMA_NAMES = NAMES | {
    "attention_out_norm": ["post_attention_layernorm.weight"],
    "mlp_norm": ["pre_feedforward_layernorm.weight"],
    "mlp_out_norm": ["post_feedforward_layernorm.weight"],
}


def read_config(settings: Settings) -> Config:
    settings.expect("hidden_activation", "gelu_pytorch_tanh")
    settings.expect("attn_logit_softcapping", None)
    settings.expect("final_logit_softcapping", None)
    settings.expect("use_bidirectional_attention", False)
    settings.expect("partial_rotary_factor", 1)

    thetas = settings.get("rope_theta", 1e6), settings.get("rope_local_base_freq", 1e4)
    full, local = ropes_by_layer_type(settings, *({"rope_theta": theta} for theta in thetas))
    scale = settings.number("query_pre_attn_scalar") ** -0.5
    config = read_decoder(settings, rope=full, normed=True, scale=scale)
    pattern = settings.positive_int("sliding_window_pattern", 6)
    rope, _ = read_rope(local, settings.positive_int("head_dim"), config.context_length)
    config = with_window(config, settings, lambda layer: (layer + 1) % pattern > 0, rope=rope)
    return replace(update_blocks(config, gate=GELU, norms="both"), embedding_scale=config.hidden_size**0.5)


FAMILIES = {
    "gemma3": Family(read_config, _DEFAULTS, [GEMMA_NAMES], [name for name in GEMMA_NAMES if name.endswith("_norm")])
}
