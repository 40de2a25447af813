"""Gemma 4's text models. Their full layers have larger heads than their sliding ones, and their logits a soft cap.

The small models have an embedding for each layer, and their later layers share the keys and values of earlier layers.
The large models reuse a full layer's keys as its values, and one model has experts beside each MLP.
"""

from dataclasses import replace
from typing import Any

from jaxinfer.backends.reference.layers import GELU
from jaxinfer.errors import ModelError
from jaxinfer.models.config import Block, Config, Experts
from jaxinfer.models.families.common import GGUF_NAMES, Family, layers_of_type, read_decoder
from jaxinfer.models.families.gemma import GEMMA_NAMES
from jaxinfer.models.mixers.attention import Attention
from jaxinfer.models.rope import ropes_by_layer_type
from jaxinfer.models.settings import Settings

_DEFAULTS = {
    "vocab_size": 262_144,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "hidden_size_per_layer_input": 256,
}
_UNIFIED_DEFAULTS = {"max_position_embeddings": 262_144, "sliding_window": 1024, "hidden_size_per_layer_input": 0}
_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
_NAMES = GEMMA_NAMES | {
    "layer_embeddings": ["model.embed_tokens_per_layer.weight"],
    "layer_projection": ["model.per_layer_model_projection.weight"],
    "layer_projection_norm": ["model.per_layer_projection_norm.weight"],
    "input_gate": ["per_layer_input_gate.weight"],
    "input_out": ["per_layer_projection.weight"],
    "input_out_norm": ["post_per_layer_input_norm.weight"],
    "output_scale": ["layer_scalar"],
    "router": ["router.proj.weight"],
    "router_norm": ["router.scale"],
    "expert_scales": ["router.per_expert_scale"],
    "experts_norm": ["pre_feedforward_layernorm_2.weight"],
    "experts_out_norm": ["post_feedforward_layernorm_2.weight"],
    "shared_out_norm": ["post_feedforward_layernorm_1.weight"],
    "experts_gate_up": ["experts.gate_up_proj"] * 2,
    "experts_down": ["experts.down_proj"],
}
_SEPARATE_EXPERTS = {
    "experts_gate_up": ["experts.{}.gate_proj.weight", "experts.{}.up_proj.weight"],
    "experts_down": ["experts.{}.down_proj.weight"],
}
_GGUF_NAMES = GGUF_NAMES | {
    "layer_embeddings": "per_layer_token_embd",
    "layer_projection": "per_layer_model_proj",
    "layer_projection_norm": "per_layer_proj_norm",
    "router_norm": "ffn_gate_inp.scale",
    "expert_scales": "ffn_down_exps.scale",
    "experts_norm": "pre_ffw_norm_2",
    "experts_out_norm": "post_ffw_norm_2",
    "shared_out_norm": "post_ffw_norm_1",
    "input_gate": "inp_gate",
    "input_out": "proj",
    "input_out_norm": "post_norm",
    "output_scale": "layer_output_scale",
}


