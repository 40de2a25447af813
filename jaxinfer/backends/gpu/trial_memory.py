"""How much of the card's memory the trials' processes can have, beside this process."""

import os
from typing import Any

import jax

from jaxinfer.defaults import MEMORY_FRACTION_VARIABLES

_JAX_FRACTION = 0.75  # of the card, unless a variable sets it
_BYTES_EACH = 2**30  # for a process's context and its compiler's own trials
_RUNNING_BYTES = 2 * 2**30  # for this process's context, and the arrays of the one trial that runs
_FEWEST_PROCESSES = 4  # for the trials to go on while weights load


def processes_that_fit(*, has_whole_card: bool) -> int:
    share = _memory_stats().get("bytes_limit", 2**40)
    total = share / _fraction()
    spare = total if has_whole_card else total - share
    return int(spare - _RUNNING_BYTES) // _BYTES_EACH


def leaves_little_room() -> bool:
    return processes_that_fit(has_whole_card=False) < _FEWEST_PROCESSES


def is_card_untouched() -> bool:
    """Whether JAX has yet to make its first allocation, at which it takes its whole share."""
    return not _memory_stats().get("num_allocs")


def _fraction() -> float:
    values = (os.environ.get(name) for name in MEMORY_FRACTION_VARIABLES)
    return next((float(value) for value in values if value), _JAX_FRACTION)


def _memory_stats() -> dict[str, Any]:
    return jax.local_devices()[0].memory_stats() or {}
