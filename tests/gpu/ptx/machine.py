"""The state of a cluster, its blocks and their warpgroups.

One `Cluster` stands for many of the grid's, which run in step: they have taken the same branches, and used the same
addresses in shared memory. So only their data has an axis of blocks, and barriers and clocks are kept once. A register
is [threads, blocks], where either size is 1 if the value does not vary along that axis.
"""

import copy
import functools
import math

import numpy as np

from tests.gpu.ptx.faults import Fault, require
from tests.gpu.ptx.memory import SHARED_BASE, SharedMemory
from tests.gpu.ptx.ordering import Clocks, Queue
from tests.gpu.ptx.parser import Negated

THREADS = 128  # of a warpgroup
ALL_THREADS = np.ones(THREADS, bool)

_UNDEFINED = 0x7FDEAD7F_7FDEAD7F  # the compiler reads registers that it never wrote, where any value will do


class Diverged(Exception):
    """The clusters that run in step disagree. It is raised before the instruction has changed anything."""

    def __init__(self, values):
        self.groups = np.unique(values, axis=1, return_inverse=True)[1].ravel()


def uniform(values):
    """[lanes, blocks] -> [lanes], for values that decide control flow or address shared memory."""
    if values.shape[1] > 1 and (values != values[:, :1]).any():
        raise Diverged(values)
    return values[:, 0]


@functools.cache
def _constant(value):
    return np.full((1, 1), value % 2**64, np.uint64)


def as_dtype(value, dtype):
    """The same bits, cut or extended as a register's are. A narrow value is extended by its own signedness."""
    if value.dtype == dtype:
        return value
    if dtype.kind == "b":
        return value != 0
    if value.itemsize != dtype.itemsize:
        integers = value.view(np.uint32) if value.dtype == np.float32 else value
        value = integers.astype(f"u{dtype.itemsize}")
    return value.view(dtype)


class Warpgroup:
    def __init__(self, block, index, registers):
        clocks = block.cluster.clocks
        self.block = block
        self.cluster = block.cluster
        self.registers = registers
        self.warps = block.rank * self.cluster.warps_per_block + 4 * index + np.arange(4)  # as actors

        self.paths = {0: ALL_THREADS}  # the threads that are at each instruction
        self.lanes = ALL_THREADS  # those that execute the current one
        self.mask = None  # the same for writing registers, [threads, blocks]; None for all
        self.awaited_round = None  # of the barrier at which it has arrived
        self.cluster_round = 0

        self.copies = [Queue(clocks) for _ in self.warps]
        self.bulk_stores = Queue(clocks)
        self.products = Queue(clocks)
        self.in_flight = {}  # register -> the group of the `wgmma` that accumulates in it
        self.being_read = {}  # register -> the group of the `wgmma` that has it as an operand
        self.unfenced = set()  # registers written since the last `wgmma.fence`

    def peek(self, operand):
        """An operand's bits, with no check."""
        if type(operand) is int:
            return _constant(operand)
        if type(operand) is Negated:
            return ~self.read(operand.predicate, np.dtype(bool))
        if (value := self.registers.get(operand)) is not None:
            return value
        require(operand.rstrip("0123456789") in ("%r", "%rs", "%rd", "%p") or "#" in operand, f"unknown name {operand}")
        return _constant(_UNDEFINED)

    def read(self, operand, dtype):
        if operand in self.in_flight:
            raise Fault(f"it reads {operand} before the wgmma that writes it was waited for")
        return as_dtype(self.peek(operand), dtype)

    def write(self, name, value):
        if name == "_":  # the sink
            return
        if name in self.in_flight or name in self.being_read:
            raise Fault(f"it overwrites {name} before the wgmma that uses it was waited for")
        if self.mask is not None:
            old = self.peek(name)
            dtype = value.dtype if value.dtype == bool or value.itemsize >= old.itemsize else old.dtype
            value = np.where(self.mask, as_dtype(value, dtype), as_dtype(old, dtype))
        self.registers[name] = value
        self.unfenced.add(name)

    def read_lanes(self, operand, dtype):
        """[executing lanes, blocks or 1]."""
        value = self.read(operand, dtype)
        value = np.broadcast_to(value, (THREADS, value.shape[1]))
        return value if self.mask is None else value[self.lanes]

    def write_lanes(self, name, value):
        if self.mask is not None:
            whole = np.zeros((THREADS, value.shape[1]), value.dtype)
            whole[self.lanes] = value
            value = whole
        self.write(name, value)

    def addresses(self, operand):
        """int64 [executing lanes, blocks or 1]."""
        width = 8 if self.peek(operand.base).itemsize == 8 else 4
        addresses = self.read_lanes(operand.base, np.dtype(f"i{width}")) + operand.offset
        return addresses.astype(np.int64)

    def scalar(self, operand, dtype=np.uint32):
        """A value that all executing lanes of all blocks share."""
        values = uniform(self.read_lanes(operand, np.dtype(dtype)))
        require((values == values[0]).all(), "the lanes must agree on an operand")
        return int(values[0])

    @property
    def lane_warps(self):
        """The warp of each executing lane, as a column."""
        return self.warps.repeat(32)[self.lanes, None]

    @property
    def executing_warps(self):
        return self.warps[self.lanes.reshape(4, 32).any(axis=1)]

    def require_all_threads(self):
        require(self.mask is None, "some threads of the warpgroup skip an instruction that all must execute")


