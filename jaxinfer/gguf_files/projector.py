"""From an mmproj file's metadata to the config.json and the preprocessor's settings of the whole model."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from jaxinfer.errors import ModelError
from jaxinfer.gguf_files.header import Header, blaming_metadata
from jaxinfer.gguf_files.settings import Json

# Eight bits come first, as a quantized model's tower has in every other format.
_PREFERRED_TYPES = ("q8_0", "f16", "bf16", "f32")
_QWEN_PIXELS = 256 * 256, 4096 * 4096  # the least and the most, as published; the converter drops them


class Projector(NamedTuple):
    header: Header
    kind: str
    config: Json
    preprocessor: Json

    def sample(self) -> list[bytes]:
        """The first row of each tensor."""
        return [tensor.read_rows(0, 1, tensor.shape[-1]).tobytes() for tensor in self.header.tensors.values()]


def takes_known_projector(text: Header) -> bool:
    """Whether a language model is of a family whose mmproj files are read here. LLaVA and Pixtral are not."""
    tokens = text.metadata.get("tokenizer.ggml.tokens", ())
    return any(text.architecture in kind.architectures and kind.token in tokens for kind in _KINDS.values())


def projectors_among(files: Iterable[str]) -> list[str]:
    """The files that are named as mmproj files are, the best first."""

    def rank(file: str) -> int:
        matches = [bool(re.search(rf"[-._]{name}[-._]", file, re.IGNORECASE)) for name in _PREFERRED_TYPES]
        return [*matches, True].index(True)

    return sorted(sorted(file for file in files if re.search(r"mmproj.*\.gguf$", file, re.IGNORECASE)), key=rank)


def read_projector(header: Header, text: Header, text_config: Json) -> Projector:
    """`text` and `text_config` are the language model's. Raises unless the projector fits that model."""
    if header.architecture != "clip" or not header.get("has_vision_encoder"):
        raise ModelError(f"{header.path} is no mmproj file with a vision tower")
    with blaming_metadata(header):
        kind = header.get("vision.projector_type") or header.get("projector_type")
        if kind not in _KINDS:
            raise ModelError(f"{header.path} has the projector {kind!r:.80}, which is not among {', '.join(_KINDS)}")
        describe, architectures, _ = _KINDS[kind]
        width = header.require("vision.projection_dim")
        if text.architecture not in architectures or width != text_config["hidden_size"]:
            given = f"{text.path.name} is {text.architecture} and {text_config['hidden_size']} wide"
            raise ModelError(f"{header.path} is for a {' or '.join(architectures)} model that is {width} wide; {given}")
        config, preprocessor = describe(header, text, text_config)
        pixels = {"image_mean": header.require("vision.image_mean"), "image_std": header.require("vision.image_std")}
        return Projector(_with_mlps_in_order(header), kind, config, preprocessor | pixels | {"do_normalize": True})


def _with_mlps_in_order(header: Header) -> Header:
    """Early converters gave each of an MLP's two matrices the other's name."""
    down = header.tensors.get("v.blk.0.ffn_down.weight")
    if down is None or down.shape[0] == header.require("vision.embedding_length"):
        return header
    swapped = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    names = (re.sub("ffn_up|ffn_down", lambda found: swapped[found[0]], name) for name in header.tensors)
    return replace(header, tensors=dict(zip(names, header.tensors.values(), strict=True)))


def _token_id(text: Header, spelling: str) -> int:
    if spelling not in (tokens := text.metadata["tokenizer.ggml.tokens"]):
        raise ModelError(f"{text.path} lacks the token {spelling}, which pictures need; convert the model again")
    return tokens.index(spelling)


def _sizes(header: Header) -> Json:
    return {
        "hidden_size": header.require("vision.embedding_length"),
        "intermediate_size": header.require("vision.feed_forward_length"),
        "patch_size": header.require("vision.patch_size"),
    }


def _transformer(header: Header) -> Json:
    return _sizes(header) | {
        "num_hidden_layers": header.require("vision.block_count"),
        "num_attention_heads": header.require("vision.attention.head_count"),
    }


def _siglip(header: Header) -> Json:
    return _transformer(header) | {
        "image_size": header.require("vision.image_size"),
        "layer_norm_eps": header.require("vision.attention.layer_norm_epsilon"),
    }


def _idefics3(header: Header, text: Header, text_config: Json) -> tuple[Json, Json]:
    tile_size = header.require("vision.image_size")
    config = {
        "model_type": "idefics3",
        "text_config": text_config,
        "vision_config": _siglip(header),
        "scale_factor": header.require("vision.projector.scale_factor"),
        "image_token_id": _token_id(text, "<image>"),
    }
    longest_edge = header.get("vision.preproc_image_size", 4 * tile_size)
    return config, {"size": {"longest_edge": longest_edge}, "max_image_size": {"longest_edge": tile_size}}


