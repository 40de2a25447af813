"""A small random model of each further family that reads pictures, as transformers itself writes it."""

from typing import NamedTuple
from unittest import mock

from safetensors.numpy import load_file, save_file

from tests.checkpoints import write_byte_tokenizer
from tests.families import family_config, randomize
from tests.vision import Oracle, template_with


class Kind(NamedTuple):
    processor: str
    image_processor: str
    tokens: dict  # the tokenizer's names for its picture tokens
    in_template: str
    preprocessing: dict
    tower: dict
    processor_options: dict


_SHAPE = {"hidden_size": 48, "intermediate_size": 52}
_QWEN = Kind(
    "Qwen3VLProcessor",
    "Qwen2VLImageProcessorPil",
    {"image_token": "<|image_pad|>", "vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"},
    "<|vision_start|><|image_pad|><|vision_end|>",
    {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}},
    _SHAPE | {"depth": 3, "num_heads": 2, "patch_size": 4, "out_hidden_size": 64, "num_position_embeddings": 25},
    {},
)
_GEMMA3 = Kind(
    "Gemma3Processor",
    "Gemma3ImageProcessorPil",
    {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
    "<start_of_image>",
    {"size": {"height": 48, "width": 48}},
    _SHAPE
    | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 48, "patch_size": 4, "vision_use_head": False},
    {"image_seq_length": 36},
)
_GEMMA4 = Kind(
    "Gemma4Processor",
    "Gemma4ImageProcessorPil",
    {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
    "<|image|>",
    {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
    _SHAPE
    | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12}
    | {"patch_size": 4, "pooling_kernel_size": 2, "position_embedding_size": 150},
    {"feature_extractor": None},
)
# The unified model's own image processor needs torchvision. It merges patches, which is the same as larger patches.
_UNIFIED = _GEMMA4._replace(
    processor="Gemma4UnifiedProcessor",
    preprocessing={"patch_size": 8, "pooling_kernel_size": 1, "max_soft_tokens": 70},
    tower={"patch_size": 4, "pooling_kernel_size": 2, "mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 70},
)


class Family(NamedTuple):
    kind: Kind
    text_family: str
    text: dict
    tower: dict
    outer: dict


_SECTIONS = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
_VL_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
_UNIFIED_TEXT = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_UNIFIED_TEXT |= {"sliding_window": 19, "global_head_dim": 40}
FAMILIES = {
    "qwen3_vl": Family(
        _QWEN, "qwen3_vl_text", {"rope_parameters": _SECTIONS}, {"deepstack_visual_indexes": [0, 2]}, {}
    ),
    "gemma3": Family(_GEMMA3, "gemma3_text", {}, {}, {"mm_tokens_per_image": 36}),
    "gemma4_moe": Family(_GEMMA4, "gemma4_moe", {"use_bidirectional_attention": "vision"}, {"standardize": True}, {}),
    "gemma4_small": Family(_GEMMA4, "gemma4_small", {}, {"use_clipped_linears": True}, {}),
    "qwen3_5": Family(_QWEN, "qwen3_5_text", {}, {}, {}),
    "qwen3_5_moe": Family(_QWEN, "qwen3_5_moe_text", {}, {}, {}),
    "qwen4": Family(_QWEN, "qwen4_text", {}, {}, {}),
    "qwen4_exp": Family(_QWEN, "qwen4_exp_text", {}, {}, {}),
    "qwen3_vl_moe": Family(
        _QWEN, "qwen3_vl_moe_text", _VL_EXPERTS | {"rope_parameters": _SECTIONS}, {"deepstack_visual_indexes": [1]}, {}
    ),
    "gemma4_unified": Family(_UNIFIED, "gemma4_unified_text", _UNIFIED_TEXT, {}, {}),
}


def write_vision_family(folder, name, family=None):
    """Returns the oracle. `family` takes the place of the named family's settings."""
    import transformers

    kind, text_family, text_settings, tower_settings, outer = family or FAMILIES[name]
    write_byte_tokenizer(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
        folder, pad_token="</s>", extra_special_tokens=kind.tokens
    )
    tokenizer.chat_template = template_with(kind.in_template)
    tokenizer.save_pretrained(folder)
    images = getattr(transformers, kind.image_processor)(**kind.preprocessing)
    images.save_pretrained(folder)
    processor_type = getattr(transformers, kind.processor)
    # Its part for video would need torchvision.
    with mock.patch.object(processor_type, "check_argument_for_proper_class"):
        parts = {"image_processor": images, "tokenizer": tokenizer, "chat_template": tokenizer.chat_template}
        parts |= {} if name == "gemma3" else {"video_processor": None}
        processor = processor_type(**parts, **kind.processor_options)

    vocabulary = {"vocab_size": len(tokenizer)}
    vocabulary |= {"vocab_size_per_layer_input": len(tokenizer)} if name == "gemma4_small" else {}
    text = family_config(text_family, **{"pad_token_id": 5} | vocabulary | text_settings).to_dict()
    config = transformers.AutoConfig.for_model(
        text["model_type"].removesuffix("_text"),
        text_config=text,
        vision_config=kind.tower | tower_settings,
        **{"image_token_index" if name == "gemma3" else "image_token_id": tokenizer.image_token_id},
        **outer,
    )
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    for buffer_name, buffer in model.named_buffers():
        if buffer_name.endswith(("_min", "std_bias")):
            buffer.uniform_(-2, -1)
        elif buffer_name.endswith(("put_max", "std_scale")):
            buffer.uniform_(1, 2)
    if name == "gemma3":  # llama.cpp's converter stores this matrix in float16
        projection = model.model.multi_modal_projector.mm_input_projection_weight
        projection.data = projection.data.half().float()
    model.save_pretrained(folder)
    if name == "qwen3_vl_moe":
        _transpose_experts(folder / "model.safetensors")
    return Oracle(processor, model)


def _transpose_experts(path):
    """Stores the experts [experts, inputs, outputs], as the published models do."""
    tensors = load_file(path)
    for name in [name for name in tensors if ".experts." in name and tensors[name].shape[-1] in (64, 20)]:
        tensors[name] = tensors[name].swapaxes(1, 2).copy()
    save_file(tensors, path, {"format": "pt"})
