"""Mistral, a Llama whose layers may all have a window; Ministral, where only some have; and Mixtral, with experts."""

from jaxinfer.models.config import Config
from jaxinfer.models.families.common import (
    NAMES,
    Family,
    expert_names,
    read_decoder,
    read_experts,
    update_blocks,
    with_window,
)
from jaxinfer.models.settings import Settings

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131_072}
_MIXTRAL_NAMES = {
    "router": ["block_sparse_moe.gate.weight"],
    **expert_names("block_sparse_moe", gate="w1", up="w3", down="w2"),
}


def read_mistral(settings: Settings) -> Config:
    return with_window(read_decoder(settings), settings, lambda layer: True)


def read_mixtral(settings: Settings) -> Config:
    return update_blocks(read_mistral(settings), mlp_size=0, experts=read_experts(settings))


FAMILIES = {
    "mistral": Family(read_mistral, _DEFAULTS | {"sliding_window": 4096}, gguf_rotates_neighbours=True),
    "ministral": Family(read_mistral, _DEFAULTS | {"sliding_window": 4096}, gguf_rotates_neighbours=True),
    "mixtral": Family(
        read_mixtral,
        _DEFAULTS | {"rope_theta": 1e6, "rms_norm_eps": 1e-5},
        [NAMES | _MIXTRAL_NAMES, NAMES],
        gguf_rotates_neighbours=True,
    ),
}
