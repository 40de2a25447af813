"""Files of prompts."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.inputs.files import Located, name_of, raise_errors, read_lines, records

BUILT_IN_PROMPTS = Path(__file__).with_name("prompts.jsonl")


@dataclass(frozen=True)
class FilePrompt:
    """A prompt or a conversation from a file, with its category."""

    content: str | list[Any]  # text, or a conversation
    category: str
    place: str  # where it stands, for messages

    def for_model(self, *, raw: bool = False) -> str | list[Any]:
        """Text becomes a user's message, unless `raw`."""
        is_message = isinstance(self.content, str) and not raw
        return [{"role": "user", "content": self.content}] if is_message else self.content


def stream_prompts(path: Path) -> Iterator[Located[FilePrompt]]:
    """A plain line is a prompt. A JSON item is a string, or an object with "prompt" or "messages"."""
    place = None
    for place, item in records(read_lines(path), path):
        yield Located(place, item if isinstance(item, RequestError) else _as_prompt(item, place))
    if place is None:
        raise RequestError(f"{name_of(path)} holds no prompts")


def read_prompts(path: Path) -> list[FilePrompt]:
    """Returns all of a file's prompts, or raises the first error."""
    return [prompt for _, prompt in raise_errors(stream_prompts(path))]


def _as_prompt(item: Any, place: str) -> FilePrompt | RequestError:
    record = {"prompt": item} if isinstance(item, str) else item
    if isinstance(record, dict):
        category = str(record.get("category") or "all")
        if isinstance(record.get("prompt"), str) and record.get("messages") is None:
            return FilePrompt(record["prompt"], category, place)
        messages = record.get("messages") if record.get("prompt") is None else None
        if isinstance(messages, list) and messages and all(isinstance(message, dict) for message in messages):
            return FilePrompt(messages, category, place)
    return RequestError(f'expected text under "prompt" or objects under "messages", and found {item!r:.80}')
