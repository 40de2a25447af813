"""From a GGUF file's metadata to the config.json that its model was converted from, as far as the file tells."""

from collections.abc import Callable

from jaxinfer.errors import ModelError
from jaxinfer.gguf_files import hybrid_configs, sparse_configs
from jaxinfer.gguf_files.header import Header
from jaxinfer.gguf_files.settings import (
    Json,
    count_layers,
    expert_settings,
    has_tensor,
    layers_with,
    norm_epsilon,
    partial_rope_settings,
    rope_settings,
)

_GEMMA_27B_LAYERS = 62
# Settings that change attention, and the only architectures in which they are read.
_SCALED_ATTENTION = {"temperature_scale": ["mistral3"], "yarn_log_multiplier": ["mistral3", "deepseek2"]}


def model_config(header: Header) -> Json:
    _check_kind(header)
    if header.architecture == "gpt2":  # it has few of the usual settings
        return _gpt2(header)
    embedding = header.tensors["token_embd.weight"]
    heads = header.require("attention.head_count")
    kv_heads = header.get("attention.head_count_kv")
    if isinstance(kv_heads, list) and len(set(kv_heads) - {0}) == 1:  # by layer, with 0 for those without attention
        kv_heads = max(kv_heads)
    common = {
        "vocab_size": embedding.shape[0],
        "hidden_size": header.require("embedding_length"),
        "intermediate_size": header.get("feed_forward_length"),
        "num_hidden_layers": count_layers(header),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": header.get("attention.key_length"),
        "max_position_embeddings": header.require("context_length"),
        "rms_norm_eps": norm_epsilon(header),
        "rope_parameters": rope_settings(header),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "is_causal": header.get("attention.causal"),
        "dtype": _dtype(header),
    }
    settings = common | _ARCHITECTURES[header.architecture](header)
    # transformers has a default for q_lora_rank, and takes null to mean that the queries have no latent.
    return {key: value for key, value in settings.items() if value is not None or key == "q_lora_rank"}


def _dtype(header: Header) -> str:
    """Chooses the model's dtype from the file's tensor types.

    With quantized weights it is float16, as llama.cpp's cache is. Gemma's activations can overflow float16, so Gemma
    gets bfloat16.
    """
    types = {tensor.type.name for tensor in header.tensors.values()}
    if types == {"F32"}:
        return "float32"
    return "bfloat16" if "BF16" in types or header.architecture.startswith("gemma") else "float16"


def _check_kind(header: Header) -> None:
    path = header.path
    kind = header.metadata.get("general.type")
    if kind == "mmproj" or header.architecture == "clip":
        raise ModelError(f"{path} is a projector for images or sound; give the language model's file, and see --mmproj")
    if kind in ("adapter", "imatrix"):
        raise ModelError(f"{path} is an {kind}, and no model; give the model's file, with any adapter merged into it")
    if header.architecture not in _ARCHITECTURES:
        supported = ", ".join(sorted(_ARCHITECTURES))
        raise ModelError(f"jaxinfer does not have the architecture {header.architecture!r:.80}; it has {supported}")
    if "token_embd.weight" not in header.tensors:
        raise ModelError(f"{path} lacks the tensor token_embd.weight; it may hold only a vocabulary")
    for key in header.metadata:
        is_read = header.architecture in _SCALED_ATTENTION.get(key.rpartition(".")[2], [header.architecture])
        if "hadamard" in key or not is_read:
            raise ModelError(f"{path} has the setting {key!r:.80}, which is not supported")


def _sliding_window_settings(header: Header, local_theta: float) -> Json:
    """The settings of a model whose sliding layers have a RoPE of their own."""
    local = {"rope_type": "default", "rope_theta": header.get("rope.freq_base_swa", local_theta)}
    window = header.get("attention.sliding_window") or header.require("context_length")
    stated = {
        "rope_parameters": {"full_attention": rope_settings(header), "sliding_attention": local},
        "sliding_window": window,
    }
    if isinstance(pattern := header.get("attention.sliding_window_pattern"), int):
        pattern = [(layer + 1) % pattern for layer in range(count_layers(header))]
    return stated | {
        "layer_types": pattern and ["sliding_attention" if is_sliding else "full_attention" for is_sliding in pattern]
    }


def _llama(header: Header) -> Json:
    biases = {"attention_bias": has_tensor(header, "attn_q.bias")}
    return biases | (
        {"model_type": "mixtral", **expert_settings(header)} if header.get("expert_count") else {"model_type": "llama"}
    )


def _mistral3(header: Header) -> Json:
    rope = rope_settings(header)
    if multiplier := header.get("rope.scaling.yarn_log_multiplier"):  # the file lacks mscale, which equals it
        rope |= {"mscale": multiplier, "mscale_all_dim": multiplier}
    if (beta := header.get("attention.temperature_scale")) is None:
        return _llama(header) | {"rope_parameters": rope}
    return {"model_type": "ministral3", "rope_parameters": rope | {"llama_4_scaling_beta": beta}}


def _gpt2(header: Header) -> Json:
    return {
        "model_type": "gpt2",
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "n_embd": header.require("embedding_length"),
        "n_inner": header.require("feed_forward_length"),
        "n_layer": count_layers(header),
        "n_head": header.require("attention.head_count"),
        "n_positions": header.require("context_length"),
        "layer_norm_epsilon": header.require("attention.layer_norm_epsilon"),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "dtype": _dtype(header),
    }


def _smollm3(header: Header) -> Json:
    return {"model_type": "smollm3", "no_rope_layers": header.get("attention.rope_pattern")}


def _qwen3(header: Header) -> Json:
    return {"model_type": "qwen3", "attention_bias": has_tensor(header, "attn_q.bias")}


