"""`jaxinfer chat`."""

import contextlib
import os
import re
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxinfer.cli.options import (
    SectionedCommand,
    image_option,
    learn_option,
    model_options,
    sampling_options,
    single_option,
    was_given,
)
from jaxinfer.cli.output import complain, escape_for_terminal, note_speed, write
from jaxinfer.cli.startup import check_reads_pictures, load_llm, note, warm_up
from jaxinfer.errors import ContextError, JaxinferError
from jaxinfer.inputs.files import STANDARD_INPUT, raise_errors, read_lines
from jaxinfer.inputs.messages import with_pictures
from jaxinfer.sampling_params import SamplingParams, describe_sampling_defaults

if TYPE_CHECKING:
    from jaxinfer.engine.stream import Stream

_KEYS = "Ctrl-C stops a reply, Ctrl-D leaves, and /help lists the commands."
_HELP = """\
/reset, /clear       Forget the conversation, except for the system prompt
/image PATH          Show a picture with the next message, if the model reads pictures
/exit, /quit, /bye   Leave, as Ctrl-D does
/help, /?            Show this
Ctrl-C stops a reply. Any other line goes to the model, also one that starts with a slash."""
_THOUGHT = re.compile(r"^\s*<think>.*?</think>\s*", re.DOTALL)


@click.command(cls=SectionedCommand)
@single_option("--system", metavar="TEXT", help="A system prompt.")
@image_option
@learn_option
@sampling_options()
@model_options
def chat(
    images: tuple[Path, ...], system: str | None, learn: Path | None, model: dict[str, Any], sampling: dict[str, Any]
) -> None:
    """Talk with the model. Ctrl-C stops a reply, /reset forgets the conversation, and /exit or Ctrl-D leaves.

    Sampling options that you leave out take the values in the model's generation_config.json, if it has any.
    """
    from jaxinfer.pictures import read_file  # NumPy and Pillow would slow down --help

    params = SamplingParams(**sampling)
    llm = load_llm(model | {"learn": learn})
    check_reads_pictures(llm, images)
    if defaults := {name: value for name, value in llm.sampling_defaults.items() if not was_given(name)}:
        note(describe_sampling_defaults(defaults))
        params = SamplingParams(**sampling | defaults)
    system_messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    llm.tokenizer.encode_chat([*system_messages, {"role": "user", "content": ""}])  # fails now if the model cannot chat
    warm_up(llm, params=params)

    messages = system_messages
    pictures = list(images)  # for the next message
    failed = False
    is_interactive = os.isatty(0)
    lines = _typed_lines() if is_interactive else (line for _, line in raise_errors(read_lines(STANDARD_INPUT)))
    for line in map(str.strip, lines):
        if (command := line.lower()) in ("/exit", "/quit", "/bye"):
            break
        if command in ("/reset", "/clear"):
            messages = system_messages
            pictures = []
        elif command.startswith("/image ") and llm.reads_pictures:
            file_name = line.partition(" ")[2].strip(" '\"")  # a terminal quotes a file that is dropped on it
            pictures.append(Path(file_name))
        elif command in ("/help", "/?"):
            note(_HELP)
        elif line:
            try:
                # As bytes, so that the conversation outlives the files.
                files = [read_file(path.expanduser()) for path in pictures]
                with_question = [*messages, *with_pictures([{"role": "user", "content": line}], files)]
                stream = llm.stream(with_question, params)
                with _close_on_ctrl_c(stream) if is_interactive else contextlib.nullcontext():
                    messages = [*with_question, {"role": "assistant", "content": _show_reply(stream)}]
            except JaxinferError as error:
                failed = True
                complain(f"{error}; /reset starts anew" if isinstance(error, ContextError) else str(error))
            pictures = []
    if failed and not is_interactive:
        sys.exit(1)


def _typed_lines() -> Iterator[str]:
    note(_KEYS)
    stdout_is_terminal = sys.stdout.isatty()  # if not, "> " goes to stderr, to stay out of the replies
    if stdout_is_terminal:
        with contextlib.suppress(ImportError):
            import readline  # it gives `input` line editing and history

            readline.parse_and_bind("set enable-bracketed-paste on")  # several pasted lines are one message
    while True:
        try:
            click.echo("" if stdout_is_terminal else "> ", nl=False, err=True)
            yield input("> " if stdout_is_terminal else "")
        except KeyboardInterrupt:
            note(f"\n{_KEYS}")
        except UnicodeDecodeError:
            complain("that line is not in the terminal's encoding")
        except EOFError:
            click.echo(err=True)
            return


@contextlib.contextmanager
def _close_on_ctrl_c(stream: "Stream") -> Iterator[None]:
    """Makes Ctrl-C close the stream. An exception in the middle of a run would lose the conversation's KV cache."""
    previous_handler = signal.signal(signal.SIGINT, lambda *_: stream.close())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def _show_reply(stream: "Stream") -> str:
    """Prints the reply as it streams, and returns its text without the reasoning.

    Models do not expect reasoning in their history.
    """
    chunks = []
    try:
        for chunk in stream:
            chunks.append(chunk)
            write(escape_for_terminal(chunk))
    finally:
        write("\n")
    if stream.completion:
        note_speed(stream.completion)
        return stream.completion.content
    return _THOUGHT.sub("", "".join(chunks))
