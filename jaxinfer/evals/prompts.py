"""Files of prompts, as people and their tools save them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxinfer.errors import RequestError

BUILT_IN_PROMPTS = Path(__file__).with_name("prompts.jsonl")


@dataclass(frozen=True)
class FilePrompt:
    content: str | list[Any]  # text, or a conversation
    category: str
    place: str  # where it stands, for messages

    def for_model(self, *, raw: bool = False) -> str | list[Any]:
        """Text becomes a user's message, unless `raw`."""
        return (
            [{"role": "user", "content": self.content}] if isinstance(self.content, str) and not raw else self.content
        )


def decode_text(data: bytes, name: str) -> str:
    """Takes UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and any line ends."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RequestError(f"{name}, line {line}: this is not UTF-8 text; save it as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_prompts(path: Path) -> list[FilePrompt]:
    """Reads JSON Lines, a JSON array, or plain text with a prompt on each line.

    A JSON item is a string, or an object with "prompt" or "messages" and perhaps "category".
    """
    text = decode_text(path.read_bytes(), str(path))
    lines = [(f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _looks_like_json(text):
        prompts = [_from_json(item, place) for place, item in _json_items(text, lines, path)]
    else:
        prompts = [FilePrompt(line.strip(), "all", place) for place, line in lines]
    if not prompts:
        raise RequestError(f"{path} holds no prompts")
    return prompts


def _looks_like_json(text: str) -> bool:
    return "".join(text[:200].split()).startswith(('{"', "[{", '["'))


def _json_items(text: str, lines: list[tuple[str, str]], path: Path) -> list[tuple[str, Any]]:
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if text.lstrip().startswith("[") and error.msg != "Extra data":
            raise RequestError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from error
        return [(place, _parse_line(line, place)) for place, line in lines]
    items = whole if isinstance(whole, list) else [whole]
    return [(f"{path}, item {number}", item) for number, item in enumerate(items, start=1)]


def _parse_line(line: str, place: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise RequestError(f"{place}: not valid JSON ({error.msg} at column {error.colno})") from error


def _from_json(item: Any, place: str) -> FilePrompt:
    record = {"prompt": item} if isinstance(item, str) else item
    if isinstance(record, dict):
        category = str(record.get("category") or "all")
        if isinstance(record.get("prompt"), str) and record.get("messages") is None:
            return FilePrompt(record["prompt"], category, place)
        messages = record.get("messages") if record.get("prompt") is None else None
        if isinstance(messages, list) and all(isinstance(message, dict) for message in messages):
            return FilePrompt(messages, category, place)
    raise RequestError(f'{place}: expected text under "prompt" or objects under "messages", and found {item!r:.80}')
