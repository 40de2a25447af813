"""Incremental detokenizing."""

from collections.abc import Callable, Sequence

_BROKEN = "\ufffd"  # what a decoder makes of half a character
_CONTEXT_TOKENS = 8
_LONGEST_WINDOW = 64


class Detokenizer:
    """Turns tokens into text one at a time. Each token is decoded after a short window of earlier tokens.

    The `DecodeStream` of `tokenizers` has no flush, so it loses the end of a reply that stops inside a character.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._window = list(prompt)
        self._context = 0  # tokens of the window that were there when it was last shortened
        self._shown = 0  # characters of the window's text that have been returned already
        self._shorten()

    def push(self, token: int) -> str:
        """Returns the text that this token completes."""
        self._window.append(token)
        if len(self._window) > _LONGEST_WINDOW and self._decode([token])[-1:] in ("", _BROKEN):
            return ""  # in a long run of invalid bytes, decoding the window for each one would take quadratic time
        text = self._decode(self._window)
        complete = text.rstrip(_BROKEN)
        new = complete[self._shown :]
        self._shown = max(self._shown, len(complete))
        if new and complete == text:
            self._shorten()
        return new

    def flush(self) -> str:
        """Returns the text that was held back while waiting for the rest of a character."""
        return self._decode(self._window)[self._shown :] if len(self._window) > self._context else ""

    def _shorten(self) -> None:
        """Shortens the window to the fewest last tokens that start on a whole character."""
        for count in range(1, _CONTEXT_TOKENS + 1):
            text = self._decode(self._window[-count:])
            if text and _BROKEN not in text:
                break
        self._window = self._window[-count:]
        self._context = len(self._window)
        self._shown = len(text)
