"""What the loop can be asked for."""

from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any

from jaxinfer.defaults import MAX_TOP_LOGPROBS
from jaxinfer.errors import ContextError, RequestError

_LARGE = 1e6  # far beyond any use, and far from overflowing float32
_INT32_MAX = 2**31 - 1

# Each value's kind, its test (which takes arrays too), and the same in words.
_RULES: dict[str, tuple[type, Callable[[Any], Any], str]] = {
    "max_tokens": (Integral, lambda n: n >= 1, "a whole number of at least 1"),
    "temperature": (Real, lambda x: (x >= 0) & (x <= _LARGE), "from 0 to 1e6"),
    "top_k": (Integral, lambda n: (n >= 0) & (n <= _INT32_MAX), f"a whole number from 0 (off) to {_INT32_MAX}"),
    "top_p": (Real, lambda x: (x > 0) & (x <= 1), "above 0 and at most 1"),
    "min_p": (Real, lambda x: (x >= 0) & (x <= 1), "from 0 to 1"),
    "repetition_penalty": (Real, lambda x: (x >= 1 / _LARGE) & (x <= _LARGE), "from 1e-6 to 1e6"),
    "frequency_penalty": (Real, lambda x: abs(x) <= _LARGE, "from -1e6 to 1e6"),
    "presence_penalty": (Real, lambda x: abs(x) <= _LARGE, "from -1e6 to 1e6"),
    "logit_bias": (Real, lambda x: abs(x) <= _LARGE, "from -1e6 to 1e6"),
    "top_logprobs": (Integral, lambda n: 0 <= n <= MAX_TOP_LOGPROBS, f"a whole number from 0 to {MAX_TOP_LOGPROBS}"),
    "seed": (Integral, lambda n: 0 <= n < 2**64, "a whole number from 0 to 2**64 - 1"),
}


def within_bounds(name: str, values: Any) -> Any:
    """For traced values, which cannot raise."""
    return _RULES[name][1](values)


def check_sampling_value(name: str, value: object) -> None:
    kind, within, bounds = _RULES[name]
    if isinstance(value, bool) or not isinstance(value, kind) or not within(value):
        raise RequestError(f"{name} must be {bounds}, not {value!r}")


def check_token_ids(ids: Iterable[Any], vocab_size: int) -> None:
    for token in ids:
        if isinstance(token, bool) or not isinstance(token, Integral):
            raise RequestError(f"a token id must be a whole number, not {token!r:.80}")
        if not 0 <= int(token) < vocab_size:
            raise RequestError(f"token id {token} is outside the vocabulary, 0 to {vocab_size - 1}")


def check_context(prompt_length: int, context_length: int, *, new_tokens: int) -> None:
    if prompt_length + new_tokens > context_length:
        including = ", output included" if new_tokens else ""
        raise ContextError(f"the prompt has {prompt_length} tokens, and the context holds {context_length}{including}")
