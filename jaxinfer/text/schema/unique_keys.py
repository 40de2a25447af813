"""Masks a key that its object already has. A grammar cannot do that, and would count the repeat for `minProperties`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxinfer.text.json_schema import as_list, schemas_in

_QUOTE, _BACKSLASH = b'"\\'


def needs_unique_keys(schema: Mapping[str, Any]) -> bool:
    """Whether `minProperties` may ask for two keys that the schema does not name."""
    return any(
        isinstance(least := inner.get("minProperties"), int) and least >= len(as_list(inner.get("required"))) + 2
        for inner in schemas_in(schema)
    )


class _Place(NamedTuple):
    """The state of a scan through partly written JSON. Text outside any object is skipped."""

    open_keys: tuple[frozenset[bytes] | None, ...] = ()  # each open object's keys, or None for an array
    expects_key: bool = False
    string: bytes | None = None  # the open string so far if it is a key, b"" if a value, None outside a string
    is_escaped: bool = False

    def after(self, data: bytes) -> "_Place | None":
        """Returns the state after `data`, or None if `data` completes a key that its object already has."""
        open_keys, expects_key, string, is_escaped = self
        for byte in data:
            if string is not None and byte < 0x20:  # this was no JSON, but a thought or other text
                open_keys, expects_key, string, is_escaped = _Place()
            elif string is not None and (is_escaped or byte != _QUOTE):
                string += bytes([byte]) if expects_key else b""
                is_escaped = byte == _BACKSLASH and not is_escaped
            elif string is not None:
                if expects_key and (keys := open_keys[-1]) is not None:
                    if string in keys:
                        return None
                    open_keys = (*open_keys[:-1], keys | {string})
                string = None
                expects_key = False
            elif byte == ord("{"):
                open_keys = (*open_keys, frozenset())
                expects_key = True
            elif open_keys and byte == _QUOTE:
                string = b""
            elif open_keys and byte in b"[]},":
                open_keys = (*open_keys, None) if byte == ord("[") else open_keys[:-1] if byte in b"]}" else open_keys
                expects_key = byte == ord(",") and open_keys[-1] is not None
        return _Place(open_keys, expects_key, string, is_escaped)


@dataclass(frozen=True)
class UniqueKeys:
    """Tracks the keys of the JSON in a reply. Like a `Constraint`, it is immutable."""

    spellings: Sequence[bytes]
    with_quote: Sequence[int]  # the tokens that may end a key
    with_two_quotes: Sequence[int]  # the tokens that may both begin and end a key
    thought_tokens: Sequence[int]  # the tokens that open and close a thought, if the model has them
    place: _Place | None  # None inside a thought

    @classmethod
    def at_start(cls, spellings: Sequence[bytes], thought_tokens: Sequence[int], *, in_thought: bool) -> "UniqueKeys":
        with_quote = [token for token, spelling in enumerate(spellings) if _QUOTE in spelling]
        with_two_quotes = [token for token in with_quote if spellings[token].count(_QUOTE) > 1]
        place = None if in_thought and thought_tokens else _Place()
        return cls(spellings, with_quote, with_two_quotes, thought_tokens, place)

    def after(self, token: int) -> "UniqueKeys":
        if token in self.thought_tokens:
            return replace(self, place=None if token == self.thought_tokens[0] else _Place())
        return self if self.place is None else replace(self, place=self.place.after(self.spellings[token]) or _Place())

    def forbidden_tokens(self) -> list[int]:
        if self.place is None:
            return []
        is_in_key = self.place.expects_key and self.place.string is not None
        tokens = self.with_quote if is_in_key else self.with_two_quotes
        return [token for token in tokens if self.place.after(self.spellings[token]) is None]
