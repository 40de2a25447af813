"""DeepSeek-V2 and V3, Kimi K2 and GLM-4.7-Flash: latent attention, and experts after a few dense layers."""

import math

from jaxinfer.models.config import Config
from jaxinfer.models.families.common import (
    GGUF_NAMES,
    NAMES,
    Family,
    mlp_names,
    read_decoder,
    read_grouped_experts,
    update_blocks,
)
from jaxinfer.models.families.qwen import SEPARATE_EXPERTS
from jaxinfer.models.mixers.attention import Attention
from jaxinfer.models.mixers.latent_attention import LatentAttention
from jaxinfer.models.rope import rope_settings
from jaxinfer.models.settings import Settings

EXPERT_NAMES = (
    NAMES | mlp_names("mlp.shared_experts", "shared_") | {"choice_bias": ["mlp.gate.e_score_correction_bias"]}
)
_NAMES = EXPERT_NAMES | {
    "latent_in": ["self_attn.kv_a_proj_with_mqa.weight", "self_attn.q_a_proj.weight"],
    "latent_norm": ["self_attn.kv_a_layernorm.weight"],
    "query_latent_norm": ["self_attn.q_a_layernorm.weight"],
    "query_up": ["self_attn.q_b_proj.weight"],
    "query": ["self_attn.q_proj.weight"],
    "latent_up": ["self_attn.kv_b_proj.weight"],  # see `models.latent_up`
}
_GGUF_NAMES = GGUF_NAMES | {
    "latent_in": "attn_kv_a_mqa attn_q_a",
    "latent_norm": "attn_kv_a_norm",
    "query_latent_norm": "attn_q_a_norm",
    "query_up": "attn_q_b",
    "query": "attn_q",
    "key_up": "attn_k_b",
    "value_up": "attn_v_b",
    "latent_up": "attn_kv_b",  # in older files
}
_V2_DEFAULTS = {"q_lora_rank": 1536, "n_shared_experts": 2}
_SIGMOID_DEFAULTS = {"n_shared_experts": 1, "norm_topk_prob": True}
_V3_DEFAULTS = _SIGMOID_DEFAULTS | {
    "q_lora_rank": 1536,
    "first_k_dense_replace": 3,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 4096,
}
_GLM_DEFAULTS = _SIGMOID_DEFAULTS | {
    "q_lora_rank": 768,
    "routed_scaling_factor": 1.8,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 202_752,
}


def read_latent_decoder(settings: Settings) -> Config:
    settings.expect("attention_bias", False)
    settings.expect("mlp_bias", False)
    settings.ignore("qk_head_dim")  # the sum of two others
    rotary_size = settings.positive_int("qk_rope_head_dim")
    key_size = settings.positive_int("qk_nope_head_dim")
    settings.put(head_dim=rotary_size, num_key_value_heads=1)
    config = read_decoder(settings)
    plain = config.blocks[0].mixer
    assert isinstance(plain, Attention)
    mixer = LatentAttention(
        heads=plain.heads,
        rank=settings.positive_int("kv_lora_rank"),
        query_rank=settings.count("q_lora_rank"),
        key_size=key_size,
        value_size=settings.positive_int("v_head_dim"),
        scale=(key_size + rotary_size) ** -0.5 * _yarn_scale(Settings(rope_settings(settings))) ** 2,
        rope=plain.rope,
        rotates_neighbours=settings.flag("rope_interleave", True),
    )
    return update_blocks(config, mixer=mixer)


def _yarn_scale(rope: Settings) -> float:
    """These models apply YaRN's factor for `mscale_all_dim` to whole queries and keys."""
    if rope.get("rope_type", rope.get("type", "default")) == "default" or not rope.get("mscale_all_dim"):
        return 1
    return 1 + 0.1 * rope.number("mscale_all_dim") * math.log(max(rope.number("factor"), 1))


def with_experts(
    config: Config, settings: Settings, sparse: list[bool] | None = None, *, sigmoid: bool = True
) -> Config:
    """Gives experts and a shared expert to the `sparse` layers: by default, to all but the first few."""
    settings.expect("moe_layer_freq", 1)
    settings.expect("scoring_func", "sigmoid" if sigmoid else "softmax")
    if sigmoid:
        settings.expect("topk_method", "noaux_tc")
    settings.ignore("ep_size", "aux_loss_alpha", "seq_aux")
    dense_layers = settings.count("first_k_dense_replace")
    sparse = sparse or [layer >= dense_layers for layer in range(len(config.blocks))]
    experts = read_grouped_experts(settings, sigmoid=sigmoid)
    return update_blocks(config, sparse, mlp_size=experts.size * settings.count("n_shared_experts"), experts=experts)


def read_v2(settings: Settings) -> Config:
    settings.expect("norm_topk_prob", False)
    settings.expect("rope_interleave", True)
    if settings.choice("topk_method", ("greedy", "group_limited_greedy"), "greedy") == "greedy":
        settings.put(n_group=1, topk_group=1)
    return with_experts(read_latent_decoder(settings), settings, sigmoid=False)


def read_v3(settings: Settings) -> Config:
    return with_experts(read_latent_decoder(settings), settings)


def read_glm(settings: Settings) -> Config:
    config = read_latent_decoder(settings)
    layers = len(config.blocks)
    if settings.get("mlp_layer_types") is None:
        return with_experts(config, settings, [layer > 0 for layer in range(layers)])
    kinds = settings.choices("mlp_layer_types", ("dense", "sparse"), layers)
    return with_experts(config, settings, [kind == "sparse" for kind in kinds])


_V3 = Family(read_v3, _V3_DEFAULTS, [_NAMES | SEPARATE_EXPERTS, _NAMES], gguf_names=_GGUF_NAMES, may_have_mtp_head=True)
FAMILIES = {
    "deepseek_v2": _V3._replace(read_config=read_v2, defaults=_V2_DEFAULTS),
    "deepseek_v3": _V3,
    "kimi_k2": _V3,
    "glm4_moe_lite": _V3._replace(read_config=read_glm, defaults=_GLM_DEFAULTS),
}