def _qwen3_moe(header: Header) -> Json:
    dense = [layer for layer, is_sparse in enumerate(layers_with(header, "ffn_gate_inp.weight")) if not is_sparse]
    family_settings = {"model_type": "qwen3_moe", "moe_intermediate_size": header.require("expert_feed_forward_length")}
    return (
        _qwen3(header) | expert_settings(header) | family_settings | {"norm_topk_prob": True, "mlp_only_layers": dense}
    )


def _qwen3_vl(header: Header) -> Json:
    return _qwen3(header) | {"model_type": "qwen3_vl_text"}


def _qwen3_vl_moe(header: Header) -> Json:
    return _qwen3_moe(header) | {"model_type": "qwen3_vl_moe_text"}


def _gemma3(header: Header) -> Json:
    # GGUF does not store query_pre_attn_scalar, which sets the attention scale. It is the head size, except in the 27B
    # model, where it is hidden_size / heads. As llama.cpp does, we recognize the 27B model by its layer count.
    is_27b = count_layers(header) == _GEMMA_27B_LAYERS
    hidden_per_head = header.require("embedding_length") // header.require("attention.head_count")
    scalar = {"query_pre_attn_scalar": hidden_per_head if is_27b else header.require("attention.key_length")}
    cap = {"final_logit_softcapping": header.get("final_logit_softcapping")}
    return {"model_type": "gemma3_text"} | _sliding_window_settings(header, 10_000) | scalar | cap


def _gemma4(header: Header) -> Json:
    stated = _sliding_window_settings(header, 10_000)
    layers = count_layers(header)
    divisors = stated["rope_parameters"]["full_attention"]["short_factor"]  # 1 for each rotated pair
    full = {"rope_type": "proportional", "partial_rotary_factor": divisors.count(1) / len(divisors)}
    stated["rope_parameters"]["full_attention"] = full | {"rope_theta": header.require("rope.freq_base")}

    def by_layer(key: str) -> list[int]:
        return value if isinstance(value := header.require(key), list) else [value] * layers

    mlp_sizes = by_layer("feed_forward_length")
    kv_heads = by_layer("attention.head_count_kv")
    first_full = stated["layer_types"].index("full_attention")
    return stated | {
        "model_type": "gemma4_text",
        "intermediate_size": mlp_sizes[0],
        "use_double_wide_mlp": mlp_sizes[-1] > mlp_sizes[0],
        "head_dim": header.require("attention.key_length_swa"),
        "global_head_dim": header.require("attention.key_length"),
        "num_key_value_heads": kv_heads[0],
        "num_global_key_value_heads": kv_heads[first_full],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in header.tensors,
        "num_kv_shared_layers": header.get("attention.shared_kv_layers"),
        "hidden_size_per_layer_input": header.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": header.tensors["token_embd.weight"].shape[0],
        "final_logit_softcapping": header.get("final_logit_softcapping"),
        "enable_moe_block": bool(header.get("expert_count")),
        "num_experts": header.get("expert_count"),
        "top_k_experts": header.get("expert_used_count"),
        "moe_intermediate_size": header.get("expert_feed_forward_length"),
    }


def _phi3(header: Header) -> Json:
    family_settings = {
        "sliding_window": header.get("attention.sliding_window") or None,
        "rope_parameters": partial_rope_settings(header),
    }
    return family_settings | {
        "model_type": "phi3",
        "original_max_position_embeddings": header.get("rope.scaling.original_context_length"),
    }


def _olmo(header: Header) -> Json:
    if not header.get("attention.sliding_window"):
        return {"model_type": "olmo2"}
    return {"model_type": "olmo3"} | _sliding_window_settings(header, header.require("rope.freq_base"))


def _granite(header: Header) -> Json:
    if header.get("rope.scaling.finetuned") is False:
        raise ModelError(f"{header.path} is a Granite without RoPE, which is not supported")
    if has_tensor(header, "ffn_up_shexp.weight"):
        raise ModelError(f"{header.path} is a Granite with a shared expert and no Mamba layer, which is not supported")
    if not has_tensor(header, "ffn_gate_inp.weight"):  # Granite 4's dense models are labelled as having experts
        return {"model_type": "granite"} | hybrid_configs.granite_multipliers(header)
    return {"model_type": "granitemoe"} | expert_settings(header) | hybrid_configs.granite_multipliers(header)


def _gpt_oss(header: Header) -> Json:
    rope = rope_settings(header)
    rope = {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope  # older files do not say
    family_settings = {
        "model_type": "gpt_oss",
        "rope_parameters": rope,
        "sliding_window": header.require("attention.sliding_window"),
    }
    return family_settings | expert_settings(header)


_ARCHITECTURES: dict[str, Callable[[Header], Json]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "smollm3": _smollm3,
    "qwen2": lambda header: {"model_type": "qwen2"},
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "qwen3vl": _qwen3_vl,
    "qwen3vlmoe": _qwen3_vl_moe,
    "qwen3next": hybrid_configs.qwen3_next,
    "qwen35": hybrid_configs.qwen3_5,
    "qwen35moe": hybrid_configs.qwen3_5_moe,
    "qwen4exp": hybrid_configs.qwen4,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "phi3": _phi3,
    "olmo2": _olmo,
    "granite": _granite,
    "granitemoe": _granite,
    "granitehybrid": hybrid_configs.granite,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "deepseek2": sparse_configs.deepseek,
    "glm4moe": sparse_configs.glm,
    "minimax-m2": sparse_configs.minimax,
    "nemotron_h": hybrid_configs.nemotron,
    "nemotron_h_moe": hybrid_configs.nemotron,
    "lfm2": hybrid_configs.lfm2,
    "lfm2moe": hybrid_configs.lfm2_moe,
}
