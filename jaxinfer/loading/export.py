"""`save`: writes a model in transformers' format, or an adapter in PEFT's format."""

import math
import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jaxinfer.errors import ModelError
from jaxinfer.loading.checkpoint import as_json, shareable_copy, without_paths
from jaxinfer.loading.checkpoint_info import CheckpointInfo
from jaxinfer.loading.destination import new_export
from jaxinfer.loading.latent_weights import stored_floats
from jaxinfer.loading.memory_weights import MemoryWeights, files_of
from jaxinfer.loading.peft import as_peft
from jaxinfer.loading.peft_reader import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from jaxinfer.loading.safetensors import INDEX, write_tensors
from jaxinfer.loading.tower_search import with_tower_settings
from jaxinfer.loading.tower_weights import TOWER_FAMILIES
from jaxinfer.loading.transformers_weights import tensors_of
from jaxinfer.models.families import text_settings
from jaxinfer.models.latent_up import stored_specs
from jaxinfer.models.lora import Lora
from jaxinfer.models.model import Model
from jaxinfer.models.weight_spec import WeightSpec

_FILE_BYTES = 4 * 10**9  # the host holds one file's tensors at a time
_OUTDATED_SETTINGS = ("quantization_config", "compression_config", "auto_map", "torch_dtype")


def save(
    model: Model | Lora, folder: str | PathLike[str], *, dtype: DTypeLike | None = None, overwrite: bool = False
) -> None:
    """Writes a model that transformers and `load` open, or an adapter that PEFT and `load_lora` open.

    Args:
        model: a quantized one is written as the floats that its codes stand for.
        folder: if anything goes wrong, it stays as it was.
        dtype: of a model's matrices. By default, its own `dtype`.
        overwrite: lets it replace what `save` wrote there before. Nothing else is ever replaced.
    """
    if not isinstance(model, Model | Lora):
        raise ModelError(f"save takes a Model or a Lora, not {type(model).__name__}")
    if isinstance(model, Lora) and dtype is not None:
        raise ModelError("an adapter is saved in the type that it has; leave out dtype")
    with new_export(Path(folder).expanduser(), overwrite=overwrite, option="overwrite=True") as new_folder:
        if isinstance(model, Model):
            write_model(model, new_folder, dtype)
        else:
            write_lora(model, new_folder)


def write_lora(lora: Lora, folder: Path) -> None:
    settings, tensors = as_peft(lora)
    tensors = {name: _cast_finite(name, tensor, tensor.dtype) for name, tensor in tensors.items()}
    (folder / ADAPTER_CONFIG).write_bytes(as_json(settings))
    write_tensors(tensors, folder / ADAPTER_WEIGHTS, like=folder / ADAPTER_CONFIG)


def write_model(model: Model, folder: Path, dtype: DTypeLike | None) -> None:
    info = CheckpointInfo.open(model)
    files = with_tower_settings(files_of(model))
    raw = files.read_json("config.json")
    weights = MemoryWeights(model)
    float_type = info.choose_dtype(dtype)
    for file in files.file_names():
        (folder / file).write_bytes(shareable_copy(files, file))
    config = _config_to_save(raw, float_type, tied=model.config.tied_head, has_tower=files.tower is not None)
    (folder / "config.json").write_bytes(as_json(config))

    groups = _group_into_files(list(stored_specs(model.config)), np.dtype(float_type).itemsize)
    weight_map = dict[str, str]()
    total = 0
    for number, group in enumerate(groups, 1):
        file = f"model-{number:05}-of-{len(groups):05}.safetensors" if len(groups) > 1 else "model.safetensors"
        tensors = {
            name: _cast_finite(name, tensor, "float32" if spec.is_float32 else float_type)
            for spec in group
            for name, tensor in tensors_of(info.family, model.config, spec, stored_floats(weights, spec))
        }
        if files.tower:
            module = TOWER_FAMILIES[raw["model_type"]].language_module
            tensors = {re.sub(r"^model\b", module, name): tensor for name, tensor in tensors.items()}
            tensors |= files.tower.arrays() if number == 1 else {}
        write_tensors(tensors, folder / file, like=folder / "config.json")
        weight_map |= dict.fromkeys(tensors, file)
        total += sum(tensor.nbytes for tensor in tensors.values())
    if len(groups) > 1:
        (folder / INDEX).write_bytes(as_json({"metadata": {"total_size": total}, "weight_map": weight_map}))


def _config_to_save(raw: Mapping[str, Any], dtype: str, *, tied: bool, has_tower: bool) -> dict[str, Any]:
    """Of a multimodal model whose tower is not read, the config describes only the language model."""
    settings = dict(raw)
    nested = raw.get("text_config")
    if nested and has_tower:
        settings["text_config"] = _config_to_save(nested, dtype, tied=tied, has_tower=False)
        settings.pop("audio_config", None)  # no audio tower is saved
    elif nested:
        token_ids = {key: value for key, value in text_settings(raw).items() if key[3:] == "_token_id"}
        names = [name.replace("ForConditionalGeneration", "ForCausalLM") for name in raw.get("architectures") or ()]
        names = ["Ministral3ForCausalLM"] if nested.get("model_type") == "ministral3" else names
        names = nested.get("architectures") or names
        settings = {"model_type": f"{raw['model_type']}_text", **nested, **token_ids, "architectures": names}
    if settings.get("model_type") == "kimi_k2":  # transformers knows it only by this name
        settings["model_type"] = "deepseek_v3"
    if settings.get("num_nextn_predict_layers"):  # no MTP head is saved
        settings["num_nextn_predict_layers"] = 0
    kept = {key: value for key, value in settings.items() if key not in _OUTDATED_SETTINGS}
    return without_paths(kept) | {"dtype": dtype, "tie_word_embeddings": tied}


def _group_into_files(wanted: list[WeightSpec], item_bytes: int) -> list[list[WeightSpec]]:
    """Groups the specs in order, into files of at most `_FILE_BYTES`. A larger weight gets a file of its own."""
    groups: list[list[WeightSpec]] = []
    bytes_left = 0
    for spec in wanted:
        if (size := math.prod(spec.shape) * item_bytes) > bytes_left:
            groups.append([])
            bytes_left = _FILE_BYTES
        groups[-1].append(spec)
        bytes_left -= size
    return groups


def _cast_finite(name: str, tensor: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Casts the tensor to `dtype`. Raises if it holds NaN or infinity, or if the cast overflows. Integers stay."""
    if np.issubdtype(tensor.dtype, np.integer):
        return tensor
    if not np.isfinite(tensor).all():
        raise ModelError(f"{name} holds NaN or infinity, so nothing was saved")
    with np.errstate(over="ignore"):
        cast = tensor.astype(dtype)
    if not np.isfinite(cast).all():
        largest = np.abs(tensor).max()
        raise ModelError(
            f"{name} holds {float(largest):g}, which is past the range of {cast.dtype}; choose another dtype"
        )
    return cast
