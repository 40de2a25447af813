"""`jaxinfer quantize`."""

import shlex
from pathlib import Path

import click

from jaxinfer.cli.options import INPUT_FILE, model_option, route_option
from jaxinfer.cli.startup import note, own_the_process, stages
from jaxinfer.defaults import DEFAULT_CALIBRATION_TOKENS, METHODS, QUANTS
from jaxinfer.host import format_bytes


@click.command()
@model_option
@click.option("--quant", type=click.Choice(QUANTS), default="int4", help="The format; fp4 is nvfp4.")
@click.option("--method", type=click.Choice(METHODS), default="rtn", help="rtn rounds; the others calibrate on text.")
@click.option("--data", type=INPUT_FILE, help="That text, plain or as JSON Lines. By default the model writes it.")
@click.option("--calibration-tokens", default=DEFAULT_CALIBRATION_TOKENS, help="How much of it to use.")
@click.option("--out", type=click.Path(path_type=Path), help="By default, checkpoints/MODEL-FORMAT-METHOD.")
@click.option("--overwrite", is_flag=True, help="Replace a checkpoint that is there.")
@route_option
def quantize(
    model: str,
    quant: str,
    method: str,
    data: Path | None,
    calibration_tokens: int,
    out: Path | None,
    overwrite: bool,
    route: str,
) -> None:
    """Write a quantized checkpoint, which -m then loads."""
    from jaxinfer.quantizing.run import quantize

    own_the_process()
    out = out or Path("checkpoints", f"{Path(model).resolve().name}-{quant}-{method}")
    with stages() as stage:
        made = quantize(
            model,
            out,
            quant=quant,
            method=method,
            data=data,
            calibration_tokens=calibration_tokens,
            overwrite=overwrite,
            route=route,
            progress=lambda name, done, total: stage(name)(done, total),
        )
    size = f"{format_bytes(made['weight_bytes'])}, {made['bits_per_weight']:.2f} bits a weight"
    click.echo(f"{out}: {made['quant']} by {method}, {size}")
    note(f"To see what it cost: jaxinfer eval gate -m {shlex.quote(str(out))}")
