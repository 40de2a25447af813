"""`jaxinfer quantize`."""

import shlex
from pathlib import Path
from typing import Any

import click

from jaxinfer.cli.options import (
    INPUT_FILE,
    SectionedCommand,
    field_option,
    model_option,
    refuse_unused,
    route_option,
    single_option,
)
from jaxinfer.cli.startup import configure_process, note
from jaxinfer.cli.training import as_training, echo_held_out, training_options, training_stages
from jaxinfer.defaults import DEFAULT_CALIBRATION_TOKENS, METHODS
from jaxinfer.host import format_bytes
from jaxinfer.quant.formats import QUANTS
from jaxinfer.train.options import Training


@click.command(cls=SectionedCommand)
@field_option("data")
@model_option
@click.option("--quant", type=click.Choice(QUANTS), default="int4", help="The format of the weights. fp4 is nvfp4.")
@click.option(
    "--method",
    type=click.Choice(METHODS),
    default="auto",
    help="rtn rounds, qat trains, and the rest calibrate. auto is awq+gptq at four bits or with --data, and else rtn.",
)
@single_option("--data", type=INPUT_FILE, help="A data file to calibrate or train on. By default, it is generated.")
@click.option("--calibration-tokens", default=DEFAULT_CALIBRATION_TOKENS, help="The tokens to calibrate on.")
@click.option(
    "--out", type=click.Path(path_type=Path), help="The folder to write. By default, checkpoints/MODEL-FORMAT-METHOD."
)
@click.option("--overwrite", is_flag=True, help="Replace a checkpoint at --out.")
@route_option
@training_options
def quantize(model: str, out: Path | None, training: dict[str, Any], **options: Any) -> None:
    """Write a quantized checkpoint, which -m then loads. The training options are for --method qat."""
    from jaxinfer.compress.quantize import choose_method, quantize

    quant = options["quant"]
    options["method"] = method = choose_method(options["method"], quant, has_data=options["data"] is not None)
    if method in ("rtn", "qat"):
        refuse_unused("calibration_tokens", when=f"with --method {method}")
    configure_process()
    out = out or Path("checkpoints", f"{Path(model).resolve().name}-{quant}-{method}")
    settings = as_training(training)
    with training_stages() as progress:
        record = quantize(
            model, out, training=None if settings == Training() else settings, progress=progress, **options
        )
    size = f"{format_bytes(record['weight_bytes'])}, {record['bits_per_weight']:.2f} bits a weight"
    title = f"{out}: {record['quant']} by {method}, {size}"
    if "training" in record:
        echo_held_out(title, record["training"])
    else:
        click.echo(title)
    note(f"To see what it cost: jaxinfer eval gate -m {shlex.quote(str(out))}")
