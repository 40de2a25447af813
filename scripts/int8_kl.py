"""Measures the KL divergence of a model at int8 from the same model unquantized."""

from pathlib import Path

import click

import jaxinfer
from jaxinfer.defaults import DEFAULT_MODEL
from jaxinfer.evals.quality import divergence


@click.command(help=__doc__)
@click.argument("text", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("-m", "--model", default=DEFAULT_MODEL)
@click.option("--route", default="auto")
@click.option("--windows", default=8)
def main(text: Path, model: str, route: str, windows: int) -> None:
    candidate = jaxinfer.LLM(model, quant="int8", route=route, cache_tokens=1)
    reference = jaxinfer.load(model, dtype=None, route=route)
    tokens = candidate.tokenizer.encode(text.read_text(encoding="utf-8-sig"))
    result = divergence(reference, candidate.model, tokens, windows=windows, width=512)
    click.echo(
        f"{model}, int8 against {reference.dtype}, route {reference.route.name}: KL {result.kl:.5f}, "
        f"top-1 agreement {result.top1_agreement:.1%}, over {result.positions} positions"
    )


if __name__ == "__main__":
    main()