def read_config(settings: Settings) -> Config:
    settings.expect("hidden_activation", "gelu_pytorch_tanh")
    settings.expect("attention_bias", False)
    for key in ("rope_theta", "partial_rotary_factor"):  # each kind of layer states its own
        settings.expect(key, None)
    settings.choice("use_bidirectional_attention", (None, "vision"))
    sliding = layers_of_type(settings, "sliding_attention", lambda layer: (layer + 1) % 6 > 0)
    sliding[-1] = False  # as in transformers

    # Each kind of layer is read as a model of its own.
    full_rope, local_rope = ropes_by_layer_type(settings, {} if settings.get("rope_parameters") else _FULL_ROPE, {})
    options: dict[str, Any] = {"partial_rope": True, "scale": 1.0, "normed": True, "normed_values": True}
    local = read_decoder(settings, rope=local_rope, window=settings.positive_int("sliding_window"), **options)
    options["projections"] = "qk" if settings.flag("attention_k_eq_v") else "qkv"
    config = read_decoder(settings.with_values(_full_attention_overrides(settings, sliding)), rope=full_rope, **options)

    owners = _count_kv_owners(settings, sliding)
    has_double_wide_mlp = settings.flag("use_double_wide_mlp")
    input_size = _read_input_size(settings)
    experts = _read_experts(settings)

    def block(layer: int) -> Block:
        base_block = (local if sliding[layer] else config).blocks[layer]
        mixer = base_block.mixer
        mlp_size = base_block.mlp_size
        assert isinstance(mixer, Attention)
        if layer >= owners:
            mixer = replace(mixer, projections="q")
            mlp_size = mlp_size * (2 if has_double_wide_mlp else 1)
        return Block(mixer, mlp_size, experts, GELU, "both", input_size, scaled=True)

    cap = settings.get("final_logit_softcapping") and settings.number("final_logit_softcapping")
    blocks = tuple(map(block, range(len(sliding))))
    return replace(config, blocks=blocks, embedding_scale=config.hidden_size**0.5, logit_cap=cap or None)


def _full_attention_overrides(settings: Settings, sliding: list[bool]) -> dict[str, Any]:
    """The head size and KV head count of the full-attention layers, as overrides of the model's settings.

    Published configs have `global` keys for these settings, whereas transformers saves a `per_layer_config` table.
    """
    heads = {"head_dim": settings.positive_int("global_head_dim", 512)}
    if settings.get("num_global_key_value_heads") and settings.flag("attention_k_eq_v"):
        heads["num_key_value_heads"] = settings.positive_int("num_global_key_value_heads")
    if settings.get("per_layer_config") is None:
        return heads
    table = {key.lstrip("0") or "0": values for key, values in settings.section("per_layer_config").items() if values}
    last = table.get(str(len(sliding) - 1), {})
    expected = {str(layer): last for layer, slides in enumerate(sliding) if last and not slides}
    if table != expected or not isinstance(last, dict) or last.keys() - {"head_dim", "num_key_value_heads"}:
        raise ModelError("config.json: per_layer_config may only set the heads of the full layers, all alike")
    return last


def _count_kv_owners(settings: Settings, sliding: list[bool]) -> int:
    """How many of the first layers compute keys and values."""
    shared = settings.get("num_kv_shared_layers", 0) and settings.positive_int("num_kv_shared_layers")
    owners = max(len(sliding) - shared, 0)
    if set(sliding[:owners]) != set(sliding):
        raise ModelError(
            f"config.json: with num_kv_shared_layers {shared}, a layer that shares keys and values "
            "has no earlier layer of its attention type (sliding or full)"
        )
    return owners


def _read_input_size(settings: Settings) -> int:
    if not settings.get("hidden_size_per_layer_input"):
        settings.ignore("vocab_size_per_layer_input")
        return 0
    settings.expect("vocab_size_per_layer_input", settings.positive_int("vocab_size"))
    return settings.positive_int("hidden_size_per_layer_input")


def _read_experts(settings: Settings) -> Experts | None:
    keys = "num_experts", "top_k_experts", "moe_intermediate_size"
    if not settings.flag("enable_moe_block"):
        settings.ignore(*keys)
        return None
    total, picks, size = map(settings.positive_int, keys)
    if picks > total:
        raise ModelError(f"config.json: top_k_experts is {picks}, and there are only {total} experts")
    return Experts(total, picks, size, sandwiched=True)


FAMILIES = {
    "gemma4": Family(read_config, _DEFAULTS, [_NAMES, _NAMES | _SEPARATE_EXPERTS], gguf_names=_GGUF_NAMES),
    "gemma4_unified": Family(read_config, _DEFAULTS | _UNIFIED_DEFAULTS, [_NAMES], gguf_names=_GGUF_NAMES),
}
