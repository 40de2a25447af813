"""The limits that a container or a service manager has put on this process, under cgroup v1 or v2."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MEMBERSHIPS = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")
# Past memory.high, a process is not killed, but Linux slows it to a crawl.
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
# The keys of memory.stat, in v2 and in v1, that count as used. The page cache does not, as it can be reclaimed.
_HELD = ("anon", "shmem", "total_rss", "total_shmem")


def memory_left() -> int | None:
    """The bytes that remain under the tightest memory limit, or None if there is no limit."""
    left = []
    for folder in _cgroup_folders("memory"):
        stated = (word for name in _MEMORY_LIMITS for word in _words(folder / name))
        if limits := [int(word) for word in stated if word.isdecimal()]:
            stats = _words(folder / "memory.stat")
            held = (int(count) for name, count in zip(stats[::2], stats[1::2], strict=False) if name in _HELD)
            left.append(max(min(limits) - sum(held), 0))
    return min(left, default=None)


def cpu_quota() -> float | None:
    """The tightest CPU quota, in cores, or None if there is no quota."""
    quotas = []
    for folder in _cgroup_folders("cpu"):
        times = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(times) == 2 and times[0].isdecimal():
            quotas.append(int(times[0]) / int(times[1]))
    return min(quotas, default=None)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yields the folders of the process's cgroup and of its ancestors.

    A container may see only its own cgroup, at the top of the mount.
    """
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIPS.read_text(errors="surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = PurePosixPath(path.lstrip("/"))
                top = _MOUNT / controller if controllers else _MOUNT
                yield from (top / level for level in (group, *group.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
