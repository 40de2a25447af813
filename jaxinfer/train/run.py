"""Runs a training from a file of examples: first the teacher, and then the trainer."""

import contextlib
import gc
import logging
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import jax

from jaxinfer.errors import RequestError
from jaxinfer.host import format_bytes
from jaxinfer.hub import full_name, revision_of
from jaxinfer.inputs.data_file import DataFile, all_rows
from jaxinfer.loading.destination import Kind, new_checkpoint
from jaxinfer.loading.provenance import public_name
from jaxinfer.progress import Progress, Stages, stage
from jaxinfer.text.tokenizer import require_tokenizer
from jaxinfer.train.examples import Example, read_examples, rows_digest, shuffled
from jaxinfer.train.memory import check_memory
from jaxinfer.train.objective import Objective
from jaxinfer.train.options import Training, count_held_out, with_defaults
from jaxinfer.train.resume import ResumeFolder
from jaxinfer.train.teacher import Teacher, TeacherOutput, TeacherOutputStore
from jaxinfer.train.trainer import train
from jaxinfer.version import __version__

logger = logging.getLogger(__name__)

C = TypeVar("C", bound=Objective[TeacherOutput])

_TEACHER_FRACTION = 1 / 3  # of a time budget, at most
_DISK_BYTES_PER_WEIGHT = 28  # two checkpoints, and the result
_INDEX_BYTES_PER_TOKEN = 10


@dataclass(frozen=True)
class TrainingPlan(Generic[C]):
    """What `run_training` needs to know of one kind of training: its teacher, objective and defaults."""

    teacher: Teacher
    make_objective: Callable[[Sequence[TeacherOutput], Training], C]
    settings: Mapping[str, Any]  # whatever else decides the result
    trained_weights: int
    learning_rate: float
    rows_per_device: int
    bytes_per_token: int = 0  # of a step's activations
    prompts_only: bool = False  # then each example has a row to itself
    kind: Kind = "checkpoint"  # of the result


class TrainingResult(NamedTuple, Generic[C]):
    """The trained parameters, their record, and the folder to write them in."""

    folder: Path  # to write the result in
    objective: C
    params: Any
    record: dict[str, Any]


@contextlib.contextmanager
def run_training(
    plan: TrainingPlan[C],
    data: str | PathLike[str],
    out: str | PathLike[str],
    options: Training | None,
    overwrite: bool,
    progress: Stages | None,
) -> Iterator[TrainingResult[C]]:
    """Trains, and yields a folder that then becomes `out`. If it is interrupted, the same call resumes."""
    teacher = plan.teacher
    context = teacher.info.config.context_length
    options = with_defaults(options, plan.learning_rate, plan.rows_per_device, context)
    target = Path(out).expanduser()
    tokenizer = require_tokenizer(teacher.info.source)
    file = DataFile.of(data)
    rows = all_rows(file.rows(as_prompts=plan.prompts_only), file)
    examples, width = read_examples(rows, str(file), tokenizer, options, context, prompts_only=plan.prompts_only)
    options = replace(options, width=width)
    held_out_count = count_held_out(options, len(examples))
    examples = shuffled(examples, options.seed)
    _check_disk_and_memory(plan, options, held_out_count)
    if target.resolve() == teacher.info.source.location.resolve():
        raise RequestError(f"{target} is the teacher, which is never replaced; choose another --out")

    teacher_settings = {
        "teacher": full_name(teacher.info.source),
        "teacher_revision": revision_of(teacher.info.source),
        "teacher_quant": teacher.quant,
        "taps": teacher.taps,
        "width": options.width,
        "reply_tokens": options.reply_tokens,
        "seed": options.seed,
        "data_digest": rows_digest(rows),
    }
    names = "minutes", "steps", "epochs", "learning_rate", "batch", "disk_gb"
    run_settings = {name: getattr(options, name) for name in names}
    training_settings = {**plan.settings, **run_settings, "held_out": held_out_count}
    resume_folder = ResumeFolder(target)
    with new_checkpoint(target, overwrite=overwrite, kind=plan.kind, source=teacher.info.source) as folder:
        resume_folder.open(teacher_settings, training_settings, overwrite=overwrite)
        outputs = TeacherOutputStore(resume_folder.teacher_outputs, teacher.state_size, options.disk_gb * 1e9)
        _run_teacher(plan, examples, held_out_count, outputs, options, stage(progress, "Teaching"))
        all_outputs = outputs.read()
        logger.info("Training on %d examples; %d more are held out", len(all_outputs) - held_out_count, held_out_count)
        objective = plan.make_objective(all_outputs[held_out_count:], options)
        seconds = options.seconds - min(outputs.seconds, options.seconds / 2)  # outputs may be from a longer run
        data_sets = all_outputs[held_out_count:], all_outputs[:held_out_count]
        params, record = train(objective, *data_sets, options, seconds, resume_folder, stage(progress, "Training"))
        full_record = {
            **teacher_settings,
            **training_settings,
            "teacher": public_name(teacher.info.source),
            "data": Path(data).name,
            "examples": record["examples"],
            "held_out_examples": held_out_count,
            "tokens": record["tokens"],
            "steps": record["steps"],
            "held_out": record["held_out"],
            "minutes": round((outputs.seconds + record["seconds"]) / 60, 1),
            "teacher_minutes": round(outputs.seconds / 60, 1),
            "teacher_route": teacher.route_name,
            "devices": options.devices,
            "jaxinfer": __version__,
            "jax": jax.__version__,
        }
        yield TrainingResult(folder, objective, params, full_record)
    resume_folder.clear()


