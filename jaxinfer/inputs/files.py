"""Reads text files in UTF-8, UTF-16 or UTF-32, and their items: JSON Lines, a JSON array, or plain lines."""

import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from jaxinfer.errors import RequestError

T = TypeVar("T")

STANDARD_INPUT = Path("-")

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

PROMPT_KEYS, REPLY_KEYS = ("prompt", "question"), ("answer", "completion", "response")

_JSON_START = re.compile(r'\s*(\[\s*\{|\[|\{)\s*("|$)')
_NOT_SPACE = re.compile(r"\S")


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


def is_json(start: str, path: Path) -> bool:
    return path.suffix.lower() in (".json", ".jsonl", ".ndjson") or bool(_JSON_START.match(start))


def records(lines: Iterator[Located[str]], path: Path) -> Iterator[Located[Any]]:
    """Blank lines are skipped. It reads ahead only for JSON that may span lines."""
    opening: list[Located[str]] = []

    def next_text() -> str:
        for line in lines:
            opening.append(line)
            if isinstance(line.item, str) and line.item.strip():
                return line.item.strip()
        return ""

    first = next_text()
    parse = _parsed if is_json(first, path) else str.strip
    if first and isinstance(parse(first), list | RequestError):
        opens = not first.strip("[{ ") or path.suffix.lower() == ".json"
        if opens or (first[0] == "[" and (first[-1] == "," or not isinstance(_parsed(next_text()), dict))):
            yield from _document("".join(line for _, line in raise_errors([*opening, *lines])), name_of(path))
            return
    for place, text in itertools.chain(opening, lines):
        if isinstance(text, RequestError):
            yield Located(place, text)
        elif text.strip():
            yield Located(place, parse(text))


def records_of(text: str, path: Path) -> list[tuple[str, Any]]:
    """Returns all the items of a text, or raises the first error."""
    return list(raise_errors(records(numbered(io.StringIO(text), path), path)))


def _parsed(line: str) -> Any:
    try:
        return json.loads(line.rstrip())
    except (RecursionError, ValueError) as error:
        return RequestError(_fault(error))


def _document(text: str, name: str) -> list[Located[Any]]:
    """An array, or indented objects in a row, as jq writes them."""
    values, end = [], 0
    try:
        while start := _NOT_SPACE.search(text, end):
            value, end = json.JSONDecoder().raw_decode(text, start.start())
            values.append(value)
    except (RecursionError, ValueError) as error:
        place = f"{name}, line {error.lineno}" if isinstance(error, json.JSONDecodeError) else name
        raise RequestError(f"{place}: {_fault(error)}") from error
    items = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    return [Located(f"{name}, item {number}", item) for number, item in enumerate(items, start=1)]


def _fault(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg} at column {error.colno})"
    return "the JSON is nested too deeply, or has a number that is too long"
