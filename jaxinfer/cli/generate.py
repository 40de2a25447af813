"""`jaxinfer generate`."""

import json
import os
import queue
import sys
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxinfer.cli.devices import join_hosts
from jaxinfer.cli.options import INPUT_FILE, SectionedCommand, host_options, model_options, sampling_options
from jaxinfer.cli.output import complain, escape_for_terminal, note_sources, note_speed, paint, write, write_json
from jaxinfer.cli.startup import load_llm, warm_up
from jaxinfer.errors import JaxinferError, RequestError, located
from jaxinfer.inputs.files import STANDARD_INPUT, Located, read_text
from jaxinfer.inputs.prompts import FilePrompt, stream_prompts
from jaxinfer.sampling_params import SamplingParams

if TYPE_CHECKING:
    from jaxinfer.llm import Stream

_AHEAD_PER_ROW = 4  # prompts that run or wait beside the one being shown


@click.command(cls=SectionedCommand)
@click.argument("prompt", required=False)
@click.option(
    "--prompts",
    "prompts_file",
    type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
    help="JSON Lines, a JSON array, or a prompt on each line; - is standard input.",
)
@click.option("--raw", is_flag=True, help="Continue the text as it is, with no chat template.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON completion a line.")
@click.option("--show-draft", is_flag=True, help="Colour guessed tokens: green by lookup, cyan by the draft model.")
@click.option("--json-schema", "schema_file", type=INPUT_FILE, help="Answer in JSON that follows this file's schema.")
@click.option("--regex", metavar="PATTERN", help="Answer with text that matches this regular expression.")
@sampling_options()
@model_options
@host_options
def generate(
    prompt: str | None,
    prompts_file: Path | None,
    raw: bool,
    as_json: bool,
    show_draft: bool,
    schema_file: Path | None,
    regex: str | None,
    model: dict[str, Any],
    hosts: dict[str, Any],
    sampling: dict[str, Any],
) -> None:
    """Answer PROMPT, standard input, or a file of prompts."""
    ahead = _AHEAD_PER_ROW * max(model["max_batch"], 1)
    reader = _PromptReader(_prompts(prompt, prompts_file), ahead)
    with located(str(schema_file)):
        schema = SamplingParams(json_schema=read_text(schema_file)).json_schema if schema_file else None
    params = SamplingParams(**sampling, json_schema=schema, regex=regex)
    join_hosts(model["tensor_parallel"], **hosts)
    llm = load_llm(model)
    llm.engine.inputs.constraints.compile(params, None)  # fails once, and not for each prompt
    first = reader.take(ahead, wait_for=ahead if hosts["hosts"] else 1)
    warm_up(llm, len(first), params=params)

    def start(place: str, item: FilePrompt | RequestError) -> "Located[Stream]":
        try:
            if isinstance(item, RequestError):
                raise item
            return Located(place, llm.stream(item.for_model(raw=raw), params))
        except RequestError as error:
            return Located(place, error)

    pending, failed = deque(start(*one) for one in first), False
    while pending:
        place, stream = pending.popleft()
        try:
            _show(stream, place, as_json=as_json, show_draft=show_draft)
        except JaxinferError as error:
            failed = True
            complain(f"{place}: {error}" if place else str(error))
            if as_json and place:
                write(json.dumps({"error": str(error)}) + "\n")  # so that output lines keep matching prompts
        room = ahead - len(pending)  # hosts must all take the same number
        pending.extend(start(*one) for one in reader.take(room, wait_for=room if hosts["hosts"] else int(not pending)))
    if failed:
        sys.exit(1)


def _prompts(prompt: str | None, prompts_file: Path | None) -> Iterator[Located[FilePrompt]]:
    if prompts_file is not None:
        if prompt is not None:
            raise click.UsageError("give either a PROMPT or --prompts, not both")
        return stream_prompts(prompts_file)
    if prompt is None or prompt == "-":
        if prompt is None and os.isatty(0):
            raise click.UsageError("give a PROMPT, text on standard input, or --prompts FILE")
        if not (prompt := read_text(STANDARD_INPUT)):
            raise click.UsageError("standard input is empty; give a PROMPT, or --prompts FILE")
    return iter([Located("", FilePrompt(prompt, category="all", place=""))])


class _PromptReader:
    """Reads prompts in a thread, so that a pipe with no more of them yet holds up no answer."""

    def __init__(self, prompts: Iterator[Located[FilePrompt]], size: int) -> None:
        self._queue: queue.Queue[Located[FilePrompt] | None] = queue.Queue(size)
        self._queue.put(next(prompts))  # a file of no use is named before the model loads
        self._is_open = True
        threading.Thread(target=self._read, args=[prompts], daemon=True).start()

    def take(self, most: int, wait_for: int) -> list[Located[FilePrompt]]:
        taken: list[Located[FilePrompt]] = []
        while self._is_open and len(taken) < most and (len(taken) < wait_for or not self._queue.empty()):
            if (one := self._queue.get()) is None:
                self._is_open = False
            else:
                taken.append(one)
        return taken

    def _read(self, prompts: Iterator[Located[FilePrompt]]) -> None:
        try:
            for one in prompts:
                self._queue.put(one)
        except Exception as error:  # or the rest would pass for the end of the file
            self._queue.put(Located("the rest is not read", RequestError(str(error))))
        self._queue.put(None)


def _show(stream: "Stream | RequestError", place: str, *, as_json: bool, show_draft: bool) -> None:
    if isinstance(stream, RequestError):
        raise stream
    try:
        for chunk in stream:
            if not as_json:
                write(paint(escape_for_terminal(chunk), stream.source if show_draft else None))
    finally:
        if not as_json:
            write("\n")
    if stream.completion:
        if as_json:
            write_json(stream.completion)
        if show_draft:
            note_sources(stream.completion)
        note_speed(stream.completion, place)
