"""Qwen3-VL and Qwen3.5. A transformer with RoPE on two axes reads the picture at about its own size."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.ndimage import map_coordinates
from PIL import Image

from jaxinfer.backends.reference.layers import LayerNorm, MatmulInput
from jaxinfer.backends.route import Route
from jaxinfer.backends.weights import matmul
from jaxinfer.errors import ModelError, RequestError
from jaxinfer.models.config import Config
from jaxinfer.models.encoders.bert import Linear
from jaxinfer.models.mixers.attention import Attention
from jaxinfer.models.mixers.sparse_attention import SparseAttention
from jaxinfer.models.pictures import PictureLayout
from jaxinfer.models.rope import rope_settings
from jaxinfer.models.settings import Settings
from jaxinfer.models.vision import vit
from jaxinfer.models.vision.base import Vision
from jaxinfer.models.vision.patches import Patches, axial_angles
from jaxinfer.models.vision.pixels import PixelSettings
from jaxinfer.models.vision.vit import VitConfig, VitLayer

_DEFAULTS = {"hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "num_heads": 16, "patch_size": 16}
_CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
_CLIP_DEVIATION = [0.26862954, 0.26130258, 0.27577711]
_MAX_ASPECT_RATIO = 200
_FEWEST_PADDED_TOKENS = 64


class Merger(NamedTuple):
    """Makes a token's row from its square of patches."""

    norm: LayerNorm  # over each patch, or, if it is as wide as they are together, over all of them
    up: Linear
    down: Linear


class QwenWeights(NamedTuple):
    patches: Linear  # the convolution, as a matrix over each patch's [channels, frames, height, width]
    positions: Array  # [side * side, hidden], which is stretched over the picture
    layers: tuple[VitLayer, ...]
    merger: Merger
    deepstack: tuple[Merger, ...]  # for each of `deepstack_layers`


@dataclass(frozen=True)
class QwenVision(Vision):
    vit: VitConfig
    rope_theta: float
    positions: int
    frames: int  # the convolution is made for video, and takes a picture so many times
    merge: int  # so many patches by so many make one token
    deepstack_layers: tuple[int, ...]  # whose states give further rows
    min_pixels: int
    max_pixels: int
    pixels: PixelSettings
    token: int
    layout: PictureLayout
    placeholder: str = "<|image_pad|>"

    @classmethod
    def read(cls, raw: Mapping[str, Any], preprocessor: Settings, text: Config) -> Self:
        settings = Settings(raw)
        is_vl = raw["model_type"].startswith("qwen3_vl")
        tower = Settings(_DEFAULTS | settings.section("vision_config"))
        tower.expect("in_channels", 3)
        preprocessor.expect("do_resize", True)
        size = preprocessor.nested("size")
        deepstack_layers = tower.whole_numbers("deepstack_visual_indexes", [8, 16, 24]) if is_vl else ()
        rope = Settings(rope_settings(settings.nested("text_config")))
        sections = rope.whole_numbers("mrope_section", [24, 20, 20] if is_vl else [11, 11, 10])
        token = settings.positive_int("image_token_id", 151_655 if is_vl else 248_056)
        vision = cls(
            vit=VitConfig.read(tower, "depth", "num_heads"),
            rope_theta=tower.nested("rope_parameters").number("rope_theta", 10_000),
            positions=tower.positive_int("num_position_embeddings", 2304),
            frames=tower.positive_int("temporal_patch_size", 2),
            merge=tower.positive_int("spatial_merge_size", 2),
            deepstack_layers=deepstack_layers,
            min_pixels=preprocessor.positive_int("min_pixels", size.positive_int("shortest_edge", 56 * 56)),
            max_pixels=preprocessor.positive_int("max_pixels", size.positive_int("longest_edge", 28 * 28 * 1280)),
            pixels=PixelSettings.read(preprocessor, Image.Resampling.BICUBIC, _CLIP_MEAN, _CLIP_DEVIATION),
            token=token,
            layout=PictureLayout(
                rows_per_token=1 + len(deepstack_layers),
                rope_axes=_rope_axes(sections, text),
                stand_in_token=token if text.ngrams else 0,
            ),
        )
        stated = preprocessor.positive_int("patch_size", 14), preprocessor.positive_int("merge_size", 2)
        if stated != (vision.vit.patch_size, vision.merge):
            raise ModelError("the preprocessor's patch_size or merge_size does not fit the tower")
        if deepstack_layers != tuple(layer for layer in range(vision.vit.layers) if layer in deepstack_layers):
            raise ModelError("config.json: deepstack_visual_indexes must be layers of the tower, in order")
        if vision.vit.hidden_size % (4 * vision.vit.heads) or math.isqrt(vision.positions) ** 2 != vision.positions:
            raise ModelError("config.json: num_heads or num_position_embeddings in vision_config does not fit two axes")
        return vision

    def limited_to(self, tokens: int) -> Self:
        max_pixels = min(self.max_pixels, tokens * (self.merge * self.vit.patch_size) ** 2)
        return replace(self, max_pixels=max_pixels, min_pixels=min(self.min_pixels, max_pixels))

    def prompt_text(self, size: tuple[int, int]) -> str:
        return self.placeholder * self.count_tokens(size)

    def count_tokens(self, size: tuple[int, int]) -> int:
        return math.prod(self._grid(size))

    def coordinates(self, size: tuple[int, int]) -> np.ndarray:
        columns, rows = self._grid(size)
        return np.indices((1, rows, columns)).reshape(3, -1).T

    def preprocess(self, image: Image.Image) -> Iterator[Patches]:
        width, height = (tokens * self.merge * self.vit.patch_size for tokens in self._grid(image.size))
        pixels = self.pixels.normalized(image.resize((width, height), self.pixels.resample))
        # Each padded size has its own programs.
        padded_tokens = max(1 << (self.count_tokens(image.size) - 1).bit_length(), _FEWEST_PADDED_TOKENS)
        yield Patches.cut(pixels, self.vit.patch_size, self.merge, padded_tokens)

    def run(self, route: Route, dtype: str, weights: QwenWeights, inputs: Patches) -> Iterator[Array]:
        x, angles = _embed(route, dtype, self, weights.patches, weights.positions, inputs)
        mergers = dict(zip(self.deepstack_layers, weights.deepstack, strict=True))
        further_rows = []
        for index, layer in enumerate(weights.layers):
            x = vit.run_layer(route, dtype, self.vit, layer, x, inputs.live, angles)
            if index in mergers:
                further_rows.append(_merge(route, dtype, self, mergers[index], x, inputs.live))
            yield x
        yield jnp.concatenate([_merge(route, dtype, self, weights.merger, x, inputs.live), *further_rows], axis=1)

    def _grid(self, size: tuple[int, int]) -> tuple[int, int]:
        """The columns and rows of tokens. It rounds as transformers does."""
        width, height = size
        if max(size) > _MAX_ASPECT_RATIO * min(size):
            limit = f"this model takes no edge that is over {_MAX_ASPECT_RATIO} times the other"
            raise RequestError(f"a picture has {width} by {height} pixels, and {limit}")
        token_edge = self.merge * self.vit.patch_size
        columns, rows = (round(edge / token_edge) for edge in size)
        pixels = columns * rows * token_edge**2
        if pixels > self.max_pixels:
            reduction = math.sqrt(width * height / self.max_pixels)
            columns, rows = (max(math.floor(edge / reduction / token_edge), 1) for edge in size)
        elif pixels < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (width * height))
            columns, rows = (math.ceil(edge * growth / token_edge) for edge in size)
        return columns, rows


