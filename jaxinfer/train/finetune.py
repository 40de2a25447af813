"""Supervised fine-tuning, from a file of conversations to PEFT's or transformers' files."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import jax

from jaxinfer.defaults import DEFAULT_EPOCHS, DEFAULT_LORA_RANK
from jaxinfer.errors import ModelError, RequestError
from jaxinfer.hub import full_name, open_source, revision_of
from jaxinfer.inputs.data_file import DataFile, all_rows
from jaxinfer.loading.checkpoint import as_json
from jaxinfer.loading.checkpoint_info import CheckpointInfo
from jaxinfer.loading.destination import check_orbax_can_write, new_export
from jaxinfer.loading.export import write_lora, write_model
from jaxinfer.loading.memory_weights import copy_files, with_tower
from jaxinfer.loading.model import read_model
from jaxinfer.loading.peft import new_lora
from jaxinfer.loading.provenance import public_name
from jaxinfer.models.config import Config
from jaxinfer.models.model import Model
from jaxinfer.models.weights import count_weights
from jaxinfer.progress import Stages, stage
from jaxinfer.text.tokenizer import require_tokenizer
from jaxinfer.train.chats import read_chats
from jaxinfer.train.distillation import default_rows
from jaxinfer.train.examples import rows_digest, shuffled
from jaxinfer.train.memory import check_memory, spare_memory
from jaxinfer.train.objective import compute_dtype
from jaxinfer.train.options import Training, count_held_out, with_defaults
from jaxinfer.train.resume import ResumeFolder
from jaxinfer.train.supervised import SupervisedObjective
from jaxinfer.train.trainer import train
from jaxinfer.version import __version__

RECORD = "finetune.json"

_LORA_LEARNING_RATE = 2e-4
_FULL_LEARNING_RATE = 2e-5


def finetune(
    model: str | PathLike[str],
    data: str | PathLike[str],
    out: str | PathLike[str],
    *,
    full: bool = False,
    quant: str | None = None,
    rank: int | None = None,
    alpha: float | None = None,
    targets: Sequence[str] | None = None,
    chat_template: str | None = None,
    training: Training | None = None,
    overwrite: bool = False,
    progress: Stages | None = None,
) -> dict[str, Any]:
    """Trains a model on the assistant's turns in a data file. Returns the record of how the result was made.

    Args:
        model: a Hugging Face repository, a folder or a GGUF file.
        data: a file of conversations, of prompts with replies, or of text.
        out: the folder to write. If the call is interrupted, the same call goes on from its last checkpoint.
        full: trains all the weights, and writes transformers' files. By default it trains a LoRA, and writes PEFT's.
        quant: rounds the base of a LoRA as it is read, to save memory.
        rank: as in `new_lora`, like `alpha` and `targets`.
        chat_template: Jinja text, for a model whose own chat template is missing or wrong.
        training: the budget and the settings. By default, three epochs.
        overwrite: replaces an earlier result, or an unfinished training with other settings.
        progress: called with the name of a stage, the work done in it, and its total.
    """
    lora_settings = {"quant": quant, "rank": rank, "alpha": alpha, "targets": targets}
    if full and (given := [name for name, value in lora_settings.items() if value is not None]):
        raise RequestError(f"{given[0]} is for a LoRA, and does not apply when all the weights are trained")
    info = CheckpointInfo.read(source := open_source(model))
    target = Path(out).expanduser()
    check_orbax_can_write(target.resolve())  # the unfinished training lies beside it
    if target.resolve() == source.location.resolve():
        raise RequestError(f"{target} is the model, which is never replaced; choose another --out")
    if full and info.storage.format:
        raise ModelError(
            f"{source.name} is {info.storage.format.name}; train a LoRA, or start from unquantized weights"
        )
    context = info.config.context_length
    options = with_defaults(training, _FULL_LEARNING_RATE if full else _LORA_LEARNING_RATE, default_rows(), context)
    if not (options.minutes or options.steps or options.epochs):
        options = replace(options, epochs=DEFAULT_EPOCHS)

    tokenizer = require_tokenizer(source, chat_template)
    file = DataFile.of(data)
    rows = all_rows(file.rows(as_prompts=False), file)
    chats, width = read_chats(rows, str(file), tokenizer, options.width, context)
    options = replace(options, width=width)
    chats = shuffled(chats, options.seed)
    held_out_count = count_held_out(options, len(chats))
    if full:
        check_memory(options, count_weights(info.config), _bytes_per_token(info.config, remat=True))

    settings = {
        "model": full_name(source),
        "model_revision": revision_of(source),
        "full": full,
        **lora_settings,
        **{name: getattr(options, name) for name in ("minutes", "steps", "epochs", "learning_rate", "batch", "width")},
        "seed": options.seed,
        "held_out_examples": held_out_count,
        "data_digest": rows_digest(rows, chat_template or ""),
    }
    resume_folder = ResumeFolder(target)
    with new_export(target, overwrite=overwrite, option="--overwrite") as folder:
        dtype = "float32" if full else compute_dtype()
        base = read_model(info, tokenizer, quant, dtype, None, "xla", stage(progress, "Loading weights"))
        files = with_tower(copy_files(source), source) if full else copy_files(source)
        objective = _objective(replace(base, files=files), options, full, rank, alpha, targets)
        del base
        resume_folder.open({}, settings, overwrite=overwrite)
        data_sets = chats[held_out_count:], chats[:held_out_count]
        trained, record = train(
            objective, *data_sets, options, options.seconds, resume_folder, stage(progress, "Training")
        )
        if full:
            write_model(jax.device_put(trained["model"]), folder, info.choose_dtype(None))
        else:
            write_lora(trained["lora"], folder)
        if chat_template:
            (folder / "chat_template.jinja").write_text(chat_template, "utf-8")
        record = {
            **settings,
            "model": public_name(source),
            "data": Path(data).name,
            "minutes": round(record.pop("seconds") / 60, 1),
            **record,
            "route": "xla",
            "devices": options.devices,
            "jaxinfer": __version__,
            "jax": jax.__version__,
        }
        (folder / RECORD).write_bytes(as_json({"version": 1, **record}))
    resume_folder.clear()
    return record


def _objective(
    model: Model, options: Training, full: bool, rank: int | None, alpha: float | None, targets: Sequence[str] | None
) -> SupervisedObjective:
    config = model.config
    lora = None
    if not full:
        key = jax.random.key(options.seed)
        lora = new_lora(model, key, rank=DEFAULT_LORA_RANK if rank is None else rank, alpha=alpha, targets=targets)
    trained_weights = sum(leaf.size for leaf in jax.tree.leaves(lora or model))
    if lora:
        check_memory(options, trained_weights, _bytes_per_token(config, remat=True))
    # A step without remat is faster. But it keeps each quantized matrix as floats, and each expert's rows.
    has_room = spare_memory(options, trained_weights, 2 * _bytes_per_token(config, remat=False)) > 0
    remat = bool(model.quant or config.experts) or not has_room
    return SupervisedObjective(model, lora, options.width, remat=remat)


def _bytes_per_token(config: Config, *, remat: bool) -> int:
    """Estimates what the backward pass keeps: a few dozen states for each layer, or with remat for one layer."""
    layers = len(config.blocks)
    return 4 * config.state_size * (layers + 48 if remat else 48 * layers)
