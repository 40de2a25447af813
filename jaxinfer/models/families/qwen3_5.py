"""Qwen3.5's text model, dense or with experts: most layers are Gated DeltaNet, and the rest gated attention."""

from jaxinfer.errors import ModelError
from jaxinfer.models.config import Config
from jaxinfer.models.families.common import (
    GGUF_NAMES,
    NAMES,
    Family,
    layers_of_type,
    read_decoder,
    read_experts,
    update_blocks,
)
from jaxinfer.models.families.qwen import SEPARATE_EXPERTS, text_rope_settings
from jaxinfer.models.mixers.delta_net import DeltaNet
from jaxinfer.models.settings import Settings

_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32_768}
_LESS_ONE = ("attention_norm", "mlp_norm", "query_norm", "key_norm", "final_norm")
_NAMES = NAMES | {
    "delta_in": [*["linear_attn.in_proj_qkv.weight"] * 3, "linear_attn.in_proj_z.weight"],
    "delta_rates": ["linear_attn.in_proj_b.weight", "linear_attn.in_proj_a.weight"],
    "convolution": ["linear_attn.conv1d.weight"] * 3,
    "log_speeds": ["linear_attn.A_log"],
    "rate_bias": ["linear_attn.dt_bias"],
    "delta_norm": ["linear_attn.norm.weight"],
    "delta_out": ["linear_attn.out_proj.weight"],
}
_MOE_NAMES = _NAMES | {
    "router": ["mlp.gate.weight", "mlp.shared_expert_gate.weight"],
    "gate_up": ["mlp.shared_expert.gate_proj.weight", "mlp.shared_expert.up_proj.weight"],
    "down": ["mlp.shared_expert.down_proj.weight"],
}
_GGUF_NAMES = GGUF_NAMES | {
    "delta_in": "attn_qkv attn_gate | attn_qkv_gate",
    "delta_rates": "ssm_beta ssm_alpha | ssm_beta_alpha",
    "convolution": "ssm_conv1d",
    "log_speeds": "ssm_a",
    "rate_bias": "ssm_dt.bias",
    "delta_norm": "ssm_norm",
    "delta_out": "ssm_out",
}


def read_dense(settings: Settings, mlp_key: str = "intermediate_size") -> Config:
    settings.expect("attn_output_gate", True)
    settings.choice("output_gate_type", ("swish", "silu"), "silu")
    settings.expect("mlp_only_layers", [])
    settings.ignore("mamba_ssm_dtype")  # the state is always float32
    config = read_decoder(settings, mlp_key, text_rope_settings(settings), partial_rope=True, normed=True, gated=True)

    keys = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    delta = DeltaNet(*(settings.positive_int(f"linear_{key}") for key in keys))
    if delta.heads % delta.key_heads:
        raise ModelError(
            f"config.json: linear_num_value_heads {delta.heads} "
            f"is no multiple of linear_num_key_heads {delta.key_heads}"
        )
    interval = settings.positive_int("full_attention_interval", 4)
    linear = layers_of_type(settings, "linear_attention", lambda index: (index + 1) % interval > 0)
    return update_blocks(config, linear, mixer=delta)


def read_moe(settings: Settings) -> Config:
    config = read_dense(settings, "shared_expert_intermediate_size")
    return update_blocks(config, experts=read_experts(settings, "moe_intermediate_size"))


FAMILIES = {
    "qwen3_5": Family(read_dense, _DEFAULTS, [_NAMES], _LESS_ONE, gguf_names=_GGUF_NAMES),
    "qwen3_5_moe": Family(
        read_moe, _DEFAULTS, [_MOE_NAMES, _MOE_NAMES | SEPARATE_EXPERTS], _LESS_ONE, gguf_names=_GGUF_NAMES
    ),
}
