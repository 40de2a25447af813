"""Files of prompts."""

import logging
from collections.abc import Iterator
from os import PathLike
from pathlib import Path

from jaxinfer.errors import RequestError
from jaxinfer.inputs.data_file import DataFile, all_rows
from jaxinfer.inputs.files import Located
from jaxinfer.inputs.layouts import DataRow

logger = logging.getLogger(__name__)

BUILT_IN_PROMPTS = Path(__file__).with_name("prompts.jsonl")


def stream_prompts(*files: str | PathLike[str]) -> Iterator[Located[DataRow]]:
    """Yields the files' prompts as they are read.

    A file that cannot be read raises if it is the only file. Among several, it yields an error, and the next file
    follows.
    """
    for file in map(DataFile.of, files):
        try:
            row = None
            for row in file.rows(as_prompts=True):
                yield row
            if row is None:
                raise RequestError(f"{file} holds no prompts")
        except RequestError as error:
            if len(files) == 1:
                raise
            yield Located(f"the rest of {file} is not read", error)


def read_prompts(*files: str | PathLike[str]) -> list[DataRow]:
    """All the prompts, for a measurement that runs each with the same settings. Raises the first error."""
    rows = [row for file in files for row in all_rows(stream_prompts(file), DataFile.of(file))]
    if unused := sorted({name for row in rows for name in row.settings}):
        logger.warning("Every prompt is measured alike, without its own %s", ", ".join(unused))
    return rows
