"""The settings of the GGUF architectures that have recurrent layers. See `config.model_config`."""

import logging

from jaxinfer.gguf_files.header import Header
from jaxinfer.gguf_files.settings import (
    Json,
    expert_settings,
    has_tensor,
    layers_with,
    norm_epsilon,
    partial_rope_settings,
    router_settings,
)

logger = logging.getLogger(__name__)

# A tensor that only this kind of Nemotron's layers has, and the kind's letter.
_NEMOTRON_LAYERS = {"ssm_a": "M", "attn_output.weight": "*", "ffn_up.weight": "-", "ffn_gate_inp.weight": "E"}


def qwen3_5(header: Header) -> Json:
    heads = header.require("ssm.time_step_rank")  # GGUF reuses Mamba's metadata keys for Gated DeltaNet
    is_linear = layers_with(header, "ssm_a")
    return {
        "model_type": "qwen3_5_text",
        "rope_parameters": partial_rope_settings(header),
        "layer_types": ["linear_attention" if linear else "full_attention" for linear in is_linear],
        "linear_num_key_heads": header.require("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": header.require("ssm.state_size"),
        "linear_value_head_dim": header.require("ssm.inner_size") // heads,
        "linear_conv_kernel_dim": header.require("ssm.conv_kernel"),
    }


def qwen3_5_moe(header: Header) -> Json:
    family_settings = {
        "model_type": "qwen3_5_moe_text",
        "intermediate_size": None,
        "num_local_experts": None,
        "num_experts": header.require("expert_count"),  # transformers takes no other name in this family
        "moe_intermediate_size": header.require("expert_feed_forward_length"),
        "shared_expert_intermediate_size": header.require("expert_shared_feed_forward_length"),
    }
    return qwen3_5(header) | expert_settings(header) | family_settings


def qwen3_next(header: Header) -> Json:
    return qwen3_5_moe(header) | {"model_type": "qwen3_next"}


def qwen4(header: Header) -> Json:
    family_settings = {
        "model_type": "qwen4_exp_text",
        "output_gate_type": "sigmoid",  # the file does not say, and llama.cpp knows no other
        "hc_count": header.require("hyper_connection.count"),
        "hc_lowrank": header.require("hyper_connection.low_rank"),
        "indexer_n_heads": header.require("attention.indexer.head_count"),
        "indexer_kv_heads": 1,
        "indexer_head_dim": header.require("attention.indexer.key_length"),
        "indexer_budget": header.require("attention.indexer.top_k"),
        "indexer_compress_ratio": _qwen4_group_size(header),
    }
    return qwen3_5_moe(header) | family_settings | (_qwen4_ngrams(header) if header.get("ple.layers") else {})


def _qwen4_group_size(header: Header) -> int:
    """The file has 0 for each recurrent layer. With a recent transformers, the converter writes 0 for all layers."""
    if stated := max(header.require("attention.compress_ratios")):
        return stated
    logger.info("%s does not say how many tokens an index key stands for; taking 4, as published", header.path.name)
    return 4


def _qwen4_ngrams(header: Header) -> Json:
    head_rows = header.require("ple.head_vocab_sizes")
    rows, head_size = header.tensors["per_layer_token_embd.weight"].shape
    return {
        "ple_layer_ids": [layer + 1 for layer in header.require("ple.layers")],
        "ple_embed_dim": len(head_rows) * head_size,
        "ple_conv_kernel_size": header.require("ple.conv_kernel"),
        "ple_layer_multipliers": header.require("ple.layer_multipliers"),
        "ngram_size": header.require("ple.ngram_size"),
        "heads_per_ngram": header.require("ple.heads_per_ngram"),
        "ngram_vocab_size_base": head_rows[0],
        "make_ngram_vocab_size_divisible_by": rows,
        "eos_token_id": header.require("ple.eos_token_id"),
    }


def granite_multipliers(header: Header) -> Json:
    return {
        "attention_multiplier": header.get("attention.scale"),
        "embedding_multiplier": header.get("embedding_scale"),
        "residual_multiplier": header.get("residual_scale"),
        "logits_scaling": header.get("logit_scale"),
    }


def granite(header: Header) -> Json:
    has_experts = has_tensor(header, "ffn_gate_inp.weight")
    experts = expert_settings(header) if has_experts else {"num_local_experts": 0}
    family_settings = {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba" if is_mamba else "attention" for is_mamba in layers_with(header, "ssm_a")],
        "position_embedding_type": "rope" if header.get("rope.scaling.finetuned", True) else "nope",
        "shared_intermediate_size": header.require("expert_shared_feed_forward_length"),
        "mamba_expand": header.require("ssm.inner_size") // header.require("embedding_length"),
        "mamba_n_groups": header.require("ssm.group_count"),
        "mamba_n_heads": header.require("ssm.time_step_rank"),
        "mamba_d_state": header.require("ssm.state_size"),
        "mamba_d_conv": header.require("ssm.conv_kernel"),
        "mamba_conv_bias": has_tensor(header, "ssm_conv1d.bias"),
    }
    return granite_multipliers(header) | experts | family_settings


def nemotron(header: Header) -> Json:
    by_layer = zip(*(layers_with(header, name) for name in _NEMOTRON_LAYERS), strict=True)
    letters = list(_NEMOTRON_LAYERS.values())
    pattern = "".join(letters[present.index(True)] for present in by_layer)
    heads = header.require("ssm.time_step_rank")
    family_settings = {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": pattern,
        "rope_parameters": None,
        "rms_norm_eps": None,
        "layer_norm_epsilon": norm_epsilon(header),
        "intermediate_size": max(header.require("feed_forward_length")),
        "n_groups": header.require("ssm.group_count"),
        "mamba_num_heads": heads,
        "mamba_head_dim": header.require("ssm.inner_size") // heads,
        "ssm_state_size": header.require("ssm.state_size"),
        "conv_kernel": header.require("ssm.conv_kernel"),
        "use_conv_bias": has_tensor(header, "ssm_conv1d.bias"),
    }
    if "E" not in pattern:
        return family_settings
    sizes = {
        "moe_shared_expert_intermediate_size": header.require("expert_shared_feed_forward_length"),
        "moe_latent_size": header.get("moe_latent_size"),
    }
    return family_settings | router_settings(header) | sizes


def lfm2(header: Header) -> Json:
    return _lfm2_layers(header) | {"model_type": "lfm2", "block_auto_adjust_ff_dim": False}


def lfm2_moe(header: Header) -> Json:
    return _lfm2_layers(header) | {
        "model_type": "lfm2_moe",
        "num_experts": header.require("expert_count"),
        "num_experts_per_tok": header.require("expert_used_count"),
        "moe_intermediate_size": header.require("expert_feed_forward_length"),
        "num_dense_layers": header.get("leading_dense_block_count", 0),
        "use_expert_bias": has_tensor(header, "exp_probs_b.bias"),
        "routed_scaling_factor": header.get("expert_weights_scale"),
    }


def _lfm2_layers(header: Header) -> Json:
    convolving = layers_with(header, "shortconv.conv.weight")
    return {
        "layer_types": ["conv" if convolves else "full_attention" for convolves in convolving],
        "conv_L_cache": header.require("shortconv.l_cache"),
        "rms_norm_eps": None,
        "norm_eps": norm_epsilon(header),
    }
