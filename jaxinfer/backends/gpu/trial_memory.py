"""How much of the card's memory the trials' processes can have, beside this process."""

import os
from typing import Any

import jax

from jaxinfer.defaults import MEMORY_FRACTION_VARIABLES

_JAX_FRACTION = 0.75  # of the card, unless a variable sets it
_BYTES_EACH = 2**30  # for a process's context and its compiler's autotuning
_RUNNING_BYTES = 2 * 2**30  # for this process's context, and the arrays of the one trial that runs
_FEWEST_PROCESSES = 4  # that must fit beside JAX's share, for the trials to go on while weights load


def processes_that_fit(*, has_whole_card: bool) -> int:
    """Returns how many trial processes fit in GPU memory: beside JAX's share, or in all of it if `has_whole_card`."""
    jax_bytes = _memory_stats().get("bytes_limit", 2**40)
    total_bytes = jax_bytes / _jax_memory_fraction()
    spare_bytes = total_bytes if has_whole_card else total_bytes - jax_bytes
    return int(spare_bytes - _RUNNING_BYTES) // _BYTES_EACH


def has_little_spare_memory() -> bool:
    """Whether JAX's share of GPU memory leaves too little for the trials to run beside it."""
    return processes_that_fit(has_whole_card=False) < _FEWEST_PROCESSES


def is_card_untouched() -> bool:
    """Whether JAX has yet to make its first allocation, at which it takes its whole share."""
    return not _memory_stats().get("num_allocs")


def _jax_memory_fraction() -> float:
    values = (os.environ.get(name) for name in MEMORY_FRACTION_VARIABLES)
    return next((float(value) for value in values if value), _JAX_FRACTION)


def _memory_stats() -> dict[str, Any]:
    return jax.local_devices()[0].memory_stats() or {}
