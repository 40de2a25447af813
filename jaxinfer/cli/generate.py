"""`jaxinfer generate`."""

import os
import queue
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from jaxinfer.cli.devices import join_hosts
from jaxinfer.cli.options import (
    INPUT_FILE,
    INPUT_FILE_OR_DASH,
    SectionedCommand,
    base_name,
    field_option,
    host_options,
    image_option,
    lora_arguments,
    named_lora_options,
    read_schema,
    refuse_unused,
    sampling_options,
    single_option,
)
from jaxinfer.cli.output import complain, escape_for_terminal, note_sources, note_speed, paint, write, write_json
from jaxinfer.cli.startup import check_reads_pictures, load_llm, note_ignored_columns, warm_up
from jaxinfer.errors import HostError, JaxinferError, RequestError
from jaxinfer.inputs.data_file import DataFile
from jaxinfer.inputs.files import STANDARD_INPUT, Located, read_text
from jaxinfer.inputs.layouts import DataRow, RowError
from jaxinfer.inputs.messages import with_pictures
from jaxinfer.inputs.prompts import stream_prompts
from jaxinfer.inputs.row_settings import with_row_settings
from jaxinfer.sampling_params import SamplingParams

if TYPE_CHECKING:
    from jaxinfer.engine.stream import Stream

_READ_AHEAD = 128  # prompts that wait to be started
_AHEAD_PER_ROW = 4  # for each row of the batch: prompts that run or wait beside the prompt being shown


class _Started(NamedTuple):
    """A prompt's stream, or the error that kept the prompt from starting."""

    place: str
    ids: Mapping[str, Any]
    stream: "Stream | RequestError"

    @property
    def label(self) -> str:
        return f"{self.place}, id {self.ids['id']!r:.80}" if self.ids else self.place


@click.command(cls=SectionedCommand)
@field_option("prompts_files")
@click.argument("prompt", required=False)
@click.option(
    "--prompts",
    "prompts_files",
    multiple=True,
    type=INPUT_FILE_OR_DASH,
    help="JSON Lines, JSON, CSV, TSV, Parquet, or a prompt on each line; - is standard input. May be repeated.",
)
@image_option
@single_option("--system", metavar="TEXT", help="A system prompt, for each prompt that has none of its own.")
@click.option("--raw", is_flag=True, help="Continue the text as it is, with no chat template.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON completion a line.")
@click.option("--show-draft", is_flag=True, help="Colour guessed tokens: green by lookup, cyan by the draft model.")
@single_option("--json-schema", "schema_file", type=INPUT_FILE, help="Answer in JSON that follows this file's schema.")
@single_option("--regex", metavar="PATTERN", help="Answer with text that matches this regular expression.")
@click.option("--name", help="The model's name in a batch line; by default that of -m.")
@sampling_options()
@named_lora_options
@host_options
def generate(
    prompt: str | None,
    prompts_files: Sequence[DataFile],
    images: tuple[Path, ...],
    system: str | None,
    raw: bool,
    as_json: bool,
    show_draft: bool,
    schema_file: Path | None,
    regex: str | None,
    loras: dict[str, str],
    name: str | None,
    model: dict[str, Any],
    hosts: dict[str, Any],
    sampling: dict[str, Any],
) -> None:
    """Answer PROMPT, standard input, or a file of prompts."""
    if raw:
        refuse_unused("system", "images", when="with --raw")
    if not prompts_files:
        refuse_unused("name", when="without --prompts")
        if len(loras) > 1:
            raise click.UsageError("several adapters need --prompts, whose rows choose one")
        loras = {"": next(iter(loras.values()))} if loras else {}
    name = base_name(name, model["model"], loras)
    reader = _PromptReader(_prompts(prompt, prompts_files))
    schema = read_schema(schema_file) if schema_file else None
    params = SamplingParams(**sampling, json_schema=schema, regex=regex)
    join_hosts(model["tensor_parallel"], **hosts)
    llm = load_llm(model | lora_arguments(loras))
    check_reads_pictures(llm, images)
    llm.engine.inputs.constraints.compile(params, None)  # fails once, and not for each prompt
    max_pending = _AHEAD_PER_ROW * llm.engine.scheduler.max_batch
    first_prompts = reader.take(max_pending, wait_for=max_pending if hosts["hosts"] else 1)
    warm_up(llm, len(first_prompts), params=params)

    ignored_columns: set[str] = set()

    def start(place: str, row: DataRow | RequestError) -> _Started:
        if isinstance(row, RequestError):
            return _Started(place, row.ids if isinstance(row, RowError) else {}, row)
        note_ignored_columns(row.unknown, place, ignored_columns)
        try:
            model_prompt = replace(row, system=row.system or system).for_model(raw=raw)
            if images and not isinstance(model_prompt, str):
                model_prompt = with_pictures(model_prompt, images)
            row_params = with_row_settings(params, row.settings, _adapter_of(row, name, llm.loras))
            return _Started(place, row.ids, llm.stream(model_prompt, row_params, **row.options))
        except RequestError as error:
            return _Started(place, row.ids, error)

    pending = deque(start(*entry) for entry in first_prompts)
    failed = False
    while pending:
        started = pending.popleft()
        try:
            _show(started, as_json=as_json, show_draft=show_draft)
        except HostError:
            raise
        except JaxinferError as error:
            failed = True
            complain(f"{started.label}: {error}" if started.place else str(error))
            if as_json and started.place:  # so that the output keeps matching the prompts
                write_json({**started.ids, "error": str(error)})
            elif started.place and isinstance(started.stream, RequestError):
                write("\n")
        free_places = max_pending - len(pending)  # hosts must all take the same number of prompts
        pending.extend(
            start(*entry)
            for entry in reader.take(free_places, wait_for=free_places if hosts["hosts"] else int(not pending))
        )
    if failed:
        sys.exit(1)


