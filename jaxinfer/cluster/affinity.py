"""Finds what ties an HTTP request to a replica: its conversation, or a response that the replica has stored."""

import contextlib
import hashlib
import json
import re
from typing import Any, NamedTuple

_RESPONSE_PATH = re.compile(r"/responses/([^/]+)$")
_OPENING_CHARACTERS = 256  # of a raw prompt, which grows at its end


class Affinity(NamedTuple):
    conversation: bytes | None  # the same in every turn of one conversation
    stored_id: str | None  # of a response or an item, without its kind; it starts with its replica's id


def affinity_of(path: str, body: bytes) -> Affinity:
    """A body that cannot be read has no affinity. The replica that gets it will name the fault."""
    if found := _RESPONSE_PATH.search(path):
        return Affinity(None, _without_kind(found[1]))
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(body), dict):
            opening = _opening(fields) if path.endswith(("/completions", "/messages", "/responses")) else None
            conversation = None if opening is None else hashlib.sha256(json.dumps(opening).encode()).digest()
            return Affinity(conversation, _stored_id(fields))
    return Affinity(None, None)


def _opening(fields: dict[str, Any]) -> Any:
    """The user's first message. The system prompt would tell no conversations apart, and some clients vary it."""
    turns = fields.get("messages") or fields.get("input") or fields.get("prompt")
    if "prompt" in fields and isinstance(turns, str | list):
        return turns[:_OPENING_CHARACTERS]
    if not isinstance(turns, list):
        return turns
    content = next((turn.get("content") for turn in _objects(turns) if turn.get("role") == "user"), None)
    # Only the text, as clients move their cache markers, and send one message as a string or as parts.
    return "".join(str(part.get("text", "")) for part in _objects(content)) if isinstance(content, list) else content


def _stored_id(fields: dict[str, Any]) -> str | None:
    items = fields.get("input")
    references = (
        item.get("id") for item in _objects(items) if item.get("type") == "item_reference" or [*item] == ["id"]
    )
    given = fields.get("previous_response_id") or next(references, None)
    return _without_kind(given) if isinstance(given, str) else None


def _objects(items: Any) -> list[dict[str, Any]]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _without_kind(given: str) -> str:
    return given.partition("_")[2]
