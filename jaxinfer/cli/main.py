"""The `jaxinfer` command."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any

import click

from jaxinfer import __version__
from jaxinfer.cli.batch import batch
from jaxinfer.cli.bench import bench
from jaxinfer.cli.cache import cache
from jaxinfer.cli.chat import chat
from jaxinfer.cli.distill import distill
from jaxinfer.cli.embed import embed
from jaxinfer.cli.evaluate import evaluate
from jaxinfer.cli.finetune import finetune
from jaxinfer.cli.generate import generate
from jaxinfer.cli.info import info
from jaxinfer.cli.quantize import quantize
from jaxinfer.cli.serve import serve
from jaxinfer.defaults import COMMAND_MEMORY_FRACTION, MEMORY_FRACTION_VARIABLES
from jaxinfer.errors import HostError, JaxinferError, first_line


class _UsageError(click.ClickException):
    """A mistake on the command line, shown in one line."""

    exit_code = 2


@contextlib.contextmanager
def _show_errors_in_one_line() -> Iterator[None]:
    """Shows each error that the user can fix as one line. A bug in jaxinfer keeps its traceback."""
    try:
        yield
    except (click.exceptions.NoArgsIsHelpError, BrokenPipeError):  # click handles these well
        raise
    except click.UsageError as error:
        hint = f" (see {error.ctx.command_path} --help)" if error.ctx else ""
        raise _UsageError(" ".join(error.format_message().split()).removesuffix(".") + hint) from error
    except HostError as error:
        click.ClickException(str(error)).show()
        sys.stdout.flush()
        os._exit(1)  # at a normal exit, JAX would wait for hosts that will never come
    except JaxinferError as error:
        raise click.ClickException(str(error)) from error
    except OSError as error:
        with contextlib.suppress(OSError):
            sys.stdout.close()  # or Python tries to flush it again as it exits
        raise click.ClickException(first_line(error)) from error
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise click.ClickException(f"out of memory ({first_line(error)}); see --quant and --cache-tokens") from error


@contextlib.contextmanager
def _exit_on_ctrl_c() -> Iterator[None]:
    """Makes Ctrl-C end the process by the signal itself, and not by Python's normal exit.

    JAX can crash if it is interrupted while being imported, or if Python exits while JAX works.
    """
    previous_handler = signal.getsignal(signal.SIGINT)
    if previous_handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # until `configure_process`
    try:
        yield
    except KeyboardInterrupt:  # every clean-up has run by now
        click.echo("\nAborted!", err=True)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def _set_gpu_memory_fraction() -> None:
    """Raises JAX's share of GPU memory, unless the user has set that share.

    By default JAX takes 75%, and an 8B model with its draft model would not fit 24 GB.
    """
    if not any(map(os.environ.get, MEMORY_FRACTION_VARIABLES)):
        os.environ[MEMORY_FRACTION_VARIABLES[0]] = str(COMMAND_MEMORY_FRACTION)


class _MainGroup(click.Group):
    """The top-level command. It turns errors that the user can fix into one line each."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _show_errors_in_one_line():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        _set_gpu_memory_fraction()
        with _exit_on_ctrl_c(), _show_errors_in_one_line():
            return super().invoke(ctx)


@click.group(
    cls=_MainGroup,
    commands=[generate, chat, embed, batch, serve, quantize, finetune, distill, evaluate, bench, info, cache],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110},
)
@click.version_option(__version__)
def main() -> None:
    """Run open language models with JAX: speed with unchanged answers."""
