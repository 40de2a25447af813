"""Reads text files, and keeps track of where each line or item stands."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from jaxinfer.errors import RequestError, first_line

T = TypeVar("T")

STANDARD_INPUT = Path("-")

_DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # surrogates stand for the bytes that could not be decoded


class Located(NamedTuple, Generic[T]):
    """An item of a user's file, or the error in its place, with its file and line."""

    place: str  # where it stands, for messages
    item: T | RequestError  # an error stands in for what cannot be read, so that the rest is not lost


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def format_suffix(path: Path) -> str:
    """The suffix that names a file's format, without any compression suffix: ".jsonl" for "a.jsonl.gz"."""
    return (path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path).suffix.lower()


def read_lines(path: Path) -> Iterator[Located[str]]:
    """Yields each line as soon as it can be read, with the line end that it has."""
    name = name_of(path)
    opener = _DECOMPRESSORS.get(path.suffix.lower(), open)
    try:
        # Not through sys.stdin, as Python cannot exit while a thread waits on that.
        with open(0, "rb", closefd=False) if path == STANDARD_INPUT else opener(path, "rb") as file:
            lines = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "surrogateescape", newline="")
            for number, line in enumerate(lines, start=1):
                fault = RequestError("this is not UTF-8 text; save it as UTF-8") if _NOT_TEXT.search(line) else None
                yield Located(f"{name}, line {number}", fault or line.removeprefix("\ufeff"))  # a BOM, in joined files
    except UnicodeError as error:
        raise RequestError(f"{name} is cut off, or is not text; save it as UTF-8") from error
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise RequestError(f"cannot read {name}: {getattr(error, 'strerror', None) or first_line(error)}") from error


def with_unix_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def raise_errors(items: Iterable[Located[T]]) -> Iterator[tuple[str, T]]:
    """Yields each item with its place, and raises at the first item that is an error."""
    for place, item in items:
        if isinstance(item, RequestError):
            raise RequestError(f"{place}: {item}")
        yield place, item


def join_lines(lines: Iterable[Located[str]]) -> str:
    """Joins the lines into one text with Unix line ends. Raises at the first line that is an error."""
    return with_unix_line_ends("".join(line for _, line in raise_errors(lines)))


def read_text(path: Path) -> str:
    return join_lines(read_lines(path))