def _gemma3(header: Header, text: Header, text_config: Json) -> tuple[Json, Json]:
    edge = header.require("vision.image_size")
    tokens_per_side = edge // header.require("vision.patch_size") // header.get("vision.projector.scale_factor", 4)
    # Early files end before the picture's token. The rows replace its embedding, so any control token will do.
    token = "<image_soft_token>" if "<image_soft_token>" in text.metadata["tokenizer.ggml.tokens"] else "<pad>"
    config = {
        "model_type": "gemma3",
        "text_config": text_config,
        "vision_config": _siglip(header) | {"vision_use_head": False},
        "mm_tokens_per_image": tokens_per_side**2,
        "image_token_index": _token_id(text, token),
    }
    return config, {"size": {"height": edge, "width": edge}, "image_token": token}


def _gemma4_of(header: Header, text: Header, text_config: Json, model_type: str, tower: Json) -> tuple[Json, Json]:
    # The file does not say, and in the published models only those with per-layer embeddings attend one way.
    attention = None if text_config["hidden_size_per_layer_input"] else "vision"
    language = {
        "model_type": f"{model_type}_text",
        "use_bidirectional_attention": attention,
        "pad_token_id": text.metadata.get("tokenizer.ggml.padding_token_id", 0),
    }
    patches = {
        "patch_size": header.require("vision.patch_size"),
        "pooling_kernel_size": header.get("vision.projector.scale_factor", 3),
    }
    config = {
        "model_type": model_type,
        "text_config": text_config | language,
        "vision_config": tower | patches,
        "image_token_id": _token_id(text, "<|image|>"),
    }
    return config, patches


def _gemma4(header: Header, text: Header, text_config: Json) -> tuple[Json, Json]:
    tensors = header.tensors
    head_size = tensors["v.blk.0.attn_q_norm.weight"].size
    tower = _transformer(header) | {
        "head_dim": head_size,
        "num_key_value_heads": tensors["v.blk.0.attn_k.weight"].shape[0] // head_size,
        "position_embedding_size": tensors["v.position_embd.weight"].shape[1],
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in tensors,
        "standardize": "v.std_bias" in tensors,
    }
    return _gemma4_of(header, text, text_config, "gemma4", tower)


def _gemma4_unified(header: Header, text: Header, text_config: Json) -> tuple[Json, Json]:
    _, positions, width = header.tensors["v.position_embd.weight"].shape
    tower = {"mm_embed_dim": width, "output_proj_dims": width, "mm_posemb_size": positions}
    return _gemma4_of(header, text, text_config, "gemma4_unified", tower)


def _qwen(header: Header, text: Header, text_config: Json) -> tuple[Json, Json]:
    merge = header.get("vision.spatial_merge_size", 2)
    layers = header.require("vision.block_count")
    tower = _sizes(header) | {
        "depth": layers,
        "num_heads": header.require("vision.attention.head_count"),
        "out_hidden_size": text_config["hidden_size"],
        "spatial_merge_size": merge,
        "num_position_embeddings": math.prod(header.tensors["v.position_embd.weight"].shape[:-1]),
        "deepstack_visual_indexes": sorted(
            int(found[1]) for name in header.tensors if (found := re.fullmatch(r"v\.deepstack\.(\d+)\.fc1\.bias", name))
        ),
    }
    sections = {"mrope_section": text.require("rope.dimension_sections")[:3], "mrope_interleaved": True}
    config = {
        "model_type": text_config["model_type"].removesuffix("_text"),
        "text_config": text_config | {"rope_parameters": text_config["rope_parameters"] | sections},
        "vision_config": tower,
        "image_token_id": _token_id(text, "<|image_pad|>"),
    }
    size = {
        "shortest_edge": header.get("vision.image_min_pixels", _QWEN_PIXELS[0]),
        "longest_edge": header.get("vision.image_max_pixels", _QWEN_PIXELS[1]),
    }
    return config, {"patch_size": tower["patch_size"], "merge_size": merge, "size": size}


class _Kind(NamedTuple):
    describe: Callable[[Header, Header, Json], tuple[Json, Json]]  # gives the config and the preprocessor's settings
    architectures: tuple[str, ...]  # of its language models
    token: str  # that those language models have


_KINDS = {
    "idefics3": _Kind(_idefics3, ("llama",), "<fake_token_around_image>"),
    "gemma3": _Kind(_gemma3, ("gemma3",), "<start_of_image>"),
    "gemma4v": _Kind(_gemma4, ("gemma4",), "<|image|>"),
    "gemma4uv": _Kind(_gemma4_unified, ("gemma4",), "<|image|>"),
    "qwen3vl_merger": _Kind(_qwen, ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe", "qwen4exp"), "<|image_pad|>"),
}
