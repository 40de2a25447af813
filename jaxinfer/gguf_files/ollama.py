"""Restates a header from Ollama's own converter as llama.cpp's converter would have written it."""

import re
from collections.abc import Mapping
from typing import Any

from gguf import TokenType

from jaxinfer.gguf_files.header import Header

_ARCHITECTURES = {"gptoss": "gpt-oss", "olmo3": "olmo2"}
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_TENSORS = {
    "attn_out.weight": "attn_output.weight",
    "attn_out.bias": "attn_output.bias",
    "attn_sinks": "attn_sinks.weight",
    "ssm_dt": "ssm_dt.bias",
    "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
}
_NOT_OF_THE_TEXT_MODEL = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")
_PRE_TOKENIZERS = {"gpt-oss": "gpt-4o", "mistral3": "tekken"}
_GEMMA_3_SCALED_CONTEXT = 131_072  # the context of every model but the 1B, by linear RoPE scaling
_GEMMA_3_CONTROLS = ("<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<end_of_image>")


def standardize_header(header: Header) -> Header:
    """Converts a header from Ollama's converter to llama.cpp's conventions. A header from llama.cpp may be passed too.

    Renames the architecture, metadata keys and tensors, and fills in settings that Ollama omits. Repairs the tokenizer
    metadata: the pre-tokenizer, Gemma 4's tokenizer type, and Gemma 3's vocabulary. Drops the tensors that are not the
    text model's: the vision and audio towers, the multimodal projector and the MTP head.
    """
    architecture = _ARCHITECTURES.get(header.architecture, header.architecture)
    prefix = f"{header.architecture}."
    unprefixed = {key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)}
    unprefixed = {_KEYS.get(key, key): value for key, value in unprefixed.items()}
    metadata = {key: value for key, value in header.metadata.items() if not key.startswith(prefix)}
    metadata["general.architecture"] = architecture

    if header.architecture == "gptoss":
        unprefixed.setdefault("rope.scaling.type", "yarn")
    if architecture == "gemma3" and _is_gemma_3_of_ollama(header):
        unprefixed = _gemma_3_settings(unprefixed)
        metadata |= _gemma_3_vocabulary(header)
    if architecture == "gemma4" and metadata.get("tokenizer.ggml.model") == "llama":
        metadata["tokenizer.ggml.model"] = "gemma4"
    if metadata.get("tokenizer.ggml.pre", "") in ("", "default"):
        is_llama_3 = "<|start_header_id|>" in metadata.get("tokenizer.ggml.tokens", ())
        metadata["tokenizer.ggml.pre"] = "llama-bpe" if is_llama_3 else _PRE_TOKENIZERS.get(architecture, "default")

    tensors = {
        re.sub(r"(blk\.\d+\.)(.+)", lambda found: found[1] + _TENSORS.get(found[2], found[2]), name): tensor
        for name, tensor in header.tensors.items()
        if not name.startswith(_NOT_OF_THE_TEXT_MODEL)
    }
    return Header(
        header.path, metadata | {f"{architecture}.{key}": value for key, value in unprefixed.items()}, tensors
    )


def _is_gemma_3_of_ollama(header: Header) -> bool:
    return (
        header.get("attention.layer_norm_rms_epsilon") is None
        or header.get("rope.global.freq_base") is not None
        or "tokenizer.ggml.add_padding_token" in header.metadata
        or any(name.startswith(_NOT_OF_THE_TEXT_MODEL) for name in header.tensors)
    )


def _gemma_3_settings(stated: Mapping[str, Any]) -> dict[str, Any]:
    """Fills in the published settings that Ollama's Gemma 3 files leave out, and drops logit soft-capping.

    The 1B model's file states Gemma 2's soft-capping, which the model does not use.
    """
    published: dict[str, Any] = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    if stated.get("context_length", 0) >= _GEMMA_3_SCALED_CONTEXT:
        published |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    return published | {key: value for key, value in stated.items() if key != "final_logit_softcapping"}


def _gemma_3_vocabulary(header: Header) -> dict[str, Any]:
    """Returns the corrected tokens and token types of an Ollama Gemma 3 file.

    The file may list an image token that has no embedding, and mark control tokens as ordinary tokens.
    """
    rows = header.tensors["token_embd.weight"].shape[0]
    tokens, types = (header.metadata[f"tokenizer.ggml.{key}"][:rows] for key in ("tokens", "token_type"))
    types = [TokenType.CONTROL if text in _GEMMA_3_CONTROLS else kind for text, kind in zip(tokens, types, strict=True)]
    return {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}
