"""Runs functions in a process that has JAX's CUDA plugin, which compiles for a card that is not here.

The plugin is for an earlier JAX than the tests' own, it keeps to the first card that it compiles for, and a
compiler's error can abort the process.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import psutil
import pytest

COMPILER = str(Path(sys.prefix) / "gpu-compiler")  # scripts/test installs it there
ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}

needs_cuda_plugin = pytest.mark.skipif(sys.platform != "linux", reason="JAX's CUDA plugin is for Linux")

_MOST_BYTES = 2.5e9  # JAX keeps all that it has compiled, so a process that has grown past this is replaced

_processes = {}  # by card


def _prepare():
    sys.path.insert(0, COMPILER)
    os.environ.update(ENVIRONMENT)


def _resident_bytes():
    return psutil.Process().memory_info().rss


def in_cuda_process(function, card, *arguments, **options):
    """Calls `function(card, ...)` in that card's process. It prints the result, so `pytest -s` shows the figures."""
    if card not in _processes:
        context = multiprocessing.get_context("spawn")
        _processes[card] = ProcessPoolExecutor(1, context, _prepare)
    try:
        result = _processes[card].submit(function, card, *arguments, **options).result()
    except BrokenProcessPool:
        end_cuda_processes()
        raise
    if _processes[card].submit(_resident_bytes).result() > _MOST_BYTES:
        _processes.pop(card).shutdown()
    print(result)
    return result


def end_cuda_processes():
    """The next call gets a new process, with the environment variables of that moment."""
    while _processes:
        _processes.popitem()[1].shutdown()
