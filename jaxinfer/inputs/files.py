"""Reads text files in UTF-8, UTF-16 or UTF-32, and keeps track of where each line or item stands."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from jaxinfer.errors import RequestError

T = TypeVar("T")

STANDARD_INPUT = Path("-")

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Located(NamedTuple, Generic[T]):
    """An item of a user's file, or the error in its place, with its file and line."""

    place: str  # where it stands, for messages
    item: T | RequestError  # an error stands in for what cannot be read, so that the rest is not lost


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def read_lines(path: Path) -> Iterator[Located[str]]:
    """Yields each line as soon as it can be read."""
    try:
        # Not through sys.stdin, as Python cannot exit while a thread waits on that.
        with open(0, "rb", closefd=False) if path == STANDARD_INPUT else path.open("rb") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])
            errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
            yield from numbered(io.TextIOWrapper(file, encoding, errors), path)
    except UnicodeError as error:
        raise RequestError(f"{name_of(path)} is cut off, or is not text; save it as UTF-8") from error
    except OSError as error:
        raise RequestError(f"cannot read {name_of(path)}: {error.strerror}") from error


def numbered(lines: Iterable[str], path: Path) -> Iterator[Located[str]]:
    name = name_of(path)
    for number, line in enumerate(lines, start=1):
        fault = RequestError("this is not UTF-8 text; save it as UTF-8") if _NOT_TEXT.search(line) else None
        yield Located(f"{name}, line {number}", fault or line.removeprefix("\ufeff"))  # files that were joined


def raise_errors(items: Iterable[Located[T]]) -> Iterator[tuple[str, T]]:
    """Raises the first error, with its place."""
    for place, item in items:
        if isinstance(item, RequestError):
            raise RequestError(f"{place}: {item}")
        yield place, item


def read_text(path: Path) -> str:
    return "".join(line for _, line in raise_errors(read_lines(path)))
