"""`jaxinfer finetune`."""

import shlex
from pathlib import Path
from typing import Any

import click

from jaxinfer.cli.options import (
    INPUT_FILE,
    SectionedCommand,
    chat_template_option,
    field_option,
    model_option,
    single_option,
)
from jaxinfer.cli.startup import configure_process, note
from jaxinfer.cli.training import as_folder, as_training, echo_held_out, finetuning_options, training_stages
from jaxinfer.defaults import DEFAULT_LORA_RANK
from jaxinfer.host import keep_all_freed_memory
from jaxinfer.inputs.data_file import DataFile
from jaxinfer.quant.formats import QUANTS


@click.command(cls=SectionedCommand)
@field_option("data")
@model_option
@single_option("--data", type=INPUT_FILE, required=True, help="A data file of conversations, replies or text.")
@single_option("--out", type=click.Path(path_type=Path), required=True, help="The folder to write.")
@click.option("--full", is_flag=True, help="Train all the weights, and not a LoRA.")
@click.option("--quant", type=click.Choice(QUANTS), help="Quantize the LoRA's base, to save memory.")
@click.option("--rank", type=int, help=f"The LoRA's rank.  [default: {DEFAULT_LORA_RANK}]")
@click.option("--alpha", type=float, help="The LoRA's update is scaled by alpha / rank. By default, twice the rank.")
@click.option("--targets", metavar="NAME,NAME", help="The modules to adapt. By default, all of attention and the MLP.")
@chat_template_option
@click.option("--overwrite", is_flag=True, help="Replace an earlier result, or an unfinished training.")
@finetuning_options
def finetune(
    model: str, data: DataFile, out: Path, targets: str | None, training: dict[str, Any], **options: Any
) -> None:
    """Train a LoRA, or the whole model, on the assistant's turns in --data. Run the command again to resume it."""
    keep_all_freed_memory()
    configure_process()
    settings = as_training(training)
    from jaxinfer.train.finetune import finetune

    names = None if targets is None else targets.replace(",", " ").split()
    with training_stages() as progress:
        record = finetune(model, data, out, targets=names, training=settings, progress=progress, **options)
    echo_held_out(f"{out}: {'a model' if options['full'] else 'a LoRA'}", record)
    if options["full"]:
        note(f"To use it: jaxinfer chat -m {as_folder(out)}")
        return
    further = f" --quant {options['quant']}" if options["quant"] else ""
    if options["chat_template"]:
        further += f" --chat-template {shlex.quote(str(out / 'chat_template.jinja'))}"
    note(f"To use it: jaxinfer chat -m {shlex.quote(model)}{further} --lora {as_folder(out)}")
