"""Llama 2, Llama 3 and SmolLM2."""

from jaxinfer.models.config import Config
from jaxinfer.models.families.common import Family, read_decoder
from jaxinfer.models.settings import Settings


def read_config(settings: Settings) -> Config:
    settings.expect("mlp_bias", False)
    settings.expect("rope_interleaved", False)
    settings.expect("qk_layer_norms", False)  # these two are in the text models of SmolVLM
    settings.expect("use_resampler", False)
    return read_decoder(settings)


FAMILIES = {"llama": Family(read_config, gguf_rotates_neighbours=True)}
