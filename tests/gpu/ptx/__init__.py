"""Executes a compiled kernel's PTX on a CPU, in NumPy, by the semantics of NVIDIA's PTX ISA.

    parser           PTX text -> instructions
    launch           the host's LLVM -> the grid, the parameters and the tensor maps
    scheduler        runs the blocks of a launch, many in step
    machine          the state of a warpgroup, a block and a cluster
    memory           global and shared memory
    ordering         which accesses happen before which; a pair with no order is a data race
    counts           the bytes, barriers, waits and instructions of a launch
    instruction_set  the table of opcodes, which the next four fill
    arithmetic, transfers, synchronization, tensor_cores

It raises `Fault` for an unknown instruction, an access outside a buffer, a misaligned address, a data race, a missing
fence or wait, and a deadlock.

It cannot show time, or what ptxas does with the PTX, such as fusing a multiplication with an addition. A warp counts as
one thread of execution, so it sees no race between the lanes of a warp. In global memory it sees a read or a write that
races with an earlier write, and not a write that races with an earlier read. The tensor cores' sums are exact and then
rounded once, where a card's keep fewer bits.
"""

from tests.gpu.ptx import arithmetic, synchronization, tensor_cores, transfers  # noqa: F401 (they fill the table)
from tests.gpu.ptx.counts import Counts
from tests.gpu.ptx.faults import Fault
from tests.gpu.ptx.launch import Launch, read_launch
from tests.gpu.ptx.parser import parse
from tests.gpu.ptx.scheduler import execute

__all__ = ["Counts", "Fault", "Launch", "execute", "parse", "read_launch"]
