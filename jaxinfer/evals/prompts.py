"""Files of prompts, as people and their tools save them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxinfer.errors import RequestError
from jaxinfer.evals.files import is_json, json_records, lines_of, read_text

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


def read_prompts(path: Path) -> list[FilePrompt]:
    """Reads JSON Lines, a JSON array, or plain text with a prompt on each line.

    A JSON item is a string, or an object with "prompt" or "messages" and perhaps "category".
    """
    text = read_text(path)
    if is_json(text, path):
        prompts = [_from_json(item, place) for place, item in json_records(text, path)]
    else:
        prompts = [FilePrompt(line.strip(), "all", place) for place, line in lines_of(text, path)]
    if not prompts:
        raise RequestError(f"{path} holds no prompts")
    return prompts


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
