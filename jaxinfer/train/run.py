"""From a file of examples to trained parameters: first the teacher's lessons, and then the loop."""

import contextlib
import functools
import gc
import hashlib
import logging
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import jax

from jaxinfer.errors import ModelError, RequestError
from jaxinfer.host import format_bytes
from jaxinfer.inputs.files import read_text
from jaxinfer.loading.destination import Kind, new_checkpoint
from jaxinfer.loading.model import Progress
from jaxinfer.loading.provenance import public_name
from jaxinfer.loading.source import full_name, revision_of
from jaxinfer.loading.tokenizer import require_tokenizer
from jaxinfer.ops.memory import free_memory
from jaxinfer.train.course import Course
from jaxinfer.train.examples import Example, read_examples, shuffled
from jaxinfer.train.lessons import Lesson, Lessons
from jaxinfer.train.loop import train
from jaxinfer.train.options import Training
from jaxinfer.train.teacher import Teacher
from jaxinfer.train.workshop import Workshop
from jaxinfer.version import __version__

logger = logging.getLogger(__name__)

C = TypeVar("C", bound=Course)
Stages = Callable[[str, int, int], None]  # a stage's name, the work done in it, and its total

_TEACHERS_SHARE = 1 / 3  # of a time budget, at most
_BYTES_PER_WEIGHT = 20  # its value, its gradient, Adam's two moments, and an update
_DISK_BYTES_PER_WEIGHT = 28  # two checkpoints, and the result
_INDEX_BYTES_PER_TOKEN = 10


@dataclass(frozen=True)
class Plan(Generic[C]):
    teacher: Teacher
    make_course: Callable[[Sequence[Lesson], Training], C]
    settings: Mapping[str, Any]  # whatever else decides the result
    trained_weights: int
    learning_rate: float
    rows: int  # for each device
    bytes_per_token: int = 0  # of a step's activations
    prompts_only: bool = False  # then each has a row to itself
    kind: Kind = "checkpoint"  # of the result


class Trained(NamedTuple, Generic[C]):
    folder: Path  # to write the result in
    course: C
    params: Any
    record: dict[str, Any]


