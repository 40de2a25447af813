"""The errors that a caller can do something about. Each message names the cause."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any


class JaxinferError(Exception):
    """The base class of jaxinfer's errors."""


class ModelError(JaxinferError, ValueError):
    """A model cannot be found, read or run as asked."""


class RequestError(JaxinferError, ValueError):
    """A prompt or a sampling value is out of bounds. Nothing was generated."""


class ContextError(RequestError):
    """A prompt is too long. It has `tokens` tokens, which may be an estimate, and could have `limit`."""

    def __init__(self, message: str, tokens: int = 0, limit: int = 0) -> None:
        super().__init__(message)
        self.tokens = tokens
        self.limit = limit


class HostError(JaxinferError):
    """A step failed on one of several hosts. The other hosts may be anywhere in that step, so no host can go on."""


class GenerationError(JaxinferError):
    """A request failed while it ran. `completions` holds its batch's results, with None for each failure."""

    def __init__(self, message: str, completions: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.completions = list(completions)


@contextlib.contextmanager
def prefix_errors_with(place: str) -> Iterator[None]:
    """Prefixes the message of a `RequestError` raised inside with `place`, such as a file and line, unless empty."""
    try:
        yield
    except RequestError as error:
        if place:
            error.args = (f"{place}: {error}",)
        raise error from None


@contextlib.contextmanager
def raise_as_host_error(spans_hosts: bool) -> Iterator[None]:
    """Turns any failure into a `HostError`, if there are several hosts."""
    try:
        yield
    except Exception as error:
        if not spans_hosts or isinstance(error, HostError):
            raise
        raise HostError(f"this host or another has failed ({first_line(error)}); start them all again") from error


@contextlib.contextmanager
def needing_extra(extra: str, feature: str) -> Iterator[None]:
    """Goes around the imports of an optional feature, and names the extra that installs what is missing."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise JaxinferError(f"{feature} needs {error.name}; install jaxinfer with its `{extra}` extra") from error


def check_count(
    name: str, value: object, least: int, most: float = math.inf, *, error: type[JaxinferError] = RequestError
) -> None:
    if type(value) is not int or not least <= value <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise error(f"{name} must be a whole number {bounds}, not {value!r:.80}")


def first_line(error: BaseException) -> str:
    """The first line of another library's error, to quote in a jaxinfer error."""
    return str(error).partition("\n")[0][:200] or type(error).__name__
