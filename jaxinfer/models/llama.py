"""The Llama family: Llama 2, Llama 3 and SmolLM2."""

from jaxinfer.errors import ModelError
from jaxinfer.models.config import Config, Settings
from jaxinfer.models.rope import read_rope_frequencies


def read_config(settings: Settings) -> Config:
    settings.expect("hidden_act", "silu")
    settings.expect("attention_bias", False)
    settings.expect("mlp_bias", False)
    settings.expect("rope_interleaved", False)
    settings.expect("sliding_window", None)

    hidden_size, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    kv_heads, head_size = settings.count("num_key_value_heads", heads), settings.count("head_dim", hidden_size // heads)
    if heads % kv_heads:
        raise ModelError(f"config.json: num_attention_heads {heads} is no multiple of num_key_value_heads {kv_heads}")
    if head_size % 2:
        raise ModelError(f"config.json: head_dim must be even, not {head_size}")
    context_length = settings.count("max_position_embeddings", 2048)
    return Config(
        vocab_size=settings.count("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=settings.count("intermediate_size"),
        layers=settings.count("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context_length=context_length,
        norm_epsilon=settings.number("rms_norm_eps", 1e-6),
        rope_frequencies=read_rope_frequencies(settings, head_size, context_length),
        tied_head=bool(settings.get("tie_word_embeddings", False)),
    )


def tensor_rows(config: Config, field: str, layer: int | None) -> dict[str, int]:
    """The checkpoint's modules whose weights stack up to a field of `Params` or `Layer`, and the rows of each."""
    hidden, queries, keys = config.hidden_size, config.heads * config.head_size, config.kv_heads * config.head_size
    parts = {
        "embedding": {"model.embed_tokens": config.vocab_size},
        "final_norm": {"model.norm": hidden},
        "head": {"lm_head": config.vocab_size},
        "attention_norm": {"input_layernorm": hidden},
        "qkv": {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys},
        "attention_out": {"self_attn.o_proj": hidden},
        "mlp_norm": {"post_attention_layernorm": hidden},
        "gate_up": {"mlp.gate_proj": config.mlp_size, "mlp.up_proj": config.mlp_size},
        "down": {"mlp.down_proj": hidden},
    }[field]
    prefix = "" if layer is None else f"model.layers.{layer}."
    return {prefix + name: rows for name, rows in parts.items()}
