"""Distilling a model that stands alone from a larger one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.defaults import DEFAULT_HARD_SHARE, DEFAULT_LABEL_TEMPERATURE
from jaxinfer.errors import ModelError, RequestError, check_count
from jaxinfer.hub import full_name, open_source
from jaxinfer.loading.checkpoint import weight_name, write_checkpoint
from jaxinfer.loading.checkpoint_info import CheckpointInfo
from jaxinfer.loading.draft import first_difference
from jaxinfer.loading.joining import join
from jaxinfer.loading.provenance import public_name, remember_source, source_record
from jaxinfer.models.families import read_family, text_settings
from jaxinfer.models.mixers.attention import Attention
from jaxinfer.models.weight_spec import WeightSpec
from jaxinfer.models.weights import count_weights, specs
from jaxinfer.progress import Stages
from jaxinfer.text.tokenizer import require_tokenizer
from jaxinfer.train.distillation import DistillationObjective, bytes_per_token, default_rows
from jaxinfer.train.options import Training, check_positive
from jaxinfer.train.run import TrainingPlan, run_training
from jaxinfer.train.teacher import Teacher

_LISTS_BY_LAYER = ("layer_types", "layers_block_type", "mlp_layer_types", "attn_type_list")
_LAYER_TYPES = {"taps": "conv", "pages": "full_attention", "rings": "sliding_attention", "states": "linear_attention"}


def distill_student(
    teacher: str | PathLike[str],
    data: str | PathLike[str],
    out: str | PathLike[str],
    *,
    student: str | PathLike[str] | None = None,
    layers: int | Sequence[int] | None = None,
    temperature: float = DEFAULT_LABEL_TEMPERATURE,
    hard_share: float = DEFAULT_HARD_SHARE,
    teacher_quant: str | None = None,
    training: Training | None = None,
    overwrite: bool = False,
    route: str = "auto",
    progress: Stages | None = None,
) -> dict[str, Any]:
    """Trains a model that `load` and `LLM` take, also as a draft model. Returns the record of how it was made.

    Args:
        teacher: a Hugging Face repository or a folder.
        data: a file of text, conversations or prompts. The teacher writes any replies that the file lacks.
        out: the folder to write. If the call is interrupted, the same call goes on from its last checkpoint.
        student: the model to start from, with the same tokenizer. By default, the teacher.
        layers: which of the student's layers to keep: a list of indices, or how many, evenly spread.
        temperature: softens both models' distributions.
        hard_share: the share of the loss that is cross-entropy with the text's own tokens.

    The other arguments are as in `distill_drafter`.
    """
    if student is None and layers is None:
        raise RequestError("give a smaller model to start from with --student, or the layers to keep with --layers")
    check_positive("temperature", temperature)
    if not (isinstance(hard_share, Real) and 0 <= hard_share <= 1):
        raise RequestError(f"hard_share must be from 0 to 1, not {hard_share!r}")
    teacher_info = CheckpointInfo.read(open_source(teacher))
    student_info = teacher_info if student is None else CheckpointInfo.read(open_source(student))
    _check_pair(teacher_info, student_info)
    kept = _kept_layers(layers, len(student_info.config.blocks))
    config = read_family(raw := _with_layers(student_info, kept))[1]

    plan = TrainingPlan(
        Teacher(teacher_info, teacher_quant, route, (len(teacher_info.config.blocks),)),
        lambda _, options: StudentObjective(student_info, kept, teacher_info, options.width, temperature, hard_share),
        {
            "student": full_name(student_info.source),
            "layers": kept,
            "temperature": temperature,
            "hard_share": hard_share,
        },
        trained_weights=count_weights(config),
        learning_rate=5e-4,
        rows_per_device=default_rows(),
        bytes_per_token=bytes_per_token(config),
    )
    with run_training(plan, data, out, training, overwrite, progress) as (folder, objective, params, record):
        record["student"] = public_name(student_info.source)
        checkpoint_record = {
            **source_record(student_info.source),
            "dtype": objective.dtype,
            "method": "distill",
            "training": record,
        }
        # The teacher's files are copied, as the student has learned the teacher's chat template.
        write_checkpoint(folder, teacher_info.source, objective.export(params), checkpoint_record, raw)
        remember_source(folder, student_info.source)
    return checkpoint_record


class StudentObjective(DistillationObjective):
    """Trains all the weights of a student model, which starts from some layers of another."""

    def __init__(
        self,
        start: CheckpointInfo,
        kept: Sequence[int],
        teacher: CheckpointInfo,
        width: int,
        temperature: float,
        hard_share: float,
    ) -> None:
        self._stored = start.storage.open()
        self._kept = kept
        self.dtype = start.choose_dtype(None)
        config = replace(self._stored.config, blocks=tuple(start.config.blocks[layer] for layer in kept))
        super().__init__(config, teacher, width, temperature, hard_share)

    def first_params(self) -> dict[str, Array]:
        def read(spec: WeightSpec) -> Array:
            original = spec if spec.layer is None else spec._replace(layer=self._kept[spec.layer])
            return jnp.array(join(self._stored.pieces(original), spec, None, "float32"))

        return {weight_name(spec): read(spec) for spec in specs(self.config)}

    def weight(self, spec: WeightSpec, params: Any, fixed: Any) -> Array:
        return params[weight_name(spec)]

    def final_weight(self, spec: WeightSpec, params: Any, fixed: Any) -> Array:
        bits = jnp.finfo("float32" if spec.is_float32 else self.dtype)
        return jax.lax.reduce_precision(params[weight_name(spec)], bits.nexp, bits.nmant)

    def export(self, params: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        types = {weight_name(spec): "float32" if spec.is_float32 else self.dtype for spec in specs(self.config)}
        return {name: params[name].astype(dtype) for name, dtype in types.items()}


def _check_pair(teacher: CheckpointInfo, student: CheckpointInfo) -> None:
    name = student.source.name
    if student.storage.format:
        raise ModelError(f"{name} is {student.storage.format.name}; a student starts from unquantized weights")
    if difference := first_difference(require_tokenizer(student.source), require_tokenizer(teacher.source)):
        raise ModelError(f"{name} cannot learn from {teacher.source.name}, as their tokenizers differ ({difference})")
    if (count := min(require_tokenizer(teacher.source).size, teacher.config.vocab_size)) > student.config.vocab_size:
        raise ModelError(f"{teacher.source.name} has {count} tokens, and {name} only {student.config.vocab_size}")


def _kept_layers(layers: int | Sequence[int] | None, count: int) -> list[int]:
    """The indices of the layers to keep.

    A count is spread evenly, and includes the first and the last layer, which a model misses most.
    """
    if not isinstance(layers, Sequence):
        check_count("layers", count if layers is None else layers, 1, count)
        return np.linspace(0, count - 1, layers or count).round().astype(int).tolist()
    for layer in layers:
        check_count("a layer's index", layer, 0, count - 1)
    if not layers or list(layers) != sorted(set(layers)):
        raise RequestError(f"layers must be in rising order, and each there once, not {list(layers)}")
    return list(layers)


def _with_layers(model: CheckpointInfo, kept: Sequence[int]) -> dict[str, Any]:
    """The config.json of the model with only the `kept` layers. A rule over layer indices becomes an explicit list."""
    all_blocks = model.config.blocks
    blocks = tuple(model.config.blocks[layer] for layer in kept)
    if len(kept) == len(all_blocks):
        return dict(model.raw)
    if all_blocks[-1].input_size or all_blocks[-1].mixer.shares_cache:
        raise ModelError(f"the layers of {model.source.name} share embeddings or keys, so none can be left out")
    settings = text_settings(model.raw)
    changes = dict[str, Any]({"n_layer" if "n_layer" in settings else "num_hidden_layers": len(kept)})
    if settings["model_type"] == "smollm3":
        mixers = [block.mixer for block in blocks if isinstance(block.mixer, Attention)]
        changes["no_rope_layers"] = [int(any(mixer.rope.frequencies)) for mixer in mixers]
    if by_layer := {int(layer): values for layer, values in (settings.get("per_layer_config") or {}).items()}:
        changes["per_layer_config"] = {
            str(index): by_layer[layer] for index, layer in enumerate(kept) if layer in by_layer
        }
    changes |= {key: [settings[key][layer] for layer in kept] for key in _LISTS_BY_LAYER if settings.get(key)}
    if model.config.ngrams:
        changes["ple_layer_ids"] = [index + 1 for index, block in enumerate(blocks) if block.ngrams]
    dense = [index for index, block in enumerate(blocks) if not block.experts]
    if pattern := settings.get("hybrid_override_pattern"):
        changes["hybrid_override_pattern"] = "".join(pattern[layer] for layer in kept)
    elif not changes.keys() & {"layer_types", "layers_block_type"} and len({block.mixer for block in all_blocks}) > 1:
        changes["layer_types"] = [_LAYER_TYPES[block.mixer.pool_layout("float32").kind] for block in blocks]
    changes |= {key: len(dense) for key in ("first_k_dense_replace", "num_dense_layers") if key in settings}
    if settings["model_type"].startswith("qwen") and len({block.experts for block in all_blocks}) > 1:
        changes |= {"decoder_sparse_step": 1, "mlp_only_layers": dense}
    text_config = model.raw.get("text_config")
    raw = {**model.raw, **({"text_config": text_config | changes} if text_config else changes)}
    if read_family(raw)[1].blocks != blocks:
        raise ModelError(f"config.json of {model.source.name} has no way to describe the layers {list(kept)} alone")
    return raw
