"""Streams blocks from global to shared memory, several steps ahead of their use: by TMA, or before Hopper by cp.async.

`plgpu.emit_pipeline` copies one block of each array in a step, and attention needs several pages.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import cp_async
from pallas_kernels.mosaic.registers import Ref
from pallas_kernels.mosaic.shared_memory import block_barrier, publish_shared
from pallas_kernels.mosaic.target import Target

Carry = TypeVar("Carry")


class Copy(NamedTuple):
    """One copy of [rows, columns], from global to shared memory."""

    source: Ref
    destination: Ref
    swizzle: int | None  # the destination's
    multicast: str | None = None  # an axis of the cluster along which all programs want the same source
    warpgroup: int | None = None  # the warpgroup that starts the copy, if all the warpgroups read the destination


class Barriers(NamedTuple):
    """A pipeline's barriers. Each stage has one `full` barrier and one `empty` barrier."""

    full: Any = None  # the stage's copies have arrived
    empty: Any = None  # the other warpgroups and programs have read the stage


def barriers_for(
    target: Target, stages: int, copies: int, warpgroups: int = 1, cluster: Sequence[str] = ()
) -> Barriers:
    """The scratch that a `Pipeline` needs, for that many copies in each step of a program."""
    if not target.has_tma:
        return Barriers()
    full = plgpu.Barrier(num_arrivals=copies, num_barriers=stages)
    if cluster:
        empty = plgpu.ClusterBarrier(collective_axes=tuple(cluster), num_arrivals=warpgroups, num_barriers=stages)
        return Barriers(full, empty)
    return Barriers(full, plgpu.Barrier(num_arrivals=warpgroups, num_barriers=stages) if warpgroups > 1 else None)


@dataclass(frozen=True)
class Pipeline:
    """A multi-stage pipeline, inside a kernel. Step s uses stage s % stages.

    Call `start`, and then `wait` and `release` for each step in turn.
    """

    target: Target
    stages: int
    barriers: Barriers
    steps: Array | int
    copies: Callable[[Array, Array], Sequence[Copy]]  # (step, stage) -> the step's copies
    warpgroups: int = 1

    def start(self) -> None:
        pl.loop(0, self.stages)(self._prefetch)

    def wait(self, step: Array) -> Array:
        """Returns the step's stage, once its copies have arrived."""
        stage = lax.rem(step, self.stages)
        if self.target.has_tma:
            plgpu.barrier_wait(self.barriers.full.at[stage])
            return stage
        plgpu.wait_gmem_to_smem(self.stages - 1)
        if self.warpgroups > 1:
            block_barrier(self.target)
        return stage

    def release(self, step: Array) -> None:
        """Signals that the warpgroup has read the step's stage, and starts to refill the stage for a later step."""

        @pl.when(step + self.stages < self.steps)
        def refill() -> None:
            publish_shared(self.target)
            if self.barriers.empty is not None:
                empty = self.barriers.empty.at[lax.rem(step, self.stages)]
                plgpu.barrier_arrive(empty)
                plgpu.barrier_wait(empty)
            self._start_copies(step + self.stages)

        self._commit()

    def run(self, body: Callable[[Array, Array, Carry], Carry], carry: Carry) -> Carry:
        """Calls body(step, stage, carry) for each step. Afterwards, the stages are free for another run."""

        def advance(step: Array, carry: Carry) -> Carry:
            carry = body(step, self.wait(step), carry)
            self.release(step)
            return carry

        self.start()
        carry = lax.fori_loop(0, self.steps, advance, carry)
        publish_shared(self.target)
        return carry

    def _prefetch(self, step: Array) -> None:
        pl.when(step < self.steps)(lambda: self._start_copies(step))
        self._commit()

    def _commit(self) -> None:
        """Commits a `cp.async` group. Waits count the later groups, so every step commits one, even past the end."""
        if not self.target.has_tma:
            cp_async.commit_copies()

    def _start_copies(self, step: Array) -> None:
        stage = lax.rem(step, self.stages)
        for copy in self.copies(step, stage):
            is_mine = copy.warpgroup is None or self.warpgroups == 1 or lax.axis_index("warpgroup") == copy.warpgroup
            pl.when(is_mine)(functools.partial(self._start_copy, copy, stage))

    def _start_copy(self, copy: Copy, stage: Array) -> None:
        if self.target.has_tma:
            plgpu.copy_gmem_to_smem(
                copy.source,
                copy.destination,
                self.barriers.full.at[stage],
                collective_axes=copy.multicast,
                oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
            )
        else:
            cp_async.start_copy(copy.source, copy.destination, copy.swizzle)
