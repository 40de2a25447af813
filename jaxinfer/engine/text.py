"""Text from tokens as they arrive. Streamed or not, every request's text is made here, so the two agree."""

from collections.abc import Callable, Sequence

_BROKEN = "\ufffd"  # what a decoder makes of half a character
_CONTEXT_TOKENS = 8


class Detokenizer:
    """A token's text depends on those before it, so each is decoded at the end of a short window."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._window = list(prompt)
        self._context = 0  # tokens of the window that were there when it was last shortened
        self._shown = 0  # characters of its text that are already out
        self._shorten()

    def push(self, token: int) -> str:
        """The text that this token settles."""
        self._window.append(token)
        text = self._decode(self._window)
        settled = text.rstrip(_BROKEN)
        new, self._shown = settled[self._shown :], max(self._shown, len(settled))
        if new and settled == text:
            self._shorten()
        return new

    def flush(self) -> str:
        """Whatever was waiting for the rest of a character."""
        return self._decode(self._window)[self._shown :] if len(self._window) > self._context else ""

    def _shorten(self) -> None:
        """Keeps the fewest last tokens that start on a whole character."""
        for count in range(1, _CONTEXT_TOKENS + 1):
            text = self._decode(self._window[-count:])
            if text and _BROKEN not in text:
                break
        self._window = self._window[-count:]
        self._context, self._shown = len(self._window), len(text)


class StopScanner:
    """Passes text on up to the first stop string, and holds back whatever could still become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False

    def push(self, text: str) -> str:
        text = self._held + text
        starts = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        if starts:
            self.found, self._held = True, ""
            return text[: min(starts)]
        unsure = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops))
        safe = next(unsure, len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held
