"""Runs a launch. Clusters run in step until they disagree, and a cluster's warpgroups take turns whenever one waits."""

import math
import re

import numpy as np

from tests.gpu.ptx.counts import Counts
from tests.gpu.ptx.faults import Fault, require
from tests.gpu.ptx.instruction_set import BLOCKED, instruction
from tests.gpu.ptx.machine import ALL_THREADS, THREADS, Cluster, Diverged, uniform
from tests.gpu.ptx.memory import GlobalMemory
from tests.gpu.ptx.synchronization import check_exit

_MOST_IN_STEP = 64  # with more, a register outgrows the CPU's cache
_COLLECTIVE = re.compile(r"\.sync|\.aligned|_group|^ret")
_PREDICATE = np.dtype(bool)


def execute(code, launch, arrays, writable):
    """Changes the arrays whose indices are in `writable`. Returns the `Counts`."""
    memory = GlobalMemory(arrays, writable)
    counts = Counts(executions=[0] * len(code.instructions))
    clusters = launch.blocks // math.prod(launch.cluster)
    with np.errstate(all="ignore"):
        for first in range(0, clusters, _MOST_IN_STEP):
            numbers = np.arange(first, min(first + _MOST_IN_STEP, clusters))
            _run_to_end(Cluster(code, launch, memory, counts, numbers))
    counts.distinct_bytes = memory.distinct_bytes_read
    counts.summarize(code)
    return counts


def _run_to_end(cluster):
    try:
        while running := [warpgroup for warpgroup in cluster.warpgroups if warpgroup.paths]:
            progress = [_run_until_blocked(warpgroup) for warpgroup in running]
            if not any(progress):
                waits = {cluster.code.instructions[_next_place(warpgroup)].text for warpgroup in running}
                raise Fault(f"a deadlock, at {' and '.join(sorted(waits))}")
    except Diverged as divergence:
        groups = divergence.groups
    else:
        check_exit(cluster)
        return
    for group in range(groups.max() + 1):
        _run_to_end(cluster.subset(groups == group))


def _run_until_blocked(warpgroup):
    """Returns whether anything changed."""
    cluster = warpgroup.cluster
    awaited_before = warpgroup.awaited_round
    has_advanced = False
    while warpgroup.paths:
        index = _next_place(warpgroup)
        current = cluster.code.instructions[index]
        try:
            is_executed = _select_lanes(warpgroup, current, warpgroup.paths[index])
            if is_executed and current.definition.run(warpgroup, current) is BLOCKED:
                break
        except Fault as fault:
            raise Fault(f"{fault} (at `{current.text}`)") from None
        cluster.counts.executions[index] += len(cluster.numbers)
        has_advanced = True

        threads = warpgroup.paths.pop(index)
        if is_executed and current.name in ("bra", "ret"):
            if current.name == "bra":
                _send(warpgroup, warpgroup.lanes, cluster.code.labels[current.operands[0]])
            threads = threads & ~warpgroup.lanes
        _send(warpgroup, threads, index + 1)
    return has_advanced or warpgroup.awaited_round != awaited_before


def _next_place(warpgroup):
    """So that branches join again, threads wait at a collective instruction, and those furthest behind go first."""
    if len(warpgroup.paths) == 1:
        return next(iter(warpgroup.paths))
    instructions = warpgroup.cluster.code.instructions
    return min(warpgroup.paths, key=lambda index: (_COLLECTIVE.search(instructions[index].opcode) is not None, index))


def _select_lanes(warpgroup, current, threads):
    """Sets the lanes that execute the instruction, and returns whether there are any."""
    if current.guard is not None:
        guard = warpgroup.read(current.guard, _PREDICATE) & threads[:, None]
        if current.definition.registers_only:
            warpgroup.mask = guard
            return True
        threads = uniform(guard)
        if not threads.any():
            return False
    is_whole = threads is ALL_THREADS or threads.all()
    warpgroup.lanes = ALL_THREADS if is_whole else threads
    warpgroup.mask = None if is_whole else threads[:, None]
    return True


def _send(warpgroup, threads, place):
    if place in warpgroup.paths:
        threads = threads | warpgroup.paths[place]
    count = THREADS if threads is ALL_THREADS else np.count_nonzero(threads)
    if count:
        warpgroup.paths[place] = ALL_THREADS if count == THREADS else threads


@instruction(r"bra(.uni)?|ret")
def _jump(warpgroup, current):
    """The scheduler moves the threads."""
    if "uni" in current.modifiers:
        taken = warpgroup.lanes.reshape(4, 32)
        active = warpgroup.paths[_next_place(warpgroup)].reshape(4, 32)
        require(((taken == active).all(axis=1) | ~taken.any(axis=1)).all(), "a warp diverges at a uniform branch")