def _adapter_of(row: DataRow, name: str, loras: Sequence[str]) -> str | None:
    """The adapter that a batch line's `model` names, or None for the base model, as in the server."""
    if row.model not in (None, name, *loras):
        known = ", ".join(map(repr, [name, *loras]))
        advice = "give that name to the model with --name, or to an adapter with --lora NAME=DIR"
        raise RequestError(f"there is no model {row.model!r:.80} here, only {known}; {advice}")
    return row.model if row.model in loras else None


def _prompts(prompt: str | None, prompts_files: Sequence[DataFile]) -> Iterator[Located[DataRow]]:
    if prompts_files:
        if prompt is not None:
            raise click.UsageError("give either a PROMPT or --prompts, not both")
        return stream_prompts(*prompts_files)
    if prompt is None or prompt == "-":
        if prompt is None and os.isatty(0):
            raise click.UsageError("give a PROMPT, text on standard input, or --prompts FILE")
        if not (prompt := read_text(STANDARD_INPUT)):
            raise click.UsageError("standard input is empty; give a PROMPT, or --prompts FILE")
    return iter([Located("", DataRow(prompt))])


class _PromptReader:
    """Reads prompts in a thread, so that waiting on a pipe for the next prompt delays no answer."""

    def __init__(self, prompts: Iterator[Located[DataRow]]) -> None:
        self._queue: queue.Queue[Located[DataRow] | None] = queue.Queue(_READ_AHEAD)
        self._queue.put(next(prompts))  # so that an unusable file fails before the model loads
        self._is_open = True
        threading.Thread(target=self._read, args=[prompts], daemon=True).start()

    def take(self, most: int, wait_for: int) -> list[Located[DataRow]]:
        """Returns up to `most` prompts. Blocks until there are `wait_for` of them, or the input ends."""
        taken: list[Located[DataRow]] = []
        while self._is_open and len(taken) < most and (len(taken) < wait_for or not self._queue.empty()):
            if (entry := self._queue.get()) is None:
                self._is_open = False
            else:
                taken.append(entry)
        return taken

    def _read(self, prompts: Iterator[Located[DataRow]]) -> None:
        try:
            for prompt in prompts:
                self._queue.put(prompt)
        except Exception as error:  # unreported, an error would look like the end of the file
            self._queue.put(Located("the rest is not read", RequestError(str(error))))
        self._queue.put(None)


def _show(started: _Started, *, as_json: bool, show_draft: bool) -> None:
    if isinstance(stream := started.stream, RequestError):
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
            fields = {name: value for name, value in asdict(stream.completion).items() if "hidden_states" not in name}
            write_json({**started.ids, **fields})
        if show_draft:
            note_sources(stream.completion)
        note_speed(stream.completion, started.label)
