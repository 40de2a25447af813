"""Granite, a Llama with four multipliers, and GraniteMoE, which adds experts."""

from dataclasses import replace

from jaxinfer.models.config import Config
from jaxinfer.models.families.common import NAMES, Family, read_decoder, read_experts, update_blocks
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


def read_dense(settings: Settings) -> Config:
    settings.expect("mlp_bias", False)
    config = read_decoder(settings, scale=settings.number("attention_multiplier", 1))
    # Granite multiplies each layer's output by `residual_multiplier` before the residual add. Only RMS norms read the
    # residual stream, so it is equivalent to divide the embeddings by that factor, and epsilon by its square.
    residual_multiplier = settings.number("residual_multiplier", 1)
    return replace(
        config,
        embedding_scale=settings.number("embedding_multiplier", 1) / residual_multiplier,
        norm_epsilon=config.norm_epsilon / residual_multiplier**2,
        state_scale=residual_multiplier,
        logit_scale=1 / settings.number("logits_scaling", 1),
    )


def read_moe(settings: Settings) -> Config:
    return update_blocks(read_dense(settings), mlp_size=0, experts=read_experts(settings))


FAMILIES = {
    "granite": Family(read_dense, gguf_rotates_neighbours=True),
    "granitemoe": Family(read_moe, namings=[NAMES | _PUBLISHED, NAMES | _IN_MEMORY], gguf_rotates_neighbours=True),
}
