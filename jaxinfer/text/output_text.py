"""A request's text and its stop strings. Streamed or not, every request's text is made here, so both ways agree."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxinfer.text.detokenizer import Detokenizer
from jaxinfer.text.parsers.events import Content, Event
from jaxinfer.text.parsers.reply import ReplyParser

Shown = tuple[str, list[Event]]  # more text, and the parser's events for it


class StopScanner:
    """Passes text on up to the first stop string, and holds back whatever could still become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.strings = stops
        self.held = ""  # text held back; once a stop string is found, that string and all text after it
        self.found: str | None = None
        self.is_active = True

    def push(self, text: str) -> str:
        text = self.held + text
        stops = self.strings if self.is_active else ()
        if found := [(start, stop) for stop in stops if (start := text.find(stop)) >= 0]:
            safe_length, self.found = min(found)
        else:
            partial_starts = (
                start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in stops)
            )
            safe_length = next(partial_starts, len(text))
        self.held = text[safe_length:]
        return text[:safe_length]

    def ignore_found_stop(self) -> str:
        """Treats the stop string just found as ordinary text, scans on, and returns the text that this releases."""
        first = self.held[0]
        self.held = self.held[1:]
        self.found = None
        return first + self.push("")

    def flush(self) -> str:
        held = self.held
        self.held = ""
        return held


class _Piece(NamedTuple):
    text: str
    mark: str | None = None  # what the parser gets in place of a control token's text


class OutputText:
    """Turns a request's tokens into its text and, for a reply to a conversation, into the parser's events.

    A stop string counts after any thought, and only if `may_end_before` agrees. That function is given the stop string
    with the text that follows it.
    """

    def __init__(
        self,
        detokenizer: Detokenizer,
        stops: StopScanner,
        parser: ReplyParser | None,
        *,
        includes_stop: bool = False,
        may_end_before: Callable[[str], bool] = lambda _: True,
    ) -> None:
        self._detokenizer = detokenizer
        self.stops = stops
        self._parser = parser
        self._includes_stop = includes_stop
        self._may_end_before = may_end_before
        self._undecided = _Undecided()

    def push(self, token: int) -> Shown:
        mark = self._parser.marks.get(token) if self._parser else None
        return self._take(_Piece(self._detokenizer.push(token), mark))

    def finish(self) -> Shown:
        return self._take(_Piece("" if self.stops.found else self._detokenizer.flush()), last=True)

    def _take(self, piece: _Piece, *, last: bool = False) -> Shown:
        parser = self._parser
        if parser and parser.is_harmony:
            return self._take_harmony(parser.push(piece.mark or piece.text, last=last), last=last)
        if parser and self.stops.strings and not parser.is_in_answer:
            return self._take_thought(parser, piece, last=last)
        return self._take_answer(piece, last=last)

    def _take_thought(self, parser: ReplyParser, piece: _Piece, *, last: bool) -> Shown:
        events, unread = parser.push_thought(piece.mark or piece.text, last=last)
        self._undecided.add(piece)
        text = self._undecided.release(keep=len(unread))
        if not parser.is_in_answer:
            return text, events
        shown = [self._take_answer(answer) for answer in self._undecided.pieces if not self.stops.found]
        return _concatenate([(text, events), *shown, self._take_answer(_Piece(""), last=last)])

    def _take_answer(self, piece: _Piece, *, last: bool = False) -> Shown:
        def parse(text: str, *, last: bool = False) -> Shown:
            return text, self._parser.push(text, last=last) if self._parser else []

        if piece.mark and self._parser:  # whatever was held back comes before it
            held = self.stops.flush()
            return held + piece.text, self._parser.push(held + piece.mark)
        shown = self._scan(piece.text, parse, last=last)
        return _concatenate([shown, parse("", last=True)]) if last else shown

    def _take_harmony(self, events: list[Event], *, last: bool) -> Shown:
        """Applies the stop strings to Harmony's events. Headers are not text, so the text is the content alone."""
        content = "".join(event.text for event in events if isinstance(event, Content))
        text, _ = self._scan(content, lambda text: (text, []), last=last)
        other_events: list[Event] = [event for event in events if not isinstance(event, Content)]
        return text, [*other_events, Content(text)] if text else other_events

    def _scan(self, text: str, show: Callable[[str], Shown], *, last: bool) -> Shown:
        """Shows the text up to the first stop string that counts."""
        stops = self.stops
        if stops.found:
            return "", []
        shown = [show(stops.push(text))]
        while stops.found and not self._may_end_before(stops.held):
            shown.append(show(stops.ignore_found_stop()))
        if stops.found and self._includes_stop:
            shown.append(show(stops.found))
        elif last and not stops.found:
            shown.append(show(stops.flush()))
        return _concatenate(shown)


class _Undecided:
    """The pieces that may be the end of a thought, or the start of the answer."""

    def __init__(self) -> None:
        self.pieces = deque[_Piece]()
        self._length = 0  # characters that the parser got for these pieces

    def add(self, piece: _Piece) -> None:
        self.pieces.append(piece)
        self._length += len(piece.mark or piece.text)

    def release(self, keep: int) -> str:
        """Removes all but the last `keep` characters that the parser got, and returns the removed text."""
        texts = []
        while (excess := self._length - keep) > 0:
            piece = self.pieces.popleft()
            if not piece.mark and len(piece.text) > excess:
                self.pieces.appendleft(_Piece(piece.text[excess:]))
                piece = _Piece(piece.text[:excess])
            texts.append(piece.text)
            self._length -= len(piece.mark or piece.text)
        return "".join(texts)


def _concatenate(parts: Sequence[Shown]) -> Shown:
    return "".join(text for text, _ in parts), [event for _, events in parts for event in events]
