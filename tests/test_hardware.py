"""The NUMA nodes are a made-up folder. The system call is real, and Linux leaves out the nodes that it lacks."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jaxinfer import hardware

pytestmark = pytest.mark.skipif(not Path("/proc/thread-self/numa_maps").exists(), reason="needs Linux with NUMA")


@pytest.mark.parametrize(("cpus", "policy"), [({0, 70}, "interleave"), ({0, 1}, "default")])
def test_memory_is_interleaved_only_if_the_threads_span_sockets(tmp_path, monkeypatch, cpus, policy):
    for link in ("node0/cpu0", "node0/cpu1", "node1/cpu70"):
        (tmp_path / link).mkdir(parents=True)
    monkeypatch.setattr(hardware, "_NUMA_NODES", tmp_path)
    monkeypatch.setattr(hardware, "_NVIDIA_DEVICE", tmp_path / "none")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: cpus)

    with ThreadPoolExecutor(1) as thread:  # the policy ends with that thread
        thread.submit(hardware.interleave_memory.__wrapped__).result()
        mappings = thread.submit(Path("/proc/thread-self/numa_maps").read_text).result()
    assert mappings.split()[1].startswith(policy)
