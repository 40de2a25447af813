"""A small random model of each family, as transformers itself writes it."""

import copy

from tests.checkpoints import BYTE_TOKENS, write_byte_tokenizer

_COMMON = {
    "vocab_size": BYTE_TOKENS + 2,
    "hidden_size": 64,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3}
_QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
    "rope_parameters": _YARN | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1], "mrope_interleaved": True},
}
_GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
_ALTERNATING = {"sliding_window": 19, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1.1, 1.3, 1.6, 2, 3], "long_factor": [1, 2, 4, 8, 16, 32]}
_GEMMA4 = _ALTERNATING | {"model_type": "gemma4_text", "global_head_dim": 40, "final_logit_softcapping": 3.0}
_ROUTER = {"n_routed_experts": 16, "num_experts_per_tok": 3, "moe_intermediate_size": 20, "routed_scaling_factor": 1.5}
_GROUPS = {"n_group": 4, "topk_group": 2}
_LATENT = _ROUTER | {
    "head_dim": None,
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 24,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
}
_DEEPSEEK = _LATENT | _GROUPS | {"first_k_dense_replace": 1}
_DEEPSEEK["rope_parameters"] = _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "tie_word_embeddings": False}
_QWEN4 = _DELTA | {"layer_types": ["linear_attention", "full_attention"] * 2, "num_hidden_layers": 4}
_QWEN4 |= {"hc_count": 3, "hc_lowrank": 10, "indexer_kv_heads": 1, "indexer_head_dim": 12, "indexer_budget": 24}
# With few heads, many groups would score 0, and torch breaks ties in no stated order.
_QWEN4 |= {"indexer_n_heads": 16, "indexer_compress_ratio": 4}
_NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 48, "heads_per_ngram": 2, "ngram_vocab_size_base": 100}
_NGRAMS |= {"split_ngram_parts": 3, "eos_token_id": 1}
_QWEN4_EXPERTS = _QWEN4 | _QWEN_EXPERTS | _NGRAMS | {"shared_expert_intermediate_size": 24, "intermediate_size": None}
SETTINGS = {  # by model_type, unless they state one
    "mistral": {"sliding_window": 21},
    "qwen2": {"use_sliding_window": True, "sliding_window": 32, "max_window_layers": 1, "rope_parameters": _YARN},
    "qwen3": {"tie_word_embeddings": True, "attention_bias": True},
    "gemma3_text": {
        "sliding_window": 19,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 24,
        "rope_parameters": _GEMMA_ROPES,
    },
    "mixtral": _EXPERTS,
    "qwen3_moe": _QWEN_EXPERTS | {"mlp_only_layers": [0]},
    "granitemoe": _EXPERTS
    | {"embedding_multiplier": 3, "residual_multiplier": 0.4, "attention_multiplier": 0.1, "logits_scaling": 0.5}
    | {"rms_norm_eps": 0.01},
    "gpt_oss": _EXPERTS
    | {
        "sliding_window": 3,
        "intermediate_size": 96,
        "swiglu_limit": 1.5,
        "rope_parameters": _YARN | {"truncate": False},
    },
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 24, "intermediate_size": None},
    "ministral": _ALTERNATING,
    "granite": {
        "embedding_multiplier": 3,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.1,
        "logits_scaling": 2,
    },
    "smollm3": {"no_rope_layers": [1, 0]},
    "olmo2": {},
    "olmo3": _ALTERNATING | {"rope_parameters": _GEMMA_ROPES | {"full_attention": _YARN}},
    "phi3": {
        "sliding_window": 21,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 512,
        "rope_parameters": LONGROPE | {"partial_rotary_factor": 0.75},
    },
    "gemma4_small": _GEMMA4
    | {"num_hidden_layers": 4, "layer_types": _ALTERNATING["layer_types"] * 2, "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": BYTE_TOKENS + 2, "use_double_wide_mlp": True},
    "gemma4_moe": _GEMMA4
    | {
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_key_value_heads": 4,
        "num_global_key_value_heads": 2,
    }
    | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 20},
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe_lite": _LATENT | {"rms_norm_eps": 0.01},
    "glm4_moe": _ROUTER | _GROUPS | {"attention_bias": True, "use_qk_norm": True},
    "minimax_m2": _EXPERTS | {"rotary_dim": 8},
    "ministral3": {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}},
    "qwen3_next": _DELTA | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 24, "rope_parameters": None},
    "qwen4_text": _QWEN4 | {"indexer_compress_ratio": 2},
    "qwen4_moe_text": _QWEN4_EXPERTS | {"ple_layer_ids": [1, 3], "ngram_size": 4, "seed": 7, "norm_topk_prob": False},
    "qwen4_exp_text": _QWEN4_EXPERTS | {"output_gate_type": "sigmoid"},
    "nemotron_h": _ROUTER
    | _GROUPS
    | {
        "num_hidden_layers": None,
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp", "linear_attention"],
    }
    | {"mamba_num_heads": 8, "mamba_head_dim": 12, "n_groups": 2, "ssm_state_size": 10, "chunk_size": 16}
    | {"moe_shared_expert_intermediate_size": 24, "moe_latent_size": 32},
    "granitemoehybrid": _EXPERTS
    | {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    | {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 16, "shared_intermediate_size": 24}
    | {"embedding_multiplier": 3, "residual_multiplier": 0.4, "attention_multiplier": 0.1, "rms_norm_eps": 0.01},
    "lfm2": _LFM2 | {"block_multiple_of": 32},
    "lfm2_moe": _LFM2 | _QWEN_EXPERTS | {"num_dense_layers": 1},
    "gpt2": dict.fromkeys(["intermediate_size", "num_key_value_heads", "head_dim"])
    | {"n_ctx": 512, "tie_word_embeddings": False},
}


