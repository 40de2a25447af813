"""Incremental detokenizing, and stop strings. Streamed or not, every request's text is made here, so the two agree."""

import json
import re
from collections.abc import Callable, Sequence

from jaxinfer.text.tokenizer import Tokenizer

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


def uses_harmony(tokenizer: Tokenizer) -> bool:
    return all(tokenizer.special_id(mark) is not None for mark in ("<|channel|>", "<|message|>", "<|end|>"))


class HarmonyDetokenizer:
    """Detokenizes gpt-oss's Harmony format, and rewrites its channels as <think> and <tool_call> tags.

    The marks between its messages are special tokens, so plain decoding would run them together. It starts inside a
    header, as the template ends with the assistant's name.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._header, self._closing = tokenizer, b"", ""
        self._body: Detokenizer | None = None

    def push(self, token: int) -> str:
        spelling = self._tokenizer.spell(token)
        if self._body is None:
            self._header += spelling
            return self._open() if spelling == b"<|message|>" else ""
        if spelling not in (b"<|end|>", b"<|call|>", b"<|return|>"):
            return self._body.push(token)
        body, self._body = self._body, None
        return body.flush()

    def flush(self) -> str:
        """Text that never opened a message is the answer."""
        stray = "" if b"<|" in self._header else self._header.decode(errors="replace")
        return (self._body.flush() if self._body else "") + self._closing + stray

    def _open(self) -> str:
        """A message is closed only now, so that several thoughts in a row make one."""
        header, before = self._header.decode(errors="replace"), self._closing
        self._header, self._body, self._closing = b"", Detokenizer(self._tokenizer.decode, []), ""
        if called := re.search(r"to=(?:functions\.)?([^\s<]+)", header):
            self._closing = "}</tool_call>"
            return f'{before}<tool_call>{{"name": {json.dumps(called[1])}, "arguments": '
        if "<|channel|>analysis" in header:
            self._closing = "</think>"
            return "\n" if before == self._closing else f"{before}<think>"
        return before