def _rope_axes(sections: tuple[int, ...], text: Config) -> tuple[int, ...]:
    """The axes take turns, until each has as many pairs as its section says. Time gets the pairs that are left."""
    if len(sections) != 3:
        raise ModelError(f"config.json: mrope_section must have three numbers, not {len(sections)}")
    mixers = [
        block.mixer.attention if isinstance(block.mixer, SparseAttention) else block.mixer for block in text.blocks
    ]
    pairs = max(len(mixer.rope.frequencies) for mixer in mixers if isinstance(mixer, Attention))
    return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _embed(
    route: Route, dtype: str, vision: QwenVision, projection: Linear, positions: Array, patches: Patches
) -> tuple[Array, Array]:
    """Also returns RoPE's angles, [patches, 1, head_size / 2]."""
    count = len(patches.live)
    frames = patches.pixels.transpose(0, 3, 1, 2)[:, :, None].repeat(vision.frames, axis=2)
    x = matmul(route, MatmulInput(frames.reshape(count, -1), patches.live), projection.weight, dtype) + projection.bias

    side = math.isqrt(vision.positions)
    in_table = patches.coordinates * (side - 1) / jnp.maximum(patches.grid - 1, 1)
    interpolate = functools.partial(map_coordinates, coordinates=list(in_table.T), order=1, mode="nearest")
    x += jax.vmap(interpolate, in_axes=-1, out_axes=-1)(positions.reshape(side, side, -1))

    angles = axial_angles(patches.coordinates, vision.vit.hidden_size // vision.vit.heads, vision.rope_theta)
    return x, angles.reshape(count, 1, -1)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _merge(route: Route, dtype: str, vision: QwenVision, merger: Merger, x: Array, live: Array) -> Array:
    """[patches, hidden] -> [tokens, the text's hidden]."""
    x = x.reshape(-1, len(merger.norm.gain))
    normed = vit.norm(route, vision.vit, merger.norm, x, live.reshape(len(x), -1)[:, 0])
    live = live[:: vision.merge**2]
    up = vit.multiply_rows(route, dtype, live, normed.reshape(len(live), -1), merger.up.weight)
    activations = route.activate(up, merger.up.bias, "gelu", live)
    return vit.multiply_rows(route, dtype, live, activations, merger.down.weight) + merger.down.bias