UPSET_BY_ROUNDING = {  # random models whose mean KL at int8 comes from a few positions
    "minimax_m2": "rounding flips its router's picks; with all experts picked, its KL is a twentieth",
    "qwen3_next": "rounding only its weights to int8 moves it by a KL of 0.013 in transformers too",
    "qwen4_text": "int8 moves it by a KL of 0.033 in transformers too; with all keys picked, ours is a seventh",
}


def randomize(model):
    """transformers starts biases at zero and gains at one, which would hide their misuse."""
    import torch

    torch.manual_seed(0)
    scalars = [pair for pair in model.named_buffers() if pair[0].endswith(("layer_scalar", "_bias"))]
    for name, weight in [*model.named_parameters(), *scalars]:
        if name.endswith(("correction_bias", "expert_bias")):
            weight.data.uniform_(-0.2, 0.2)
        elif name.endswith("hyper_connection_mixer.hc_norm.weight"):
            weight.data.uniform_(1, 2)  # the gates after it would otherwise flatten the logits
        elif "norm" in name or ".ln_" in name or name.endswith(("scale", "layer_scalar")):
            weight.data += torch.empty_like(weight).uniform_(-0.4, 0.4)
        elif name.endswith("A_log"):
            weight.data = torch.linspace(-5, 1, len(weight))  # from a long memory to none
        else:
            weight.data.normal_(0, 0.5 if weight.ndim == 1 or "conv1d" in name or "conv.conv" in name else 0.15)
    return model.eval()


def family_config(family, **overrides):
    from transformers import AutoConfig

    settings = copy.deepcopy({"model_type": family} | _COMMON | SETTINGS.get(family, {}) | overrides)
    return AutoConfig.for_model(**{k: v for k, v in settings.items() if v is not None or k.endswith(("_id", "_rank"))})


def write_family(folder, family, *, original_format=True, **overrides):
    """Returns the torch model."""
    from transformers import AutoModelForCausalLM

    model = randomize(AutoModelForCausalLM.from_config(family_config(family, **overrides), attn_implementation="eager"))
    model.save_pretrained(folder, save_original_format=original_format)
    write_byte_tokenizer(folder)
    return model
