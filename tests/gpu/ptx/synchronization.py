"""Barriers and fences."""

from collections import Counter

import numpy as np

from tests.gpu.ptx.faults import require
from tests.gpu.ptx.instruction_set import BLOCKED, instruction
from tests.gpu.ptx.machine import THREADS, uniform
from tests.gpu.ptx.ordering import ORDERED

_RANK_SHIFT = 24  # an address in another block's shared memory has 1 + that block's rank here


class Barrier:
    """A barrier that counts threads: one of a block's 16, or the cluster's."""

    def __init__(self, clocks):
        self.round = 0
        self.arrived = 0
        self.gathering = clocks.blank()
        self.released = clocks.blank()

    def arrive(self, warpgroup, expected, *, releases=True):
        """Returns the round to wait for."""
        warpgroup.require_all_threads()
        if releases:
            warpgroup.cluster.clocks.release(warpgroup.warps, self.gathering)
        awaited = self.round + 1
        self.arrived += THREADS
        if self.arrived == expected:
            self.round += 1
            self.arrived = 0
            self.released = self.gathering
            self.gathering = np.zeros_like(self.gathering)
        return awaited

    def wait(self, warpgroup, awaited):
        if self.round < awaited:
            return BLOCKED
        warpgroup.cluster.clocks.acquire(warpgroup.warps, self.released)
        return None


@instruction(r"bar.(sync|arrive)")
def _block_barrier(warpgroup, current):
    number, *count = (warpgroup.scalar(operand) for operand in current.operands)
    require(number < 16, "a block has 16 barriers")
    barrier = warpgroup.block.barriers.setdefault(number, Barrier(warpgroup.cluster.clocks))
    if warpgroup.awaited_round is None:
        warpgroup.awaited_round = barrier.arrive(warpgroup, count[0] if count else warpgroup.cluster.launch.threads)
    if "sync" in current.modifiers and barrier.wait(warpgroup, warpgroup.awaited_round) is BLOCKED:
        return BLOCKED
    warpgroup.awaited_round = None
    return None


@instruction(r"barrier.cluster.arrive(.relaxed|.release)?(.aligned)?")
def _arrive_on_cluster(warpgroup, current):
    cluster = warpgroup.cluster
    cluster.barrier = cluster.barrier or Barrier(cluster.clocks)
    threads = THREADS * len(cluster.warpgroups)
    warpgroup.cluster_round = cluster.barrier.arrive(warpgroup, threads, releases="relaxed" not in current.modifiers)


@instruction(r"barrier.cluster.wait(.acquire)?(.aligned)?")
def _wait_for_cluster(warpgroup, current):
    return warpgroup.cluster.barrier.wait(warpgroup, warpgroup.cluster_round)


class MBarrier:
    """A phase completes once all arrivals have come, and all the bytes that were expected."""

    def __init__(self, clocks, count):
        self.actor = clocks.new_actor()
        self.count = count
        self.phase = 0
        self.pending = count
        self.pending_bytes = 0
        self.gathering = clocks.blank()
        self.released = clocks.blank()
        self.needed_phase = 0  # its block must outlive this one, as a copy or another block takes part in it
        self.observed_phase = 0

    def arrive(self, count, expected_bytes=0):
        self.pending -= count
        self.pending_bytes += expected_bytes
        require(self.pending >= 0, "more arrivals than the mbarrier expects")
        self._complete_phase_if_due()

    def complete_copy(self, size):
        """Returns the time of the copy's writes."""
        self.needed_phase = self.phase + 1
        self.pending_bytes -= size
        self._complete_phase_if_due()
        return self.needed_phase

    def _complete_phase_if_due(self):
        if self.pending == self.pending_bytes == 0:
            self.phase += 1
            self.pending = self.count
            self.gathering[ORDERED, self.actor] = self.phase
            self.released = self.gathering.copy()


