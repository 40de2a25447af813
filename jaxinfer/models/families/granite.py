"""Granite, a Llama with four multipliers; GraniteMoE, which adds experts; and Granite 4, which adds Mamba-2."""

from dataclasses import replace

from jaxinfer.models.config import Config
from jaxinfer.models.families.common import NAMES, Family, read_decoder, read_experts, update_blocks, without_rope
from jaxinfer.models.families.mamba import MAMBA_GGUF_NAMES, mamba_names, read_mamba
from jaxinfer.models.settings import Settings

_PUBLISHED = {
    "router": ["block_sparse_moe.router.layer.weight"],
    "experts_gate_up": ["block_sparse_moe.input_linear.weight"] * 2,
    "experts_down": ["block_sparse_moe.output_linear.weight"],
}
_IN_MEMORY = {
    "router": ["block_sparse_moe.router.weight"],
    "experts_gate_up": ["block_sparse_moe.experts.gate_up_proj"] * 2,
    "experts_down": ["block_sparse_moe.experts.down_proj"],
}
_HYBRID_NAMES = NAMES | mamba_names("mamba")
_HYBRID_NAMES |= {"gate_up": ["shared_mlp.input_linear.weight"] * 2, "down": ["shared_mlp.output_linear.weight"]}
_HYBRID_DEFAULTS = {"mamba_n_groups": 1, "mamba_d_conv": 4, "mamba_expand": 2, "num_local_experts": 8}


def read_dense(settings: Settings, mlp_key: str = "intermediate_size") -> Config:
    settings.expect("mlp_bias", False)
    config = read_decoder(settings, mlp_key, scale=settings.number("attention_multiplier", 1))
    # Granite multiplies each layer's output by `residual_multiplier` before the residual add. Only RMS norms read the
    # residual stream, so it is equivalent to divide the embeddings by that factor, and epsilon by its square.
    residual_multiplier = settings.number("residual_multiplier", 1)
    return replace(
        config,
        embedding_scale=settings.number("embedding_multiplier", 1) / residual_multiplier,
        scales_input_embeddings=True,
        norm_epsilon=config.norm_epsilon / residual_multiplier**2,
        state_scale=residual_multiplier,
        logit_scale=1 / settings.number("logits_scaling", 1),
    )


def read_moe(settings: Settings) -> Config:
    return update_blocks(read_dense(settings), mlp_size=0, experts=read_experts(settings))


def read_hybrid(settings: Settings) -> Config:
    settings.expect("normalization_function", "rmsnorm")
    settings.ignore("mamba_chunk_size", "init_method", "intermediate_size", "num_experts_per_tok")
    config = read_dense(settings, "shared_intermediate_size")
    if settings.choice("position_embedding_type", ("nope", "rope"), "nope") == "nope":
        config = without_rope(config)
    if settings.count("num_local_experts"):
        config = update_blocks(config, experts=read_experts(settings))

    head_size = settings.positive_int("mamba_expand") * config.hidden_size // settings.positive_int("mamba_n_heads")
    settings.choice("mamba_d_head", ("auto", head_size), "auto")
    settings.put(mamba_d_head=head_size)
    keys = [f"mamba_{key}" for key in ("n_groups", "n_heads", "d_state", "d_head", "d_conv")]
    epsilon = settings.number("rms_norm_eps", 1e-6)  # as stated, for this norm does not read the residual stream
    mamba = read_mamba(settings, keys, epsilon, convolution_bias=settings.flag("mamba_conv_bias", True))
    kinds = ("mamba", "linear_attention", "attention", "full_attention")
    key = "layer_types" if settings.get("layers_block_type") is None else "layers_block_type"
    settings.ignore("layer_types")
    layer_types = settings.choices(key, kinds, len(config.blocks))
    return update_blocks(config, [kind in kinds[:2] for kind in layer_types], mixer=mamba)


FAMILIES = {
    "granite": Family(read_dense, gguf_rotates_neighbours=True),
    "granitemoe": Family(read_moe, namings=[NAMES | _PUBLISHED, NAMES | _IN_MEMORY], gguf_rotates_neighbours=True),
    "granitemoehybrid": Family(
        read_hybrid,
        _HYBRID_DEFAULTS,
        [_HYBRID_NAMES | _PUBLISHED, _HYBRID_NAMES | _IN_MEMORY],
        gguf_names=MAMBA_GGUF_NAMES,
        gguf_rotates_neighbours=True,
    ),
}
