"""The items of a file: JSON Lines, a JSON array, or plain lines."""

import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.inputs.files import Placed, name_of, numbered, sound

_JSON_START = re.compile(r'\s*(\[\s*\{|\[|\{)\s*("|$)')
_NOT_SPACE = re.compile(r"\S")


def is_json(start: str, path: Path) -> bool:
    return path.suffix.lower() in (".json", ".jsonl", ".ndjson") or bool(_JSON_START.match(start))


def records(lines: Iterator[Placed[str]], path: Path) -> Iterator[Placed[Any]]:
    """Blank lines are skipped. It reads ahead only for JSON that spans lines."""
    opening: list[Placed[str]] = []
    for line in lines:
        opening.append(line)
        if isinstance(line.item, str) and line.item.strip():
            break
    else:
        yield from (line for line in opening if isinstance(line.item, RequestError))
        return
    first = str(opening[-1].item)
    parse = _parsed if is_json(first, path) else str.strip
    if isinstance(parse(first), list | RequestError):
        opening += lines
        if (items := _document(opening, path)) is not None:
            yield from items
            return
    for place, text in itertools.chain(opening, lines):
        if isinstance(text, RequestError):
            yield Placed(place, text)
        elif text.strip():
            yield Placed(place, parse(text))


def records_of(text: str, path: Path) -> list[tuple[str, Any]]:
    """All of them, or else the first error."""
    return list(sound(records(numbered(io.StringIO(text), path), path)))


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        return RequestError(f"not valid JSON ({error.msg} at column {error.pos + 1})")
    except (RecursionError, ValueError):
        return RequestError("the JSON is nested too deeply, or has a number that is too long")


def _document(lines: Sequence[Placed[str]], path: Path) -> list[Placed[Any]] | None:
    """An array, or indented objects in a row, as jq writes them. None for JSON Lines with a bad first line."""
    first, *rest = (line.strip() for _, line in lines if isinstance(line, str) and line.strip())
    opens_lines = first.strip("[{ ") and not first.endswith(",")
    if opens_lines and rest and isinstance(_parsed(rest[-1]), dict):
        return None
    text, values, end = "".join(line for _, line in sound(lines)), [], 0
    try:
        while start := _NOT_SPACE.search(text, end):
            value, end = json.JSONDecoder().raw_decode(text, start.start())
            values.append(value)
    except json.JSONDecodeError as error:
        raise RequestError(f"{name_of(path)}, line {error.lineno}: not valid JSON ({error.msg})") from error
    except (RecursionError, ValueError):
        return None
    items = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    return [Placed(f"{name_of(path)}, item {number}", item) for number, item in enumerate(items, start=1)]