class Block:
    def __init__(self, cluster, rank, launch, registers):
        self.cluster = cluster
        self.rank = rank
        self.shared = SharedMemory(launch.shared_bytes, len(cluster.numbers))
        self.barriers = {}  # by number
        self.mbarriers = {}  # by address
        self.warpgroups = []
        for index in range(launch.threads // THREADS):
            threads = np.arange(index * THREADS, (index + 1) * THREADS, dtype=np.uint32)[:, None]
            self.warpgroups.append(Warpgroup(self, index, registers | {"%tid.x": threads, "%laneid": threads % 32}))


class Cluster:
    def __init__(self, code, launch, memory, counts, numbers):
        self.code = code
        self.launch = launch
        self.memory = memory
        self.counts = counts
        self.numbers = numbers  # of the grid's clusters that this stands for
        self.warps_per_block = launch.threads // 32
        self.clocks = Clocks(math.prod(launch.cluster) * self.warps_per_block)
        self.barrier = None
        self.blocks = [Block(self, rank, launch, self._known_names(rank)) for rank in range(math.prod(launch.cluster))]

    @property
    def warpgroups(self):
        return [warpgroup for block in self.blocks for warpgroup in block.warpgroups]

    def _known_names(self, rank):
        """The special registers and the symbols."""
        launch = self.launch
        clusters = [size // together for size, together in zip(launch.grid, launch.cluster, strict=True)]
        names = {"%cluster_ctarank": rank, **dict.fromkeys(self.code.shared_symbols, SHARED_BASE)}
        names |= zip(self.code.parameters, launch.parameters, strict=True)
        cluster_ids = np.unravel_index(self.numbers, clusters, order="F")
        ids_in_cluster = np.unravel_index(rank, launch.cluster, order="F")
        for index, axis in enumerate("xyz"):
            names[f"%nctaid.{axis}"] = launch.grid[index]
            names[f"%cluster_nctaid.{axis}"] = launch.cluster[index]
            names[f"%cluster_ctaid.{axis}"] = ids_in_cluster[index]
            names[f"%clusterid.{axis}"] = cluster_ids[index]
            names[f"%ctaid.{axis}"] = cluster_ids[index] * launch.cluster[index] + ids_in_cluster[index]
        return {name: np.asarray(value, np.uint64).reshape(1, -1) for name, value in names.items()}

    def subset(self, chosen):
        """A copy that stands for some of the clusters."""
        replaced = {id(common): common for common in (self.code, self.launch, self.memory, self.counts, ALL_THREADS)}
        replaced[id(self.numbers)] = self.numbers[chosen]
        for block in self.blocks:
            replaced[id(block.shared.words)] = block.shared.words.compress(chosen, axis=1)
        for warpgroup in self.warpgroups:
            replaced[id(warpgroup.registers)] = {
                name: value.compress(chosen, axis=1) if value.shape[1] > 1 else value
                for name, value in warpgroup.registers.items()
            }
            replaced[id(warpgroup.unfenced)] = set(warpgroup.unfenced)
        return copy.deepcopy(self, replaced)
