"""Detects a text that is far too long for the context. Tokenizing it whole would take 100 times its size in memory."""

from collections.abc import Callable, Sized
from typing import NamedTuple

from jaxinfer.errors import ContextError

_PIECE = 1 << 15  # characters
_TOKENS_PER_CUT = 64  # far more than cutting a text in two can add


class LengthLimit(NamedTuple):
    """The most tokens that a prompt can have."""

    tokens: int
    truncates: bool  # only the prompt's last tokens are wanted, so a long prompt is cut and not refused

    def enforce(self, text: str, encode: Callable[[str], Sized]) -> str:
        """Returns the text. If it is surely past the limit, cuts off its start (with `truncates`) or raises.

        Tokens are counted a piece at a time, from the end.
        """
        if len(text) <= 2 * _PIECE:
            return text
        count = 0
        for end in range(len(text), _PIECE, -_PIECE):
            if count > self.tokens:
                if self.truncates:
                    return text[end - _PIECE :]  # a piece more, so that the cut changes no token that is kept
                excess = f"far more than the {self.tokens} tokens that the context holds"
                estimate = count * len(text) // (len(text) - end)
                raise ContextError(
                    f"the prompt has {len(text)} characters, which is {excess}", estimate, self.tokens - 1
                )
            count += len(encode(text[end - _PIECE : end])) - _TOKENS_PER_CUT
        return text
