"""The happens-before order within a cluster, kept in vector clocks.

An actor is anything that accesses memory at times of its own: a warp, a queue of asynchronous operations, or an
mbarrier that copies complete on. Each access is stamped with its actor and that actor's time. A warp's clock holds, for
each actor, the latest time that is ordered before the warp's next instruction. So the result does not depend on which
warp the executor happens to run first.
"""

import numpy as np

from tests.gpu.ptx.faults import require

# A clock has four views, as an access may need more than the plain order.
ORDERED = 0
PROXY_FENCED = 1  # a proxy fence has followed the access, so that copies and `wgmma` can see it
RELEASED = 2  # a fence of the cluster's scope has followed it
ACQUIRED = 3  # and then another, in a block that has waited for the first

_MOST_ACTORS = 512


class Clocks:
    """The clocks of a cluster's warps, which are the first actors."""

    def __init__(self, warps):
        self.times = np.zeros((warps, 4, _MOST_ACTORS), np.int32)  # [warp, view, actor]
        self.actors = warps
        self.tick(np.arange(warps))

    def new_actor(self):
        require(self.actors < _MOST_ACTORS, "too many barriers for the executor")
        self.actors += 1
        return self.actors - 1

    def blank(self):
        return np.zeros_like(self.times[0])

    def now(self, warps):
        return self.times[warps, ORDERED, warps]

    def tick(self, warps):
        self.times[warps, ORDERED, warps] += 1

    def release(self, warps, into):
        """Orders all that the warps have done before whoever later acquires that clock."""
        np.maximum(into, self.times[warps].max(axis=0), out=into)
        self.tick(warps)

    def acquire(self, warps, clock):
        self.times[warps] = np.maximum(self.times[warps], clock)

    def observe(self, warps, actor, time):
        """The warps have waited for an asynchronous actor to reach that time."""
        self.times[warps, ORDERED, actor] = np.maximum(self.times[warps, ORDERED, actor], time)

    def fence_proxy(self, warps):
        self.times[warps, PROXY_FENCED] = self.times[warps, ORDERED]
        self.tick(warps)

    def fence_cluster(self, warps):
        self.times[warps, ACQUIRED] = self.times[warps, RELEASED]
        self.times[warps, RELEASED] = self.times[warps, ORDERED]
        self.tick(warps)


class Queue:
    """Asynchronous operations that are committed in groups, and complete in order."""

    def __init__(self, clocks):
        self.actor = clocks.new_actor()
        self.open_group = 1  # the time of operations that are issued now
        self.last_used = 0
        self.completed = 0

    def issue(self):
        self.last_used = self.open_group
        return self.open_group

    def commit(self):
        self.open_group += 1

    def wait(self, most_pending):
        self.completed = max(self.completed, self.open_group - 1 - most_pending)


class AccessHistory:
    """The last write of each word of a block's shared memory, and each actor's last read of it.

    In both methods, `warps` issue the access, and `actors` and `times` stamp it. All broadcast against `words`.
    """

    def __init__(self, words):
        self.writers = np.zeros(words, np.int32)
        self.write_times = np.zeros(words, np.int32)
        self.needs_proxy_fence = np.zeros(words, bool)
        self.read_times = {}  # actor -> [words]

    def read(self, clocks, words, warps, actors, times, *, async_proxy):
        self._follow_last_write(clocks, words, warps, async_proxy, "reads")
        words, actors, times = np.broadcast_arrays(words, actors, times)
        for actor in range(actors.min(), actors.max() + 1):
            if actor not in self.read_times:
                self.read_times[actor] = np.zeros_like(self.write_times)
            by_actor = actors == actor
            self.read_times[actor][words[by_actor]] = times[by_actor]

    def write(self, clocks, words, warps, actors, times, *, async_proxy):
        self._follow_last_write(clocks, words, warps, async_proxy, "overwrites")
        for reader, read_times in self.read_times.items():
            is_ordered = clocks.times[warps, ORDERED, reader] >= read_times[words]
            require(is_ordered.all(), "a data race: it overwrites shared memory that may still be read")
        self.writers[words] = actors
        self.write_times[words] = times
        self.needs_proxy_fence[words] = not async_proxy

    def _follow_last_write(self, clocks, words, warps, async_proxy, verb):
        writers = self.writers[words]
        times = self.write_times[words]
        is_ordered = clocks.times[warps, ORDERED, writers] >= times
        require(is_ordered.all(), f"a data race: it {verb} shared memory whose last write it has not waited for")
        if async_proxy:
            is_fenced = clocks.times[warps, PROXY_FENCED, writers] >= times
            is_visible = is_fenced | ~self.needs_proxy_fence[words]
            require(is_visible.all(), f"it {verb} shared memory with no proxy fence since the last write")
