"""Streams blocks from global to shared memory, several steps ahead of their use: by TMA, or before Hopper by cp.async.

`plgpu.emit_pipeline` copies one block of each array in a step, and attention needs several pages.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.mosaic.registers import Ref
from pallas_kernels.mosaic.target import Target

Carry = TypeVar("Carry")
Copies = Sequence[tuple[Ref, Ref]]  # sources and destinations


def swizzled(shape: tuple[int, ...], dtype: DTypeLike, tile_columns: int = 64) -> Any:
    """Shared memory that the tensor cores read with no bank conflicts. Only this kind may be a copy's destination:
    without the tiling, cp.async takes its source to be contiguous."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = math.gcd(math.gcd(shape[-1], tile_columns) * itemsize, 128)
    if swizzle < 32:
        raise ValueError(f"this card cannot copy rows of {shape[-1]} {jnp.dtype(dtype).name} to shared memory")
    transforms = plgpu.TilingTransform((8, swizzle // itemsize)), plgpu.SwizzleTransform(swizzle)
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def publish_shared(target: Target) -> None:
    """Orders the reads and writes of shared memory so far before later copies and `wgmma`s."""
    if target.has_tma:  # the instruction aborts the compiler for older cards, which do not need it
        plgpu.commit_smem()


class Pipeline(NamedTuple):
    """A multi-stage pipeline of asynchronous copies from global to shared memory."""

    target: Target
    stages: int
    copies: int  # in each step

    def barriers(self) -> Any:
        """The scratch that `run` needs."""
        return [plgpu.Barrier(num_arrivals=self.copies, num_barriers=self.stages)] if self.target.has_tma else []

    def run(
        self,
        barriers: Sequence[Ref],
        steps: Array | int,
        copies: Callable[[Array, Array], Copies],
        body: Callable[[Array, Array, Carry], Carry],
        carry: Carry,
    ) -> Carry:
        """Calls body(step, slot, carry) once copies(step, slot) have arrived. There must be at least one step."""

        def start(step: Array, slot: Array) -> None:
            for source, destination in copies(step, slot):
                barrier = barriers[0].at[slot] if barriers else None
                plgpu.copy_gmem_to_smem(source, destination, barrier, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)

        def prefetch(step: Array, slot: Array) -> None:
            if barriers:
                pl.when(step < steps)(lambda: start(step, slot))
            else:  # cp.async waits by a fixed count of later copies, so the last step's are repeated
                start(jnp.minimum(step, steps - 1), slot)

        def advance(step: Array, carry: Carry) -> Carry:
            slot = lax.rem(step, self.stages)
            if barriers:
                plgpu.barrier_wait(barriers[0].at[slot])
            else:
                plgpu.wait_gmem_to_smem((self.stages - 1) * self.copies)
            carry = body(step, slot, carry)
            publish_shared(self.target)
            prefetch(step + self.stages, slot)
            return carry

        pl.loop(0, self.stages)(lambda step: prefetch(step, step))
        carry = lax.fori_loop(0, steps, advance, carry)
        if not barriers:
            plgpu.wait_gmem_to_smem(0)
        return carry
