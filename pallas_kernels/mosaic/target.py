"""The card that a kernel is built for, and how a kernel is launched on it."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

LARGEST_CLUSTER = 8  # that every card with clusters allows

_HOPPER = 90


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
        """An interpreted program holds one of XLA's threads while it waits for its cluster, so too few deadlock.

        Their number is that of the cores, unless PJRT_NPROC sets it.
        """
        has_threads = not self.interpret or int(os.environ.get("PJRT_NPROC", 0)) > LARGEST_CLUSTER + 1
        return self.capability >= _HOPPER and has_threads

    @property
    def has_tma(self) -> bool:
        """Older cards copy with `cp.async`, which the interpreter lacks."""
        return self.capability >= _HOPPER or self.interpret

    def kernel(
        self,
        body: Callable[..., None],
        name: str,
        grid: dict[str, int],
        cluster: dict[str, int] | None = None,
        **more: Any,
    ) -> Any:
        """`plgpu.kernel`, with one warpgroup in each program."""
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
