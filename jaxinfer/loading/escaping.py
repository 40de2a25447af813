"""Keeps a control token's spelling in a message from becoming the token, with which it could forge a turn.

A marker is put inside each such spelling before the chat template sees it. What then still spells a control token was
written by the template. The codec removes the markers, and encodes what they were in as ordinary text.
"""

import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

MARKER = secrets.token_hex(8)  # no client can guess it, and a template's `tojson` and `trim` leave it whole


def escape(value: Any, spellings: Iterable[str]) -> Any:
    """Marks those spellings in every string of a JSON-like value."""
    strings: list[str] = []
    _map_strings(strings.append, value)
    everything = "\n".join(strings)
    present = [spelling for spelling in spellings if spelling in everything]

    def mark(text: str) -> str:
        for spelling in present:
            text = text.replace(spelling, spelling[0] + MARKER + spelling[1:])
        return text

    return _map_strings(mark, value) if present else value


def unescape(text: str) -> str:
    return text.replace(MARKER, "")


def _map_strings(function: Callable[[str], Any], value: Any) -> Any:
    if isinstance(value, str):
        return function(value)
    if isinstance(value, Mapping):
        return {_map_strings(function, key): _map_strings(function, item) for key, item in value.items()}
    return [_map_strings(function, item) for item in value] if isinstance(value, Sequence) else value
