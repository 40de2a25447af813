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
        if self._body:
            return self.flush() if spelling in (b"<|end|>", b"<|call|>", b"<|return|>") else self._body.push(token)
        if spelling != b"<|message|>":
            self._header += spelling
            return ""
        header, self._header = self._header.decode(errors="replace"), b""
        self._body, opening, self._closing = Detokenizer(self._tokenizer.decode, []), "", ""
        if called := re.search(r"to=(?:functions\.)?([^\s<]+)", header):
            opening, self._closing = f'<tool_call>{{"name": {json.dumps(called[1])}, "arguments": ', "}</tool_call>"
        elif "<|channel|>analysis" in header:
            opening, self._closing = "<think>", "</think>"
        return opening

    def flush(self) -> str:
        """Ends the message. Text that never opened one is the answer."""
        if self._body is None:
            return "" if b"<|" in self._header else self._header.decode(errors="replace")
        body, self._body = self._body, None
        return body.flush() + self._closing
