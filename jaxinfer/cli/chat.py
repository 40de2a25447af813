"""`jaxinfer chat`."""

import contextlib
import re
import sys
from typing import TYPE_CHECKING, Any

import click

from jaxinfer.cli.options import model_options, sampling_options
from jaxinfer.cli.output import note_speed, write
from jaxinfer.cli.startup import load_llm, note, warm_up
from jaxinfer.errors import JaxinferError

if TYPE_CHECKING:
    from jaxinfer.engine.llm import Stream

_THOUGHT = re.compile(r"^\s*<think>.*?</think>\s*", re.DOTALL)  # models expect their history without it


@click.command()
@click.option("--system", metavar="TEXT", help="A system prompt.")
@model_options
@sampling_options()
def chat(system: str | None, model: dict[str, Any], sampling: dict[str, Any]) -> None:
    """Talk with the model. Ctrl-C stops a reply, /clear forgets the conversation, and Ctrl-D leaves."""
    from jaxinfer.engine.params import SamplingParams

    params = SamplingParams(**sampling)
    llm = load_llm(model)
    opening = [{"role": "system", "content": system}] if system else []
    llm.tokenizer.encode_chat([*opening, {"role": "user", "content": ""}])  # fails now if the model cannot chat
    warm_up(llm)
    note("Ctrl-C stops a reply, /clear forgets the conversation, and Ctrl-D leaves.")

    messages, failed = opening, False
    while (line := _read_line()) is not None:
        if line == "/clear":
            messages = opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                answer = _THOUGHT.sub("", _show_reply(llm.stream(asked, params)))
                messages = [*asked, {"role": "assistant", "content": answer}]
            except JaxinferError as error:
                failed = True
                click.echo(f"Error: {error}", err=True)
    if failed and not sys.stdin.isatty():
        sys.exit(1)


def _read_line() -> str | None:
    """None at the end of the input."""
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  It gives `input` line editing and history.
    try:
        return input("> " if interactive else "").strip()
    except EOFError:
        return None


def _show_reply(stream: "Stream") -> str:
    shown = []
    with contextlib.closing(stream), contextlib.suppress(KeyboardInterrupt):
        for chunk in stream:
            shown.append(chunk)
            write(chunk)
    write("\n")
    if stream.completion:
        note_speed(stream.completion)
    return "".join(shown)
