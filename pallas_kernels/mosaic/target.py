"""The card that a kernel is built for, and how a kernel is launched on it."""

import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

RefUnion = getattr(pl, "RefUnion", None) or plgpu.RefUnion  # RefUnion moved in JAX 0.12.2

LARGEST_CLUSTER = 8  # programs; the most that every card with clusters allows

_HOPPER = 90
_SHARED_KB = {80: 164, 87: 164, 90: 228, 100: 228, 103: 228, 110: 228}  # of a multiprocessor
_LEAST_SHARED_KB = 100  # every other card's
_RESERVED_BYTES = 1024  # the driver reserves this much of each program's shared memory
_BARRIER_BYTES = 256  # an allowance for the barriers, which follow the scratch
_SCRATCH_ALIGNMENT = 1024


class Target(NamedTuple):
    """The GPU that a kernel is built for, and whether it is interpreted."""

    capability: int  # 89 for sm_89
    wgmma: bool = False  # Hopper's instruction, in place of `mma`
    interpret: bool = False  # on any device, with the race detector on

    @classmethod
    def default(cls, interpret: bool = False) -> "Target":
        """The target for JAX's default device."""
        if interpret:
            return cls(_HOPPER, interpret=True)
        device = jax.local_devices()[0]
        if not hasattr(device, "compute_capability"):
            raise ValueError(
                f"the kernels need an NVIDIA GPU, and JAX runs on {device.device_kind}; try interpret=True"
            )
        capability = int(device.compute_capability.replace(".", ""))
        return cls(capability, wgmma=capability == _HOPPER)

    @property
    def has_clusters(self) -> bool:
        """Whether kernels may use thread block clusters.

        The interpreter also needs enough XLA threads: an interpreted program holds a thread while it waits for its
        cluster, so too few threads deadlock. XLA has one thread for each core, unless PJRT_NPROC sets the number.
        """
        has_threads = not self.interpret or int(os.environ.get("PJRT_NPROC", 0)) > LARGEST_CLUSTER + 1
        return self.capability >= _HOPPER and has_threads

    @property
    def has_multicast(self) -> bool:
        """Whether one copy can serve several programs of a cluster. NVIDIA advises against it on sm_120."""
        return _HOPPER <= self.capability < 120 and not self.interpret

    @property
    def has_tma(self) -> bool:
        """Whether copies use TMA. Cards before Hopper use `cp.async`, which the interpreter lacks."""
        return self.capability >= _HOPPER or self.interpret

    @property
    def multiprocessors(self) -> int:
        """The approximate number of multiprocessors on the largest cards of this compute capability."""
        return 108 if self.capability < 89 else 128

    def shared_bytes(self, programs: int = 1) -> int:
        """The bytes of shared memory that each program can use, if `programs` run on a multiprocessor at once."""
        return 1024 * _SHARED_KB.get(self.capability, _LEAST_SHARED_KB) // programs - _RESERVED_BYTES - _BARRIER_BYTES

    def kernel(
        self,
        body: Callable[..., None],
        name: str,
        grid: dict[str, int],
        cluster: dict[str, int] | None = None,
        warpgroups: int = 1,
        **more: Any,
    ) -> Any:
        """Builds a `plgpu.kernel` for this target.

        The grid's last axis is the fastest. Several warpgroups lie along the axis "warpgroup".
        """
        if warpgroups > 1:
            more |= {"num_threads": warpgroups, "thread_name": "warpgroup"}
        return plgpu.kernel(
            body,
            grid=tuple(grid.values()),
            grid_names=tuple(grid),
            cluster=tuple((cluster or {}).values()),
            cluster_names=tuple(cluster or {}),
            interpret=plgpu.InterpretGPUParams(detect_races=True) if self.interpret else None,
            kernel_name=name,
            **more,
        )


def scratch_bytes(scratch: Any) -> int:
    """The shared memory that a pytree of scratch takes. Barriers do not count."""
    total = 0
    for leaf in jax.tree.leaves(scratch):
        if isinstance(leaf, RefUnion):
            total += max(map(scratch_bytes, leaf.refs))
        elif not isinstance(leaf, plgpu.Barrier | plgpu.ClusterBarrier):
            size = math.prod(leaf.shape) * jnp.dtype(leaf.dtype).itemsize
            total += size + -size % _SCRATCH_ALIGNMENT
    return total
