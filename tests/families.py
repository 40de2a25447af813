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
}


def randomize(model):
    """transformers starts biases at zero and gains at one, which would hide their misuse."""
    import torch

    torch.manual_seed(0)
    scalars = [pair for pair in model.named_buffers() if pair[0].endswith("layer_scalar")]
    for name, weight in [*model.named_parameters(), *scalars]:
        if "norm" in name or name.endswith(("scale", "layer_scalar")):
            weight.data += torch.empty_like(weight).uniform_(-0.4, 0.4)
        elif name.endswith("A_log"):
            weight.data = torch.linspace(-5, 1, len(weight))  # from a long memory to none
        else:
            weight.data.normal_(0, 0.5 if weight.ndim == 1 or "conv1d" in name else 0.15)
    return model.eval()


def family_config(family, **overrides):
    from transformers import AutoConfig

    settings = copy.deepcopy({"model_type": family} | _COMMON | SETTINGS.get(family, {}) | overrides)
    return AutoConfig.for_model(**{k: v for k, v in settings.items() if v is not None or k.endswith("_id")})


def write_family(folder, family, *, original_format=True, **overrides):
    """Returns the torch model."""
    from transformers import AutoModelForCausalLM

    model = randomize(AutoModelForCausalLM.from_config(family_config(family, **overrides), attn_implementation="eager"))
    model.save_pretrained(folder, save_original_format=original_format)
    write_byte_tokenizer(folder)
    return model
