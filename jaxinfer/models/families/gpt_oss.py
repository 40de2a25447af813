"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clipped gate."""

from jaxinfer.backends.reference.layers import GatedActivation
from jaxinfer.models.config import Config
from jaxinfer.models.families.common import (
    GGUF_NAMES,
    NAMES,
    Family,
    read_decoder,
    read_experts,
    update_blocks,
    with_window,
)
from jaxinfer.models.rope import rope_settings
from jaxinfer.models.settings import Settings

_DEFAULTS = {
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000,
    "max_position_embeddings": 131_072,
}
_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}
_NAMES = NAMES | {
    "sinks": ["self_attn.sinks"],
    "router": ["mlp.router.weight"],
    "router_bias": ["mlp.router.bias"],
    "experts_gate_up_bias": ["mlp.experts.gate_up_proj_bias"] * 2,
    "experts_down_bias": ["mlp.experts.down_proj_bias"],
}
_GGUF_NAMES = GGUF_NAMES | {
    "sinks": "attn_sinks",
    "router_bias": "ffn_gate_inp.bias",
    "experts_gate_up_bias": "ffn_gate_exps.bias ffn_up_exps.bias",
    "experts_down_bias": "ffn_down_exps.bias",
}


def read_config(settings: Settings) -> Config:
    settings.ignore("experts_per_token", "initial_context_length")  # each is stated twice
    rope = rope_settings(settings)
    config = read_decoder(settings, rope=rope if rope.keys() & {"rope_type", "type"} else _YARN | rope, sinks=True)
    return update_blocks(
        with_window(config, settings, lambda layer: layer % 2 == 0),
        mlp_size=0,
        experts=read_experts(settings, biased=True, interleaved=True),
        gate=GatedActivation(
            settings.number("swiglu_alpha", 1.702), limit=settings.number("swiglu_limit", 7), offset=1.0
        ),
    )


FAMILIES = {
    "gpt_oss": Family(
        read_config, _DEFAULTS, [_NAMES], transposed=("experts_gate_up", "experts_down"), gguf_names=_GGUF_NAMES
    )
}
