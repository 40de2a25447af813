"""How a reply is shown."""

import json
import re
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

import click

from jaxinfer.bench.speed import Speed
from jaxinfer.cli.startup import note
from jaxinfer.outputs import Completion

_SOURCE_COLOURS = {"lookup": "green", "model": "cyan", "grammar": "yellow"}
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def write(text: str) -> None:
    """Writes to stdout and flushes. Unlike click.echo, this passes on exactly what the model wrote."""
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def escape_for_terminal(text: str) -> str:
    """Escapes control characters if stdout is a terminal, which would obey them. A pipe gets the text unchanged."""
    if not sys.stdout.isatty():
        return text
    return _CONTROL_CHARACTERS.sub(lambda found: "" if found[0] == "\r" else f"\\x{ord(found[0]):02x}", text)


def complain(message: str) -> None:
    """Reports a failure after which the command goes on."""
    click.echo(f"Error: {message}", err=True)


def paint(text: str, source: str | None) -> str:
    """Colours text by what guessed its tokens; see `Completion.token_sources`."""
    colour = _SOURCE_COLOURS.get(source or "")
    return click.style(text, fg=colour) if colour else text


def note_sources(completion: Completion) -> None:
    counts = Counter(completion.token_sources).most_common()
    click.echo(" | ".join(paint(f"{source} {count}", source) for source, count in counts), err=True)


def write_json(fields: Mapping[str, Any]) -> None:
    write(json.dumps(fields, default=str) + "\n")  # an id from Parquet may be a date or a decimal


def note_speed(completion: Completion, place: str = "") -> None:
    speed = Speed.of(completion)
    cut_off_note = " (cut off by --max-tokens or the context)" if completion.finish_reason == "length" else ""
    rates = f" | {speed.tokens_per_s:.1f} tokens/s | {speed.tokens_per_step:.2f} tokens/step" if speed.steps else ""
    line = f"{len(completion.token_ids)} tokens{cut_off_note} | first token in {speed.ttft_s:.2f} s{rates}"
    note(f"{place}: {line}" if place else line)
