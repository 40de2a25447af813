"""The options and the output of the commands that train."""

import contextlib
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from jaxinfer.cli.devices import make_mesh
from jaxinfer.cli.options import gather, section
from jaxinfer.cli.startup import stages
from jaxinfer.defaults import DEFAULT_EPOCHS
from jaxinfer.progress import Stages
from jaxinfer.train.options import DEFAULT_MINUTES, Training

_TRAINING = section(
    "Training",
    minutes=click.option("--minutes", type=float, help=f"The time to train for. By default, {DEFAULT_MINUTES:g}."),
    steps=click.option("--steps", type=int, help="Train for this many steps instead, for a repeatable result."),
    epochs=click.option("--epochs", type=int, help="Train for this many passes over the examples instead."),
    learning_rate=click.option("--learning-rate", type=float, help="The peak learning rate."),
    batch=click.option("--batch", type=int, help="The rows in a training step."),
    width=click.option("--width", default=Training.width, help="A row's tokens. It grows for a longer example."),
    reply_tokens=click.option("--reply-tokens", default=Training.reply_tokens, help="The teacher's longest reply."),
    held_out=click.option("--held-out", default=Training.held_out, help="The examples to keep for validation."),
    seed=click.option("--seed", default=Training.seed, help="The seed for the examples' order and for new weights."),
    disk_gb=click.option("--disk-gb", default=Training.disk_gb, help="The disk space for the teacher's outputs."),
    checkpoint_minutes=click.option(
        "--checkpoint-minutes", default=Training.checkpoint_minutes, help="The time between training checkpoints."
    ),
    data_parallel=click.option(
        "--data-parallel", default=1, type=click.IntRange(min=1), metavar="N", help="Split each batch over N devices."
    ),
)
training_options = gather("training", **_TRAINING)  # the fields of `Training`; `as_training` makes the mesh
_FINETUNING = _TRAINING | section(
    "Training",
    minutes=click.option("--minutes", type=float, help="The time to train for, in place of --epochs."),
    epochs=click.option("--epochs", type=int, help=f"The passes over the examples.  [default: {DEFAULT_EPOCHS}]"),
)
del _FINETUNING["reply_tokens"], _FINETUNING["disk_gb"]  # there is no teacher
finetuning_options = gather("training", **_FINETUNING)


def as_training(values: Mapping[str, Any]) -> Training:
    fields = {name: value for name, value in values.items() if name != "data_parallel"}
    return Training(**fields, mesh=make_mesh(values["data_parallel"], "--data-parallel"))


@contextlib.contextmanager
def training_stages() -> Iterator[Stages]:
    """Yields a progress callback for `stages`. It logs no "Training" lines, as the trainer logs those with the loss."""
    with stages(self_logging=["Loading weights", "Training"]) as stage:
        yield lambda name, done, total: stage(name)(done, total)


def echo_held_out(title: str, record: Mapping[str, Any]) -> None:
    work = "{steps} steps on {examples} examples, in {minutes} minutes"
    work += "; the teacher took route {teacher_route}" if "teacher_route" in record else ", on route {route}"
    click.echo(f"{title}, from {work.format_map(record)}")
    for name, score in record["held_out"].items():
        error = "" if score["error"] is None else f" +- {score['error']:.4f}"
        change = f"{score['after'] - score['before']:+.4f}{error}"
        click.echo(f"Held-out {name}: {score['before']:.4f} -> {score['after']:.4f} ({change})")


def as_folder(path: Path) -> str:
    """Quotes a path for the shell. A bare name gets "./", so that it reads as a folder."""
    return shlex.quote(str(path) if len(path.parts) > 1 else f"./{path}")
