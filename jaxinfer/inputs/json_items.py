"""Reads JSON Lines, a JSON array, or indented objects in a row, and tells those from plain text."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.inputs.files import (
    STANDARD_INPUT,
    Located,
    format_suffix,
    join_lines,
    name_of,
)

MAX_DEPTH = 64

_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'(\[\s*\{|\[|\{)\s*("|$)')
_NOT_SPACE = re.compile(r"\S")


class Lookahead:
    """Lines that can be looked at before they are read. It reads no further than asked, as a pipe may stall."""

    def __init__(self, lines: Iterator[Located[str]]) -> None:
        self._lines = lines
        self._held = list[Located[str]]()

    def __iter__(self) -> Iterator[Located[str]]:
        return itertools.chain(self._held, self._lines)

    def text(self, index: int) -> str:
        """Peeks at the non-blank line with that index. Returns it stripped, or "" past the end."""
        while (
            len(texts := [stripped for _, line in self._held if isinstance(line, str) and (stripped := line.strip())])
            <= index
        ):
            for line in self._lines:
                self._held.append(line)
                if isinstance(line.item, str) and line.item.strip():
                    break
            else:
                return ""
        return texts[index]

    def whole(self) -> str:
        """Reads all the remaining lines, and returns the file's whole text."""
        self._held += self._lines
        return join_lines(self._held)


def json_items(lines: Lookahead, path: Path) -> Iterator[Located[Any]] | None:
    """The file's items, or None if it is not JSON. Plain text may begin as JSON does, so the second line counts too."""
    first = lines.text(0)
    suffix = format_suffix(path)
    if suffix not in _SUFFIXES and not _JSON_START.match(first):
        return None
    # A pipe's writer may wait for the answer to a line, even a malformed one, before it sends the next.
    is_request = path == STANDARD_INPUT and first.startswith("{") and first.endswith("}")
    if not first or is_request or not isinstance(_parse_or_error(first), list | RequestError):
        is_text = suffix == ".txt" and lines.text(1) and not lines.text(1).startswith(("{", '"'))
        return None if is_text else _parse_lines(lines)

    only_opens = not first.strip("[{ ")
    has_more_items = isinstance(_parse_or_error(lines.text(1)), dict)
    is_document = only_opens or suffix == ".json" or (first[0] == "[" and (first[-1] == "," or not has_more_items))
    if not is_document and (has_more_items or suffix in _SUFFIXES):
        return None if suffix == ".txt" and first[-1] != "}" else _parse_lines(lines)
    try:
        return iter(_parse_document(lines.whole(), name_of(path)))
    except RequestError:
        if only_opens or suffix in _SUFFIXES or (first[-1] == "," and suffix != ".txt"):
            raise
        return None


def nests_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (
            node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list)
        )
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            return False
    return True


def _parse_lines(lines: Lookahead) -> Iterator[Located[Any]]:
    for place, line in lines:
        if isinstance(line, RequestError) or line.strip():
            yield Located(place, line if isinstance(line, RequestError) else _parse_or_error(line))


def _parse_or_error(line: str) -> Any:
    try:
        return json.loads(line.rstrip())
    except (RecursionError, ValueError) as error:
        return RequestError(_describe_error(error))


def _parse_document(text: str, name: str) -> list[Located[Any]]:
    """Parses a JSON array, or indented objects in a row as jq writes them, into items."""
    values = []
    end = 0
    try:
        while start := _NOT_SPACE.search(text, end):
            value, end = json.JSONDecoder().raw_decode(text, start.start())
            values.append(value)
    except (RecursionError, ValueError) as error:
        place = f"{name}, line {error.lineno}" if isinstance(error, json.JSONDecodeError) else name
        raise RequestError(f"{place}: {_describe_error(error)}") from error
    items = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    return [Located(f"{name}, item {number}", item) for number, item in enumerate(items, start=1)]


def _describe_error(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg} at column {error.colno})"
    return "the JSON is nested too deeply, or has a number that is too long"
