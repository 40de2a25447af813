"""Text and JSON files, as people and their tools save them."""

import json
from pathlib import Path
from typing import Any

from jaxinfer.errors import RequestError

Records = list[tuple[str, Any]]  # each with where it stands, for messages


def decode_text(data: bytes, name: str) -> str:
    """Takes UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and any line ends."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RequestError(f"{name}, line {line}: this is not UTF-8 text; save it as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror}") from error


def is_json(text: str, path: Path) -> bool:
    start = "".join(text[:200].split())
    return path.suffix.lower() in (".json", ".jsonl", ".ndjson") or start.startswith(('{"', "[{", '["'))


def lines_of(text: str, path: Path) -> Records:
    """Those that are not blank."""
    return [(f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]


def json_records(text: str, path: Path) -> Records:
    """From JSON Lines, or a JSON array."""
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if text.lstrip().startswith("[") and error.msg != "Extra data":
            raise RequestError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from error
        return [(place, _parse_line(line, place)) for place, line in lines_of(text, path)]
    items = whole if isinstance(whole, list) else [whole]
    return [(f"{path}, item {number}", item) for number, item in enumerate(items, start=1)]


def _parse_line(line: str, place: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise RequestError(f"{place}: not valid JSON ({error.msg} at column {error.colno})") from error
