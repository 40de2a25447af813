"""Time limits on waiting for clients, which a shutdown can bring forward."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator


class Deadlines:
    """`asyncio.timeout`, for many waits at once."""

    def __init__(self) -> None:
        self._timeouts: set[asyncio.Timeout] = set()
        self._latest = math.inf

    @contextlib.asynccontextmanager
    async def within(self, seconds: float) -> AsyncIterator[None]:
        when = min(asyncio.get_running_loop().time() + seconds, self._latest)
        async with asyncio.timeout_at(when if when < math.inf else None) as timeout:
            self._timeouts.add(timeout)
            try:
                yield
            finally:
                self._timeouts.remove(timeout)

    def end_all_in(self, seconds: float) -> None:
        self._latest = asyncio.get_running_loop().time() + seconds
        for timeout in self._timeouts:
            if not timeout.expired():
                timeout.reschedule(min(timeout.when() or math.inf, self._latest))
