"""Containers' limits, in files laid out as Linux has them."""

import os

import pytest

from jaxinfer import LLM, cgroups, host

_V1 = {"cpu.cfs_quota_us": "300000\n", "cpu.cfs_period_us": "100000\n"}
_V1 |= {"memory.limit_in_bytes": "50000000\n", "memory.stat": "cache 9\nrss 1\ntotal_cache 9\ntotal_rss 20000000\n"}
_V2 = {
    "cpu.max": "300000 100000\n",
    "memory.max": "50000000\n",
    "memory.stat": "anon 15000000\nfile 9\nshmem 5000000\n",
}
_UNLIMITED = {"cpu.max": "max 100000\n", "memory.max": "max\n", "cpu.cfs_quota_us": "-1\n"}
_UNLIMITED |= {"cpu.cfs_period_us": "100000\n", "memory.limit_in_bytes": "9223372036854771712\n"}
LAYOUTS = {  # /proc/self/cgroup, and the files of some folders
    "v1, in a container": ("4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n0::/\n", {"memory": _V1, "cpu": _V1}),
    "v1, a service": ("4:memory:/a/b\n3:cpu,cpuacct:/a\n", {"memory/a": _V1, "memory/a/b": _UNLIMITED, "cpu/a": _V1}),
    "v2, in a container": ("0::/\n", {"": _V2}),
    "v2, a service with MemoryHigh": ("0::/a\n", {"a": _V2 | {"memory.max": "max\n", "memory.high": "50000000\n"}}),
    "v2, under a limited parent": ("0::/pod/app\n", {"pod": _V2, "pod/app": _UNLIMITED}),
}


@pytest.fixture
def enter(tmp_path, monkeypatch):
    def enter(memberships, folders):
        (tmp_path / "cgroup").write_text(memberships)
        for folder, files in folders.items():
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                (tmp_path / folder / name).write_text(text)
        monkeypatch.setattr(cgroups, "_MEMBERSHIPS", tmp_path / "cgroup")
        monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))

    return enter


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_memory_and_threads_follow_the_limit(enter, layout):
    enter(*layout)
    assert (host.available_memory(), host.usable_cpus()) == (30_000_000, 3)


def test_with_no_limit_they_follow_the_host(enter):
    enter("4:memory:/\n3:cpu:/\n0::/\n", dict.fromkeys(["", "memory", "cpu"], _UNLIMITED))
    assert (host.available_memory() > 10**8, host.usable_cpus()) == (True, 64)


def test_the_cache_is_sized_by_it(enter, tiny):
    enter(*LAYOUTS["v1, in a container"])
    assert 10e6 < LLM(tiny, draft="none", max_batch=1024).cache_bytes <= 15e6
