"""`jaxinfer distill`."""

import shlex
from pathlib import Path
from typing import Any

import click

from jaxinfer.cli.options import (
    INPUT_FILE,
    SectionedCommand,
    field_option,
    gather,
    model_option,
    route_option,
    single_option,
)
from jaxinfer.cli.startup import configure_process, note
from jaxinfer.cli.training import as_folder, as_training, echo_held_out, training_options, training_stages
from jaxinfer.defaults import DEFAULT_DRAFTER_LAYERS, DEFAULT_GUESSES, DEFAULT_HARD_SHARE, DEFAULT_LABEL_TEMPERATURE
from jaxinfer.quant.formats import QUANTS

_common_options = gather(
    "common",
    data=single_option("--data", type=INPUT_FILE, required=True, help="A data file of examples."),
    out=click.option(
        "--out", type=click.Path(path_type=Path), help="The folder to write. By default, one in checkpoints/."
    ),
    teacher_quant=click.option("--teacher-quant", type=click.Choice(QUANTS), help="Quantize the teacher, for speed."),
    overwrite=click.option("--overwrite", is_flag=True, help="Replace a checkpoint, or an unfinished training."),
    route=route_option,
)


def _parse_layers(context: click.Context, option: click.Parameter, value: str | None) -> int | list[int] | None:
    if value is None:
        return None
    numbers = [click.INT(number, option, context) for number in value.rstrip(",").split(",")]
    return numbers if "," in value else numbers[0]


@click.group()
def distill() -> None:
    """Train a drafter or a smaller model on a model's predictions. Run a command again to resume it."""


@distill.command(cls=SectionedCommand)
@field_option("data")
@model_option
@_common_options
@click.option("--guesses", default=DEFAULT_GUESSES, help="The tokens that one pass proposes.")
@click.option("--layers", default=DEFAULT_DRAFTER_LAYERS, help="The drafter's number of layers.")
@training_options
def drafter(model: str, guesses: int, layers: int, common: dict[str, Any], training: dict[str, Any]) -> None:
    """Train a one-pass drafter for --draft, on the model's replies to the prompts of --data."""
    settings = _prepare(model, "drafter", common, training)
    from jaxinfer.train.drafter import distill_drafter

    with training_stages() as progress:
        record = distill_drafter(model, guesses=guesses, layers=layers, progress=progress, **settings)
    echo_held_out(f"{settings['out']}: a drafter of {guesses} tokens", record)
    note(f"To use it: jaxinfer chat -m {shlex.quote(model)} --draft {as_folder(settings['out'])}")


@distill.command(cls=SectionedCommand)
@field_option("data")
@model_option
@_common_options
@click.option("--student", "start", metavar="NAME_OR_DIR", help="The model to start from; by default the teacher, -m.")
@click.option("--layers", metavar="N | I,J,K", callback=_parse_layers, help="Keep N of the student's layers, or these.")
@click.option("--temperature", default=DEFAULT_LABEL_TEMPERATURE, help="The temperature of the teacher's soft labels.")
@click.option("--hard-share", default=DEFAULT_HARD_SHARE, help="The weight of cross-entropy in the loss.")
@training_options
def student(
    model: str, start: str | None, common: dict[str, Any], training: dict[str, Any], **student_options: Any
) -> None:
    """Train a smaller model that stands alone, with -m as its teacher."""
    settings = _prepare(model, "student", common, training)
    from jaxinfer.train.student import distill_student

    with training_stages() as progress:
        record = distill_student(model, student=start, progress=progress, **student_options, **settings)
    echo_held_out(f"{settings['out']}: a student of {len(record['training']['layers'])} layers", record["training"])
    note(f"To use it, give {as_folder(settings['out'])} to -m or to --draft")


def _prepare(model: str, kind: str, common: dict[str, Any], training: dict[str, Any]) -> dict[str, Any]:
    configure_process()
    out = common["out"] or Path("checkpoints", f"{Path(model).resolve().name}-{kind}")
    return common | {"out": out, "training": as_training(training)}
