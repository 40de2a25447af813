"""Finds a model's multi-token prediction (MTP) head: in its safetensors, in a GGUF file, or in a checkpoint.

A head is a projection, one layer and a final norm. The last two are read as a model of one layer.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxinfer.errors import ModelError
from jaxinfer.gguf_files.header import Header
from jaxinfer.hub import GgufSource, mtp_file_of
from jaxinfer.loading.checkpoint import MTP_FILE, CheckpointStorage
from jaxinfer.loading.checkpoint_info import CheckpointInfo
from jaxinfer.loading.foreign import find_scheme
from jaxinfer.loading.gguf_weights import GgufWeights
from jaxinfer.loading.latent_weights import stored_floats
from jaxinfer.loading.safetensors import StoredTensor, list_tensors
from jaxinfer.loading.storage import WeightReader
from jaxinfer.loading.transformers_weights import (
    TransformersStorage,
    TransformersWeights,
    check_plain,
    mtp_layer_prefixes,
    tensors_of,
)
from jaxinfer.models.config import Config
from jaxinfer.models.latent_up import stored_specs
from jaxinfer.models.mixers.recurrent import Recurrent

# The projection and its two norms, by Qwen's names and by those of DeepSeek and of GGUF.
_INPUT_WEIGHTS = {"fc": "eh_proj", "pre_fc_norm_hidden": "hnorm", "pre_fc_norm_embedding": "enorm"}
_FUSE = "mtp.fc.weight"
_FUSE_HALVES = "mtp.fc_embedding.weight", "mtp.fc_hidden.weight"  # Qwen4 has these in its place
_GGUF_FINAL_NAMES = {"nextn.shared_head_norm.weight": "output_norm.weight"} | {
    f"nextn.hc_head_{part}.weight": f"output_hc_{part}.weight" for part in ("norm", "down", "up")
}


class MtpWeights(NamedTuple):
    """An MTP head whose tensors fit its model."""

    layer: WeightReader  # its embedding is the model's, and must not be read from here
    fuse: np.ndarray  # [hidden, 2 * hidden]: of the token's embedding, and then of the state
    state_norm: np.ndarray
    embedding_norm: np.ndarray


def has_mtp_head(info: CheckpointInfo) -> bool:
    if not info.family.may_have_mtp_head:
        return False
    if isinstance(info.source, GgufSource):
        return bool(_head_prefix(info.source.header) or mtp_file_of(info.source))
    if isinstance(info.storage, CheckpointStorage):
        return MTP_FILE in info.storage.manifest.checksums
    if not isinstance(info.storage, TransformersStorage):
        return False
    return not {_FUSE, *_FUSE_HALVES}.isdisjoint(_with_qwen_names(list_tensors(info.source)))


def is_mtp_file(path: Path) -> bool:
    """Whether it is a GGUF file that has an MTP head and none of the model's own layers."""
    if path.suffix.lower() != ".gguf" or not path.is_file():
        return False
    header = Header.read(path)
    return bool(_head_prefix(header)) and not any(name.startswith("blk.0.") for name in header.tensors)


def read_mtp_weights(info: CheckpointInfo, file: Path | None = None) -> MtpWeights:
    """Opens the model's own head, or the head in a `file` for which `is_mtp_file` holds."""
    source = info.source
    if not (has_mtp_head(info) or (file and info.family.may_have_mtp_head)):
        raise ModelError(f"{source.name} has no MTP head that can be read; see docs/drafting.md for those that can")
    try:
        if file:
            return _from_gguf(info, Header.read(file))
        if isinstance(source, GgufSource):
            beside = None if _head_prefix(source.header) else mtp_file_of(source)
            in_repository = beside and source.repository and source.repository.path(beside)
            return _from_gguf(info, Header.read(in_repository) if in_repository else source.header)
        if isinstance(info.storage, CheckpointStorage):
            return _from_safetensors(info, info.storage.checked_tensors(MTP_FILE))
        return _from_safetensors(info, _with_qwen_names(list_tensors(source)))
    except ModelError as error:
        raise ModelError(f"the MTP head cannot be read: {error}") from error


def mtp_tensors(info: CheckpointInfo, dtype: str) -> dict[str, np.ndarray]:
    """The model's head as floats under Qwen's names, for a checkpoint to keep."""
    layer, fuse, *norms = read_mtp_weights(info)
    arrays = fuse.astype(dtype), *(gain - _gain_offset(info) for gain in norms)
    tensors = {f"mtp.{name}.weight": array for name, array in zip(_INPUT_WEIGHTS, arrays, strict=True)}
    for spec in stored_specs(layer.config):
        if spec.field != "embedding":
            for name, tensor in tensors_of(info.family, layer.config, spec, stored_floats(layer, spec)):
                tensors[name.replace("model.", "mtp.", 1)] = tensor.astype("float32" if spec.is_float32 else dtype)
    return tensors