def _check_disk_and_memory(plan: TrainingPlan[C], options: Training, held: int) -> None:
    if (needed := (held + 1) * _largest_output_bytes(plan, options)) > options.disk_gb * 1e9:
        raise RequestError(f"even {held + 1} examples may take {format_bytes(needed)}; raise --disk-gb")
    check_memory(options, plan.trained_weights, plan.bytes_per_token)


def _largest_output_bytes(plan: TrainingPlan[C], options: Training) -> int:
    return options.width * (2 * plan.teacher.state_size + _INDEX_BYTES_PER_TOKEN)


def _run_teacher(
    plan: TrainingPlan[C],
    examples: Sequence[Example],
    held: int,
    outputs: TeacherOutputStore,
    options: Training,
    progress: Progress,
) -> None:
    """Runs the teacher until the examples, the disk or its time run out, or there are outputs enough for every step."""
    spare_bytes = shutil.disk_usage(outputs.folder).free + outputs.bytes - plan.trained_weights * _DISK_BYTES_PER_WEIGHT
    if spare_bytes < options.disk_gb * 1e9:
        logger.warning("The disk has room for only %s of the teacher's outputs", format_bytes(max(spare_bytes, 0)))
    max_bytes = max(1, min(options.disk_gb * 1e9, spare_bytes))

    def share_done() -> float:
        rows = len(outputs) - held if plan.prompts_only else outputs.tokens_from(held) / options.width
        return max(
            len(outputs) / len(examples),
            (outputs.bytes + _largest_output_bytes(plan, options)) / max_bytes,
            outputs.seconds / (_TEACHER_FRACTION * options.seconds),
            rows / (options.steps * options.batch) if options.steps and options.batch else 0,
        )

    def is_enough() -> bool:
        return len(outputs) > held and share_done() >= 1

    if is_enough():
        return
    started = time.monotonic() - outputs.seconds
    new_outputs = plan.teacher.label(examples[len(outputs) :], options.width, options.reply_tokens)
    with contextlib.closing(new_outputs):
        for output in new_outputs:
            outputs.add(output, time.monotonic() - started)
            if is_enough():
                break
            progress(len(outputs), max(round(len(outputs) / share_done()), held + 1))
    progress(len(outputs), len(outputs))
    gc.collect()  # frees the teacher's memory
