"""`jaxinfer embed`."""

import itertools
import math
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from jaxinfer.cli.options import INPUT_FILE_OR_DASH, SectionedCommand, encoder_options, field_option, single_option
from jaxinfer.cli.output import complain, write_json
from jaxinfer.cli.startup import load_encoder_llm, note, note_ignored_columns
from jaxinfer.defaults import DEFAULT_EMBEDDING_MODEL
from jaxinfer.errors import RequestError
from jaxinfer.hub import open_source
from jaxinfer.inputs.data_file import DataFile
from jaxinfer.inputs.files import Located
from jaxinfer.inputs.layouts import DataRow, RowError

if TYPE_CHECKING:
    from jaxinfer.text.encoder_tokenizer import EncoderInput, EncoderTokenizer

_ROWS_AT_ONCE = 256


@click.command(cls=SectionedCommand)
@field_option("data_files")
@click.argument("texts", metavar="[TEXT]...", nargs=-1)
@click.option("-m", "--model", default=DEFAULT_EMBEDDING_MODEL, metavar="NAME_OR_DIR", help="An embedding model.")
@click.option(
    "--data",
    "data_files",
    multiple=True,
    type=INPUT_FILE_OR_DASH,
    help="JSON Lines, JSON, CSV, TSV, Parquet, or a text on each line; - is standard input. May be repeated.",
)
@single_option("--prompt-name", metavar="NAME", help="A prompt in the model's files, such as query.")
@single_option("--prompt", metavar="TEXT", help="A text to put before each text.")
@click.option("--dimensions", type=int, help="Keep only this many dimensions of each vector.")
@click.option("--truncate", is_flag=True, help="Cut off the end of a text that is too long. Otherwise it is an error.")
@encoder_options
def embed(
    texts: tuple[str, ...],
    model: str,
    data_files: Sequence[DataFile],
    prompt_name: str | None,
    prompt: str | None,
    dimensions: int | None,
    truncate: bool,
    options: dict[str, Any],
) -> None:
    """Print the embedding of each TEXT, or of each row of a data file, as a line of JSON."""
    if bool(texts) == bool(data_files):
        raise click.UsageError("give either a TEXT or --data")
    rows = _rows(texts, data_files)
    group = list(itertools.islice(rows, _ROWS_AT_ONCE))  # so that an unusable file fails before the model loads
    if not group:
        raise RequestError(f"{data_files[0]} holds no texts")
    llm = load_encoder_llm(open_source(model), "embed", options)
    from jaxinfer.engine.encoder_runner import EncoderRunner

    runner = EncoderRunner(llm.encoder)
    runner.check_dimensions(dimensions)
    tokenizer = llm.encoder.tokenizer
    prefix = tokenizer.choose_prompt(prompt, prompt_name)
    truncate_to = llm.context_length if truncate else None
    ignored_columns: set[str] = set()
    embedded = failed = 0
    started = time.perf_counter()
    while group:
        encoded = [_encode(row, tokenizer, prefix, truncate_to) for _, row in group]
        results = runner.run([item for item in encoded if not isinstance(item, RequestError)])
        vectors = iter(runner.shortened(results, dimensions))
        for (place, row), item in zip(group, encoded, strict=True):
            ids = row.ids if isinstance(row, DataRow | RowError) else {}
            if isinstance(row, DataRow):
                note_ignored_columns(row.unknown, place, ignored_columns)
            if isinstance(item, RequestError):
                error = str(item)
            elif all(map(math.isfinite, vector := next(vectors).tolist())):
                write_json({**ids, "embedding": vector})
                embedded += 1
                continue
            else:
                error = "the model's result is not finite; check its weights, or --dtype"
            complain(f"{place}: {error}")
            write_json({**ids, "error": error})  # so that the output keeps matching the rows
            failed += 1
        group = list(itertools.islice(rows, _ROWS_AT_ONCE))
    note(f"{embedded} embedded and {failed} failed, in {time.perf_counter() - started:.1f} s")
    if failed:
        sys.exit(1)


def _rows(texts: Sequence[str], data_files: Sequence[DataFile]) -> Iterator[Located[DataRow]]:
    for number, text in enumerate(texts, start=1):
        yield Located(f"text {number}", DataRow(text))
    for file in data_files:
        yield from file.texts()


def _encode(
    row: DataRow | RequestError, tokenizer: "EncoderTokenizer", prefix: str, truncate_to: int | None
) -> "EncoderInput | RequestError":
    if isinstance(row, RequestError):
        return row
    try:
        return tokenizer.encode(str(row.content), prefix, truncate_to)
    except RequestError as error:
        return error
