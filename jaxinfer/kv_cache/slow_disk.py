"""Bounds the time that the engine spends waiting for a disk, as every stream waits with it."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_CREDIT_S = 1.0
_SHARE_OF_TIME = 0.05  # the fraction of wall time that a slow disk may take, once the credit is spent
# A disk that does as well as this spends no credit.
_USUAL_S = 0.01
_USUAL_BYTES_PER_S = 5e7


class DiskWaits:
    """Runs disk operations in a thread, and gives up on them once too many have been slow."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._reader = ThreadPoolExecutor(1, "jaxinfer-disk")
        self._credit_s = _MOST_CREDIT_S
        self._counted_at = time.monotonic()
        self._has_warned = False

    def ask(self, operation: Callable[[], T], size: int = 0) -> T | None:
        """Runs `operation` and returns its result, or None if the disk is too slow just now.

        `size` is the number of bytes that the operation transfers, which extends the time that it may take.
        """
        started = time.monotonic()
        usual_s = _USUAL_S + size / _USUAL_BYTES_PER_S
        self._credit_s = min(self._credit_s + _SHARE_OF_TIME * (started - self._counted_at), _MOST_CREDIT_S)
        self._counted_at = started
        if self._credit_s < _MOST_CREDIT_S / 10:
            return None
        try:
            future = self._reader.submit(operation)
        except RuntimeError:  # the interpreter is shutting down
            return None
        try:
            return future.result(self._credit_s + usual_s)
        except TimeoutError:
            future.cancel()
            if not self._has_warned:
                logger.warning("The disk of %s is slow, so snapshots are skipped while it is", self._folder)
            self._has_warned = True
            return None
        finally:
            self._credit_s -= max(time.monotonic() - started - usual_s, 0)
