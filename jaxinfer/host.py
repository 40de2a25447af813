"""Facts about the machine that the process runs on."""

import atexit
import ctypes
import functools
import logging
import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import platformdirs
import psutil

from jaxinfer.cgroups import cpu_quota, memory_left
from jaxinfer.filesystem import writable_by_others
from jaxinfer.hardware import cpu_model, performance_cores

logger = logging.getLogger(__name__)

# The options of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8

_FEWEST_POOL_THREADS = 2  # with one, a program that waits for another of its own parts could wait for ever


class _Share(NamedTuple):
    cpus: float
    memory_bytes: int


_share: _Share | None = None


def cache_folder() -> Path:
    """Where compiled code is kept. It is safe to delete."""
    return _trusted_folder(platformdirs.user_cache_path("jaxinfer").absolute())


@functools.cache
def _trusted_folder(wanted: Path) -> Path:
    """Returns `wanted`, or a private temporary folder if `wanted` cannot be made or another user can write to it.

    Loading compiled code runs that code, so no other user may be able to plant any.
    """
    try:
        for folder in (wanted.parent, wanted):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if (exposed := writable_by_others(wanted)) is None:
            return wanted.resolve()
        reason = f"another user can write to {exposed}"
    except OSError as error:
        reason = f"it cannot be made ({error.strerror})"
    logger.warning("Compiling everything afresh, and not using %s, as %s; see XDG_CACHE_HOME", wanted, reason)
    private = tempfile.mkdtemp(prefix="jaxinfer-")
    atexit.register(shutil.rmtree, private, ignore_errors=True)
    return Path(private)


def take_share(cpus: float, memory_bytes: float) -> None:
    """Keeps this process to a part of a machine that it shares. It must come before JAX first runs anything."""
    global _share
    _share = _Share(cpus, int(memory_bytes))
    limit_thread_pools()


def limit_thread_pools() -> None:
    """Sizes XLA's and the tokenizer's pools, which would otherwise have a thread for each core of the machine."""
    for variable in ("PJRT_NPROC", "RAYON_NUM_THREADS"):
        os.environ.setdefault(variable, str(max(usable_cpus(), _FEWEST_POOL_THREADS)))


def keep_freed_memory() -> None:
    """Has glibc keep what a step frees, or each step would fault in the pages of its logits again."""
    _set_malloc_options({_M_TRIM_THRESHOLD: 2**28, _M_TOP_PAD: 2**26, _M_MMAP_THRESHOLD: 2**25})


def keep_all_freed_memory() -> None:
    """The same for a training step's gigabytes, which only the main arena can hold. Call it before JAX starts."""
    _set_malloc_options({_M_TRIM_THRESHOLD: -1, _M_MMAP_MAX: 0, _M_ARENA_MAX: 1})


def _set_malloc_options(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


def available_memory() -> int:
    """The bytes that this process can still take, within its container's limit and its share."""
    available = psutil.virtual_memory().available
    left = memory_left()
    if _share:
        available = min(available, max(_share.memory_bytes - psutil.Process().memory_info().rss, 0))
    return available if left is None else min(available, left)


def usable_cpus() -> int:
    """The threads that this process can keep running, within its container's quota and its share."""
    threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(threads, performance_cores() or threads)  # each kernel would wait for a Mac's slow cores
    return max(1, min(threads, round(cpu_quota() or threads), int(_share.cpus) if _share else threads))


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def processor_name() -> str:
    """The CPU's model, and how many of its threads this process may use."""
    return f"{cpu_model()}, {usable_cpus()} threads"


def format_bytes(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