@contextlib.contextmanager
def run_training(
    plan: Plan[C],
    data: str | PathLike[str],
    out: str | PathLike[str],
    options: Training | None,
    overwrite: bool,
    progress: Stages | None,
) -> Iterator[Trained[C]]:
    """What the caller writes becomes `out`. Until then the work stays beside it, and the same call goes on with it."""
    options, teacher, target = _completed(plan, options), plan.teacher, Path(out).expanduser()
    tokenizer = require_tokenizer(teacher.blueprint.source)
    text = read_text(path := Path(data).expanduser())
    examples = read_examples(text, path, tokenizer, options.width, prompts_only=plan.prompts_only)
    examples, held = shuffled(examples, options.seed), max(1, min(options.held_out, len(examples) // 5))
    _check_room(plan, options, held)
    if target.resolve() == teacher.blueprint.source.folder.resolve():
        raise RequestError(f"{target} is the teacher, which is never replaced; choose another --out")

    def stage(name: str) -> Progress:
        return functools.partial(progress or (lambda *_: None), name)

    of_lessons = {
        "teacher": full_name(teacher.blueprint.source),
        "teacher_revision": revision_of(teacher.blueprint.source),
        "teacher_quant": teacher.quant,
        "taps": teacher.taps,
        "width": options.width,
        "reply_tokens": options.reply_tokens,
        "seed": options.seed,
        "data_digest": hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16],  # a template may hold the date
    }
    own = {name: getattr(options, name) for name in ("minutes", "steps", "learning_rate", "batch", "disk_gb")}
    of_training = {**plan.settings, **own, "held_out": held}
    workshop = Workshop(target)
    with new_checkpoint(target, overwrite=overwrite, kind=plan.kind, source=teacher.blueprint.source) as folder:
        workshop.open(of_lessons, of_training, overwrite=overwrite)
        lessons = Lessons(workshop.lessons, teacher.state_size, options.disk_gb * 1e9)
        _teach(plan, examples, held, lessons, options, stage("Teaching"))
        taught = lessons.read()
        logger.info("Training on %d examples; %d more are held out", len(taught) - held, held)
        course = plan.make_course(taught[held:], options)
        seconds = options.seconds - min(lessons.seconds, options.seconds / 2)  # they may come from a longer run
        params, record = train(course, taught[held:], taught[:held], options, seconds, workshop, stage("Training"))
        made = {
            **of_lessons,
            **of_training,
            "teacher": public_name(teacher.blueprint.source),
            "data": Path(data).name,
            "examples": record["examples"],
            "held_out_examples": held,
            "tokens": record["tokens"],
            "steps": record["steps"],
            "held_out": record["held_out"],
            "minutes": round((lessons.seconds + record["seconds"]) / 60, 1),
            "teacher_minutes": round(lessons.seconds / 60, 1),
            "teacher_route": teacher.route_name,
            "devices": options.devices,
            "jaxinfer": __version__,
            "jax": jax.__version__,
        }
        yield Trained(folder, course, params, made)
    workshop.clear()


def _completed(plan: Plan[C], options: Training | None) -> Training:
    if not isinstance(options, Training | None):
        raise RequestError(f"training must be a jaxinfer.Training, not {options!r:.80}")
    options = options or Training()
    return replace(
        options,
        learning_rate=options.learning_rate or plan.learning_rate,
        batch=options.batch or plan.rows * options.devices,
        width=min(options.width, plan.teacher.blueprint.config.context_length),
    )


def _check_room(plan: Plan[C], options: Training, held: int) -> None:
    if (needed := (held + 1) * _largest_lesson(plan, options)) > options.disk_gb * 1e9:
        raise RequestError(
            f"{held} held-out examples and one to learn may take {format_bytes(needed)}; raise --disk-gb"
        )
    tokens = (options.batch or 1) // options.devices * options.width
    for_weights, for_rows = plan.trained_weights * _BYTES_PER_WEIGHT, tokens * plan.bytes_per_token
    if for_weights + for_rows > (free := free_memory(options.mesh.local_devices if options.mesh else ())):
        advice = "train a smaller model" if for_weights > free else "lower --batch or --width"
        raise ModelError(
            f"each device needs {format_bytes(for_weights)} to train {plan.trained_weights:,} weights, and about "
            f"{format_bytes(for_rows)} for its rows, and {format_bytes(free)} are free; {advice}"
        )


def _largest_lesson(plan: Plan[C], options: Training) -> int:
    return options.width * (2 * plan.teacher.state_size + _INDEX_BYTES_PER_TOKEN)


def _teach(
    plan: Plan[C], examples: Sequence[Example], held: int, lessons: Lessons, options: Training, progress: Progress
) -> None:
    """Until the examples, the disk or the teacher's time run out, or the steps would use no more."""

    spare = shutil.disk_usage(lessons.folder).free + lessons.bytes - plan.trained_weights * _DISK_BYTES_PER_WEIGHT
    if spare < options.disk_gb * 1e9:
        logger.warning("The disk has room for only %s of lessons", format_bytes(max(spare, 0)))
    room = max(1, min(options.disk_gb * 1e9, spare))

    def share_done() -> float:
        rows = len(lessons) - held if plan.prompts_only else lessons.tokens_from(held) / options.width
        return max(
            len(lessons) / len(examples),
            (lessons.bytes + _largest_lesson(plan, options)) / room,
            lessons.seconds / (_TEACHERS_SHARE * options.seconds),
            rows / (options.steps * options.batch) if options.steps and options.batch else 0,
        )

    def is_enough() -> bool:
        return len(lessons) > held and share_done() >= 1

    if is_enough():
        return
    started = time.monotonic() - lessons.seconds
    with contextlib.closing(
        plan.teacher.teach(examples[len(lessons) :], options.width, options.reply_tokens)
    ) as taught:
        for lesson in taught:
            lessons.add(lesson, time.monotonic() - started)
            if is_enough():
                break
            progress(len(lessons), max(round(len(lessons) / share_done()), held + 1))
    progress(len(lessons), len(lessons))
    gc.collect()  # the teacher's memory
