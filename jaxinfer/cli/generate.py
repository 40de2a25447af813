"""`jaxinfer generate`."""

import json
import sys
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxinfer.cli.devices import join_hosts
from jaxinfer.cli.options import INPUT_FILE, host_options, model_options, sampling_options
from jaxinfer.cli.output import note_sources, note_speed, paint, write, write_json
from jaxinfer.cli.startup import load_llm, warm_up
from jaxinfer.errors import JaxinferError, RequestError
from jaxinfer.evals.files import decode_text
from jaxinfer.evals.prompts import FilePrompt, read_prompts

if TYPE_CHECKING:
    from jaxinfer.engine.llm import Stream


@click.command()
@click.argument("prompt", required=False)
@click.option("--prompts", "prompts_file", type=INPUT_FILE, help="JSON Lines, a JSON array, or a prompt on each line.")
@click.option("--raw", is_flag=True, help="Continue the text as it is, with no chat template.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON completion a line.")
@click.option("--show-draft", is_flag=True, help="Colour guessed tokens: green by lookup, cyan by the draft model.")
@model_options
@host_options
@sampling_options()
def generate(
    prompt: str | None,
    prompts_file: Path | None,
    raw: bool,
    as_json: bool,
    show_draft: bool,
    model: dict[str, Any],
    hosts: dict[str, Any],
    sampling: dict[str, Any],
) -> None:
    """Answer PROMPT, standard input (-), or a file of prompts."""
    prompts = _gather_prompts(prompt, prompts_file)
    from jaxinfer.engine.params import SamplingParams

    params = SamplingParams(**sampling)
    join_hosts(model["tensor_parallel"], **hosts)
    llm = load_llm(model)
    warm_up(llm, len(prompts))

    def start(prompt: FilePrompt) -> "Stream | RequestError":
        try:
            return llm.stream(prompt.for_model(raw=raw), params)
        except RequestError as error:
            return error

    # The prompts after the one being shown run beside it, and their text waits its turn.
    lookahead = 4 * model["max_batch"]
    streams, failed = deque(map(start, prompts[:lookahead])), False
    for index, shown in enumerate(prompts):
        try:
            _show(streams.popleft(), as_json=as_json, show_draft=show_draft)
        except JaxinferError as error:
            failed = True
            click.echo(f"Error: {shown.place}: {error}" if shown.place else f"Error: {error}", err=True)
            if as_json and shown.place:
                write(json.dumps({"error": str(error)}) + "\n")  # so that output lines keep matching prompts
        streams.extend(map(start, prompts[index + lookahead : index + lookahead + 1]))
    if failed:
        sys.exit(1)


def _gather_prompts(prompt: str | None, prompts_file: Path | None) -> Sequence[FilePrompt]:
    if prompts_file is not None:
        if prompt is not None:
            raise click.UsageError("give either a PROMPT or --prompts, not both")
        return read_prompts(prompts_file)
    if prompt is None:
        raise click.UsageError("give a PROMPT, - for standard input, or --prompts FILE")
    text = decode_text(sys.stdin.buffer.read(), "standard input") if prompt == "-" else prompt
    return [FilePrompt(text, category="all", place="")]


def _show(stream: "Stream | RequestError", *, as_json: bool, show_draft: bool) -> None:
    if isinstance(stream, RequestError):
        raise stream
    try:
        for chunk in stream:
            if not as_json:
                write(paint(chunk, stream.source) if show_draft else chunk)
    finally:
        if not as_json:
            write("\n")
    if stream.completion:
        if as_json:
            write_json(stream.completion)
        if show_draft:
            note_sources(stream.completion)
        note_speed(stream.completion)
