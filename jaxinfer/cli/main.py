"""The `jaxinfer` command."""

from typing import Any

import click

from jaxinfer import __version__
from jaxinfer.cli.bench import bench
from jaxinfer.cli.chat import chat
from jaxinfer.cli.distill import distill
from jaxinfer.cli.evaluate import evaluate
from jaxinfer.cli.generate import generate
from jaxinfer.cli.info import info
from jaxinfer.cli.quantize import quantize
from jaxinfer.cli.serve import serve
from jaxinfer.errors import JaxinferError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except JaxinferError as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Commands,
    commands=[generate, chat, serve, quantize, distill, evaluate, bench, info],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110},
)
@click.version_option(__version__)
def main() -> None:
    """Run open language models with JAX: speed with unchanged answers."""