def _head_config(config: Config) -> Config:
    attending = [block for block in config.blocks if not isinstance(block.mixer, Recurrent)]
    return replace(config, blocks=tuple(attending[-1:]), tied_head=True)


def _input_shapes(config: Config) -> list[tuple[int, ...]]:
    hidden = config.hidden_size
    return [(hidden, 2 * hidden), (config.state_size,), (hidden,)]


def _gain_offset(info: CheckpointInfo) -> int:
    """What to add to a gain in safetensors. Qwen stores gains minus 1."""
    return int("final_norm" in info.family.less_one)


def _with_qwen_names(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The head's tensors. DeepSeek and GLM store a head as a layer, with copies of the embedding and the head."""
    if not (prefixes := mtp_layer_prefixes(tensors)):
        return {name: tensor for name, tensor in tensors.items() if name.startswith("mtp.")}
    outside_layer = {theirs: ours for ours, theirs in _INPUT_WEIGHTS.items()} | {"shared_head.norm": "norm"}
    renamed = {}
    for name, tensor in tensors.items():
        module, _, part = name.removeprefix(prefixes[0]).rpartition(".")
        if name.startswith(prefixes[0]) and module not in ("embed_tokens", "shared_head.head"):
            renamed[f"mtp.{outside_layer.get(module, f'layers.0.{module}')}.{part}"] = tensor
    return renamed


def _from_safetensors(info: CheckpointInfo, tensors: Mapping[str, StoredTensor]) -> MtpWeights:
    config = _head_config(info.config)
    fuse_name, *norm_names = (f"mtp.{name}.weight" for name in _INPUT_WEIGHTS)
    fuse_shape, *norm_shapes = _input_shapes(config)
    fuse_parts = {fuse_name: fuse_shape}
    if _FUSE_HALVES[0] in tensors:
        fuse_parts = dict.fromkeys(_FUSE_HALVES, (config.hidden_size, config.hidden_size))
    for name, shape in (*fuse_parts.items(), *zip(norm_names, norm_shapes, strict=True)):
        check_plain(info.source.name, tensors, name, shape)
    in_layer = "mtp.layers.0.", "mtp.norm.", "mtp.hyper_connection_mixer."
    renamed = {name.replace("mtp.", "model.", 1): tensors[name] for name in tensors if name.startswith(in_layer)}
    unread_embedding = tensors[norm_names[0]]._replace(shape=(config.vocab_size, config.hidden_size))
    renamed["model.embed_tokens.weight"] = unread_embedding
    layer = TransformersWeights(info.source, info.family, config, find_scheme(info.source, info.raw), renamed)
    fuse = np.hstack([tensors[name].read() for name in fuse_parts])
    return MtpWeights(
        layer, fuse, *(tensors[name].read().astype(np.float32) + _gain_offset(info) for name in norm_names)
    )


def _head_prefix(header: Header) -> str | None:
    """The name prefix of the first head in a GGUF file."""
    matches = (re.fullmatch(r"(blk\.\d+\.)nextn\.eh_proj\.weight", name) for name in header.tensors)
    return min((match[1] for match in matches if match), default=None)


def _from_gguf(info: CheckpointInfo, header: Header) -> MtpWeights:
    config = _head_config(info.config)
    prefix = _head_prefix(header) or ""
    own = {name.removeprefix(prefix): tensor for name, tensor in header.tensors.items() if name.startswith(prefix)}
    names = [f"nextn.{name}.weight" for name in _INPUT_WEIGHTS.values()]
    for name, shape in zip(names, _input_shapes(config), strict=True):
        if name not in own or own[name].shape != shape:
            raise ModelError(f"{header.path} needs a tensor {prefix}{name} of {list(shape)} to fit {info.source.name}")
    fuse, state_norm, embedding_norm = (own[name] for name in names)
    renamed = {f"blk.0.{name}": tensor for name, tensor in own.items() if not name.startswith("nextn.")}
    renamed |= {new: own[old] for old, new in _GGUF_FINAL_NAMES.items() if old in own}
    renamed["token_embd.weight"] = fuse._replace(shape=(config.vocab_size, config.hidden_size))  # it is not read
    layer = GgufWeights(replace(header, tensors=renamed), info.family, config)
    return MtpWeights(layer, fuse.floats().reshape(fuse.shape), state_norm.floats(), embedding_norm.floats())
