"""What the operating system says about the CPU and its sockets."""

import ctypes
import functools
import logging
import os
import platform
import re
import subprocess
from pathlib import Path

logger = logging.getLogger(__name__)

_NUMA_NODES = Path("/sys/devices/system/node")
_THREAD_MEMORY = Path("/proc/thread-self/numa_maps")
_NVIDIA_DEVICE = Path("/dev/nvidiactl")
_SYSCTL = "/usr/sbin/sysctl"
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}  # glibc has no function for this system call
_MPOL_INTERLEAVE = 3


def cpu_model() -> str:
    names = re.findall(r"^(?:model name|model|CPU part)\s*: (.*)", _cpu_info(), re.MULTILINE)
    return " ".join(dict.fromkeys(names)) or platform.processor()


def cpu_flags() -> set[str]:
    """The CPU's features by the system's names, in lower case and without underscores. Windows gives none."""
    names = [name.rpartition(".")[2] for name, value in _sysctl("hw.optional").items() if value != "0"]
    if listed := re.search(r"^(?:flags|Features)\s*: (.*)", _cpu_info(), re.MULTILINE):
        names = listed[1].split()
    return {name.lower().replace("_", "") for name in names}


def performance_cores() -> int | None:
    """The number of a Mac's fast cores. None on any other machine."""
    levels = _sysctl("hw")
    # The first level is the fastest. Some chips call it "Super", and have their performance cores in the second.
    fast = [0, 1] if levels.get("hw.perflevel1.name") == "Performance" else [0]
    return sum(int(levels.get(f"hw.perflevel{level}.logicalcpu", 0)) for level in fast) or None


@functools.cache
def interleave_memory() -> None:
    """Spreads new memory over the NUMA nodes that this thread may run on. The threads that it starts do the same.

    Linux would put all the weights on the node of the thread that loads them, so the other sockets would add no
    bandwidth. A policy that the user has set, as with numactl, is kept.
    """
    if _NVIDIA_DEVICE.exists():  # the weights will be on the card
        return
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    nodes = {int(link.parent.name[4:]) for cpu in cpus for link in _NUMA_NODES.glob(f"node*/cpu{cpu}")}
    number = _SET_MEMPOLICY.get(platform.machine())
    if len(nodes) < 2 or number is None or _memory_policy() != "default":
        return
    words = max(nodes) // 64 + 1
    mask = sum(1 << node for node in nodes).to_bytes(8 * words, "little")
    if ctypes.CDLL(None).syscall(number, _MPOL_INTERLEAVE, mask, ctypes.c_ulong(64 * words + 1)) != 0:
        message = "Memory is not spread over the %d NUMA nodes, as set_mempolicy was refused; Docker needs %s"
        logger.warning(message, len(nodes), "--cap-add SYS_NICE")


def _memory_policy() -> str | None:
    try:
        with _THREAD_MEMORY.open() as mappings:
            return mappings.readline().split()[1]
    except OSError:
        return None


def _cpu_info() -> str:
    try:
        return Path("/proc/cpuinfo").read_text()
    except OSError:
        return ""


@functools.cache
def _sysctl(prefix: str) -> dict[str, str]:
    """macOS's values under that name. Empty on any other system."""
    if platform.system() != "Darwin":
        return {}
    listing = subprocess.run([_SYSCTL, prefix], capture_output=True, text=True, check=False).stdout
    return dict(re.findall(r"^(\S+): (.*)", listing, re.MULTILINE))
