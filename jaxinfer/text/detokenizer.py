"""Incremental detokenizing, and stop strings. Streamed or not, every request's text is made here, so the two agree."""

from collections.abc import Callable, Sequence

from jaxinfer.text.parsers.events import Content, Event
from jaxinfer.text.parsers.reply import ReplyParser

_BROKEN = "\ufffd"  # what a decoder makes of half a character
_CONTEXT_TOKENS, _LONGEST_WINDOW = 8, 64


class Detokenizer:
    """Turns tokens into text one at a time. Each is decoded after a short window of those before it.

    The `DecodeStream` of `tokenizers` has no flush, so it loses the end of a reply that stops inside a character.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._window = list(prompt)
        self._context = 0  # tokens of the window that were there when it was last shortened
        self._shown = 0  # characters of its text that are already out
        self._shorten()

    def push(self, token: int) -> str:
        """Returns the text that this token completes."""
        self._window.append(token)
        if len(self._window) > _LONGEST_WINDOW and self._decode([token])[-1:] in ("", _BROKEN):
            return ""  # in a long run of invalid bytes, decoding the window for each one would take quadratic time
        text = self._decode(self._window)
        complete = text.rstrip(_BROKEN)
        new, self._shown = complete[self._shown :], max(self._shown, len(complete))
        if new and complete == text:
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

    def __init__(self, stops: Sequence[str], *, includes_stop: bool = False) -> None:
        self._stops, self._includes_stop = stops, includes_stop
        self._held = ""
        self.found: str | None = None
        self.is_active = True

    def push(self, text: str) -> str:
        text, stops = self._held + text, self._stops if self.is_active else ()
        if found := [(start, stop) for stop in stops if (start := text.find(stop)) >= 0]:
            (start, self.found), self._held = min(found), ""
            return text[: start + len(self.found) * self._includes_stop]
        unsure = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in stops))
        safe = next(unsure, len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class OutputText:
    """Turns a request's tokens into its text and, for a reply to a conversation, into the parser's events."""

    def __init__(self, detokenizer: Detokenizer, stops: StopScanner, parser: ReplyParser | None) -> None:
        self._detokenizer, self.stops, self._parser = detokenizer, stops, parser

    def push(self, token: int) -> tuple[str, list[Event]]:
        text, parser = self._detokenizer.push(token), self._parser
        if parser is None or (mark := parser.marks.get(token)) is None:
            return self._emit(text)
        # The mark takes the place of the token's own text, and whatever was held back comes before it.
        if parser.is_harmony:
            return self._scan(parser.push(mark))
        held = self.stops.flush()
        return held + text, parser.push(held + mark)

    def finish(self) -> tuple[str, list[Event]]:
        return self._emit("" if self.stops.found else self._detokenizer.flush(), last=True)

    def _emit(self, text: str, *, last: bool = False) -> tuple[str, list[Event]]:
        if self._parser and self._parser.is_harmony:
            return ("", []) if self.stops.found else self._scan(self._parser.push(text, last=last), last=last)
        text = self.stops.push(text) + (self.stops.flush() if last else "")
        return text, self._parser.push(text, last=last) if self._parser else []

    def _scan(self, events: list[Event], *, last: bool = False) -> tuple[str, list[Event]]:
        """Harmony's headers are not text, so there the text is the content alone, and stop strings apply to that."""
        content = "".join(event.text for event in events if isinstance(event, Content))
        text = self.stops.push(content) + (self.stops.flush() if last else "")
        return text, [*(event for event in events if not isinstance(event, Content)), *[Content(text)] * bool(text)]
