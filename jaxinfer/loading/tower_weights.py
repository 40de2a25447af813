"""Reads each family's vision tower from transformers' tensors."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxinfer.loading.tensor_reader import TensorReader
from jaxinfer.models.encoders.bert import Linear
from jaxinfer.models.vision.base import Vision
from jaxinfer.models.vision.gemma3 import Gemma3Vision, Gemma3Weights
from jaxinfer.models.vision.gemma4 import ClippedLinear, Gemma4Head, Gemma4Layer, Gemma4Vision, Gemma4Weights
from jaxinfer.models.vision.gemma4_unified import UnifiedVision, UnifiedWeights
from jaxinfer.models.vision.idefics3 import Idefics3Vision, Idefics3Weights
from jaxinfer.models.vision.qwen import Merger, QwenVision, QwenWeights
from jaxinfer.models.vision.siglip import Siglip, SiglipConfig
from jaxinfer.models.vision.vit import VitLayer


def _read_idefics3(reader: TensorReader, vision: Idefics3Vision, text_width: int) -> Idefics3Weights:
    merged_width = vision.siglip.vit.hidden_size * vision.merge**2
    projection = reader.sensitive("connector.modality_projection.proj.weight", text_width, merged_width)
    return Idefics3Weights(_read_siglip(reader, vision.siglip, "vision_model"), projection)


def _read_gemma3(reader: TensorReader, vision: Gemma3Vision, text_width: int) -> Gemma3Weights:
    hidden = vision.siglip.vit.hidden_size
    return Gemma3Weights(
        _read_siglip(reader, vision.siglip, "vision_tower"),
        norm=reader.exact("multi_modal_projector.mm_soft_emb_norm.weight", hidden),
        projection=reader.exact("multi_modal_projector.mm_input_projection_weight", hidden, text_width),
    )


def _read_siglip(reader: TensorReader, config: SiglipConfig, module: str) -> Siglip:
    hidden = config.vit.hidden_size
    size = config.vit.patch_size

    def read_layer(prefix: str) -> VitLayer:
        return VitLayer(
            attention_norm=reader.norm(f"{prefix}.layer_norm1", hidden),
            qkv=reader.linear([f"{prefix}.self_attn.{part}_proj" for part in "qkv"], hidden, hidden),
            attention_out=reader.linear([f"{prefix}.self_attn.out_proj"], hidden, hidden),
            mlp_norm=reader.norm(f"{prefix}.layer_norm2", hidden),
            up=reader.linear([f"{prefix}.mlp.fc1"], config.vit.mlp_size, hidden),
            down=reader.linear([f"{prefix}.mlp.fc2"], hidden, config.vit.mlp_size),
        )

    return Siglip(
        patches=_read_convolution(reader, f"{module}.embeddings.patch_embedding", hidden, 3, size, size),
        positions=reader.exact(f"{module}.embeddings.position_embedding.weight", config.patches_per_side**2, hidden),
        layers=tuple(read_layer(f"{module}.encoder.layers.{index}") for index in range(config.vit.layers)),
        final_norm=reader.norm(f"{module}.post_layernorm", hidden),
    )


def _read_convolution(reader: TensorReader, module: str, outputs: int, *kernel: int) -> Linear:
    return Linear(reader.exact(f"{module}.weight", outputs, *kernel), reader.exact(f"{module}.bias", outputs))


def _read_qwen(reader: TensorReader, vision: QwenVision, text_width: int) -> QwenWeights:
    hidden = vision.vit.hidden_size
    size = vision.vit.patch_size
    merged_width = hidden * vision.merge**2

    def read_layer(prefix: str) -> VitLayer:
        return VitLayer(
            attention_norm=reader.norm(f"{prefix}.norm1", hidden),
            qkv=reader.linear([f"{prefix}.attn.qkv"], 3 * hidden, hidden),
            attention_out=reader.linear([f"{prefix}.attn.proj"], hidden, hidden),
            mlp_norm=reader.norm(f"{prefix}.norm2", hidden),
            up=reader.linear([f"{prefix}.mlp.linear_fc1"], vision.vit.mlp_size, hidden),
            down=reader.linear([f"{prefix}.mlp.linear_fc2"], hidden, vision.vit.mlp_size),
        )

    def read_merger(prefix: str, norm_width: int) -> Merger:
        return Merger(
            norm=reader.norm(f"{prefix}.norm", norm_width),
            up=reader.linear([f"{prefix}.linear_fc1"], merged_width, merged_width),
            down=reader.linear([f"{prefix}.linear_fc2"], text_width, merged_width),
        )

    deepstack = (f"visual.deepstack_merger_list.{index}" for index in range(len(vision.deepstack_layers)))
    return QwenWeights(
        patches=_read_convolution(reader, "visual.patch_embed.proj", hidden, 3, vision.frames, size, size),
        positions=reader.exact("visual.pos_embed.weight", vision.positions, hidden),
        layers=tuple(read_layer(f"visual.blocks.{index}") for index in range(vision.vit.layers)),
        merger=read_merger("visual.merger", hidden),
        deepstack=tuple(read_merger(prefix, merged_width) for prefix in deepstack),
    )


def _read_gemma4(reader: TensorReader, vision: Gemma4Vision, text_width: int) -> Gemma4Weights:
    hidden = vision.hidden_size
    query_width = vision.heads * vision.head_size
    key_width = vision.kv_heads * vision.head_size

    def read_linear(module: str, outputs: int, inputs: int) -> ClippedLinear:
        names = (f"{module}.{bound}" for bound in ("input_min", "input_max", "output_min", "output_max"))
        bounds = jnp.array([reader.scalar(name) for name in names], jnp.float32) if vision.clips else None
        return ClippedLinear(reader.matrix([f"{module}.linear"], outputs, inputs), bounds)

    def read_layer(prefix: str) -> Gemma4Layer:
        return Gemma4Layer(
            attention_norm=reader.exact(f"{prefix}.input_layernorm.weight", hidden),
            query=read_linear(f"{prefix}.self_attn.q_proj", query_width, hidden),
            key=read_linear(f"{prefix}.self_attn.k_proj", key_width, hidden),
            value=read_linear(f"{prefix}.self_attn.v_proj", key_width, hidden),
            query_norm=reader.exact(f"{prefix}.self_attn.q_norm.weight", vision.head_size),
            key_norm=reader.exact(f"{prefix}.self_attn.k_norm.weight", vision.head_size),
            attention_out=read_linear(f"{prefix}.self_attn.o_proj", hidden, query_width),
            attention_out_norm=reader.exact(f"{prefix}.post_attention_layernorm.weight", hidden),
            mlp_norm=reader.exact(f"{prefix}.pre_feedforward_layernorm.weight", hidden),
            gate=read_linear(f"{prefix}.mlp.gate_proj", vision.mlp_size, hidden),
            up=read_linear(f"{prefix}.mlp.up_proj", vision.mlp_size, hidden),
            down=read_linear(f"{prefix}.mlp.down_proj", hidden, vision.mlp_size),
            mlp_out_norm=reader.exact(f"{prefix}.post_feedforward_layernorm.weight", hidden),
        )

    mean_and_scale = None
    if vision.standardizes:
        mean_and_scale = reader.exact("vision_tower.std_bias", hidden), reader.exact("vision_tower.std_scale", hidden)
    projection = reader.sensitive("embed_vision.embedding_projection.weight", text_width, hidden)
    return Gemma4Weights(
        patches=reader.exact("vision_tower.patch_embedder.input_proj.weight", hidden, 3 * vision.patch_size**2),
        positions=reader.exact("vision_tower.patch_embedder.position_embedding_table", 2, vision.positions, hidden),
        layers=tuple(read_layer(f"vision_tower.encoder.layers.{index}") for index in range(vision.layers)),
        head=Gemma4Head(mean_and_scale, projection),
    )


def _read_unified(reader: TensorReader, vision: UnifiedVision, text_width: int) -> UnifiedWeights:
    hidden = vision.hidden_size
    pixels = 3 * vision.patch_size**2
    dense = reader.sensitive("vision_embedder.patch_dense.weight", hidden, pixels)
    return UnifiedWeights(
        pixel_norm=reader.norm("vision_embedder.patch_ln1", pixels),
        patches=Linear(dense, reader.exact("vision_embedder.patch_dense.bias", hidden)),
        patch_norm=reader.norm("vision_embedder.patch_ln2", hidden),
        positions=reader.exact("vision_embedder.pos_embedding", vision.positions, 2, hidden),
        position_norm=reader.norm("vision_embedder.pos_norm", hidden),
        projection=reader.sensitive("embed_vision.embedding_projection.weight", text_width, hidden),
    )


def published_name(name: str) -> str:
    """A tensor's name as the readers here know it. Versions of transformers differ in some of its modules."""
    name = re.sub(r"^model\.|(?<=vision_tower\.)vision_model\.|multimodal_embedder\.", "", name)
    return re.sub(r"^embed_vision\.(?=patch_|pos_)", "vision_embedder.", name)


class TowerFamily(NamedTuple):
    vision: type[Vision]
    read_weights: Callable[[TensorReader, Any, int], Any]
    language_module: str = "model.language_model"


_QWENS = "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"
TOWER_FAMILIES = {  # by model_type
    "idefics3": TowerFamily(Idefics3Vision, _read_idefics3, "model.text_model"),
    "gemma3": TowerFamily(Gemma3Vision, _read_gemma3),
    "gemma4": TowerFamily(Gemma4Vision, _read_gemma4),
    "gemma4_unified": TowerFamily(UnifiedVision, _read_unified),
    **dict.fromkeys(_QWENS, TowerFamily(QwenVision, _read_qwen)),
}