def find_mbarrier(block, address):
    """Also returns its block, as the address may be in another."""
    rank = (address >> _RANK_SHIFT) - 1
    require(rank < len(block.cluster.blocks), "an address in a block outside the cluster")
    owner = block if rank < 0 else block.cluster.blocks[rank]
    mbarrier = owner.mbarriers.get(address & (1 << _RANK_SHIFT) - 1)
    require(mbarrier, "an mbarrier that has not been initialized")
    return mbarrier, owner


@instruction(r"mapa.shared::cluster.u32", registers_only=True)
def _map_address(warpgroup, current):
    address, rank = (warpgroup.read(operand, np.dtype(np.uint32)) for operand in current.operands[1:])
    warpgroup.write(current.operands[0], address & (1 << _RANK_SHIFT) - 1 | rank + 1 << _RANK_SHIFT)


@instruction(r"mbarrier.init.shared(::cta)?.b64")
def _initialize(warpgroup, current):
    addresses = uniform(warpgroup.addresses(current.operands[0]))
    count = warpgroup.scalar(current.operands[1])
    warpgroup.block.shared.words_at(addresses, 8)
    for address in set(addresses.tolist()):
        warpgroup.block.mbarriers[address] = MBarrier(warpgroup.cluster.clocks, count)


@instruction(r"mbarrier.arrive(.expect_tx)?(.release.(cta|cluster))?.shared(::cta|::cluster)?.b64")
def _arrive(warpgroup, current):
    _, address, *amount = current.operands  # the state that it returns serves only waits that are not by parity
    addresses = uniform(warpgroup.addresses(address)).tolist()
    amounts = uniform(warpgroup.read_lanes(amount[0] if amount else 1, np.dtype(np.uint32))).tolist()
    arrivals = Counter(zip(warpgroup.lane_warps[:, 0].tolist(), addresses, amounts, strict=True))
    for (warp, address, amount), lanes in arrivals.items():
        mbarrier, owner = find_mbarrier(warpgroup.block, address)
        warpgroup.cluster.clocks.release([warp], mbarrier.gathering)
        if owner is not warpgroup.block:
            mbarrier.needed_phase = mbarrier.phase + 1
        if "expect_tx" in current.modifiers:
            mbarrier.arrive(lanes, lanes * amount)
        else:
            mbarrier.arrive(lanes * amount)


@instruction(r"mbarrier.try_wait.parity.shared(::cta)?.b64")
def _wait_for_phase(warpgroup, current):
    """It may suspend the thread until the phase completes, and here it always does."""
    is_complete, address, parity = current.operands[:3]
    mbarrier, _ = find_mbarrier(warpgroup.block, warpgroup.scalar(address.base) + address.offset)
    if mbarrier.phase % 2 == warpgroup.scalar(parity):
        return BLOCKED
    mbarrier.observed_phase = mbarrier.phase
    warpgroup.cluster.clocks.acquire(warpgroup.executing_warps, mbarrier.released)
    warpgroup.write(is_complete, np.ones((1, 1), bool))
    return None


@instruction(r"fence.proxy.async(.shared::cta)?")
def _proxy_fence(warpgroup, current):
    warpgroup.cluster.clocks.fence_proxy(warpgroup.executing_warps)


@instruction(r"fence.acq_rel.cluster")
def _cluster_fence(warpgroup, current):
    warpgroup.cluster.clocks.fence_cluster(warpgroup.executing_warps)


@instruction(r"fence.mbarrier_init.release.cluster|prefetch.tensormap|setmaxnreg.(inc|dec).sync.aligned.u32")
def _no_visible_effect(warpgroup, current):
    """Here an mbarrier is visible once it is initialized, there are no caches, and registers have no limit."""


def check_exit(cluster):
    """A block's shared memory is given to another when it exits, so nothing may still be on its way there."""
    for block in cluster.blocks:
        for mbarrier in block.mbarriers.values():
            is_awaited = mbarrier.observed_phase >= mbarrier.needed_phase
            require(is_awaited, "a block exits without waiting for a copy into it, or for another block's arrival")
    for warpgroup in cluster.warpgroups:
        for queue in (*warpgroup.copies, warpgroup.bulk_stores, warpgroup.products):
            require(queue.completed >= queue.last_used, "a block exits without waiting for its copies or its wgmmas")
