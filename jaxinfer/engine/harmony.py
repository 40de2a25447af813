"""gpt-oss replies in several messages, each on a channel. This writes them as other models write the same things.

The marks between them are special tokens, so plain decoding would run headers, thoughts and answer together.
"""

import json
import re

from jaxinfer.engine.text import Detokenizer
from jaxinfer.loading.tokenizer import Tokenizer


def speaks_harmony(tokenizer: Tokenizer) -> bool:
    return all(tokenizer.special_id(mark) is not None for mark in ("<|channel|>", "<|message|>", "<|end|>"))


class HarmonyDetokenizer:
    """It starts inside a header, as the template ends with the assistant's name."""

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
