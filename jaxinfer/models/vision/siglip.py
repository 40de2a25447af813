"""SigLIP's vision transformer, on square pictures of one size."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.layers import LayerNorm, MatmulInput
from jaxinfer.backends.route import Route
from jaxinfer.backends.weights import matmul
from jaxinfer.errors import ModelError
from jaxinfer.models.encoders.bert import Linear
from jaxinfer.models.settings import Settings
from jaxinfer.models.vision import vit
from jaxinfer.models.vision.vit import VitConfig, VitLayer


@dataclass(frozen=True)
class SiglipConfig:
    vit: VitConfig
    image_size: int

    @classmethod
    def read(cls, settings: Settings) -> "SiglipConfig":
        settings.expect("num_channels", 3)
        config = cls(
            VitConfig.read(settings, "num_hidden_layers", "num_attention_heads"), settings.positive_int("image_size")
        )
        if not config.patches_per_side:
            raise ModelError("config.json: patch_size in vision_config is larger than image_size")
        return config

    @property
    def patches_per_side(self) -> int:
        return self.image_size // self.vit.patch_size


class Siglip(NamedTuple):
    patches: Linear  # the convolution, as a matrix over each patch's [channels, height, width]
    positions: Array
    layers: tuple[VitLayer, ...]
    final_norm: LayerNorm


def hidden_states(route: Route, dtype: str, config: SiglipConfig, weights: Siglip, pixels: Array) -> Iterator[Array]:
    """From normalised [size, size, 3], yields [patches, hidden] after each layer, and then after the final norm."""
    x, live = _embed(route, dtype, config, weights.patches, weights.positions, pixels)
    for layer in weights.layers:
        x = vit.run_layer(route, dtype, config.vit, layer, x, live)
        yield x
    yield vit.norm(route, config.vit, weights.final_norm, x, live)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _embed(
    route: Route, dtype: str, config: SiglipConfig, projection: Linear, positions: Array, pixels: Array
) -> tuple[Array, Array]:
    """Also returns which patches are live, which is all of them."""
    side = config.patches_per_side
    size = config.vit.patch_size
    grid = pixels[: side * size, : side * size].reshape(side, size, side, size, 3)
    patches = grid.transpose(0, 2, 4, 1, 3).reshape(side * side, -1)
    live = jnp.ones(len(patches), bool)
    return matmul(route, MatmulInput(patches, live), projection.weight, dtype) + projection.bias + positions, live
