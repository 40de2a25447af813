"""Compiles for an NVIDIA card that is not here. It needs JAX's CUDA plugin and NVIDIA's nvcc and nvdisasm packages.

Use a process for each card: Mosaic assembles every kernel for the first card that it met.
"""

import dataclasses
import os
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, make_single_device_sharding, use_abstract_mesh


class Card(NamedTuple):
    name: str
    capability: int
    shared_bytes: int


CARDS = {
    "sm_80": Card("NVIDIA A100", 80, 166_912),
    "sm_89": Card("NVIDIA GeForce RTX 4090", 89, 101_376),
    "sm_90": Card("NVIDIA H100", 90, 232_448),
    "sm_100": Card("NVIDIA B200", 100, 232_448),
    "sm_120": Card("NVIDIA RTX PRO 6000", 120, 101_376),
}


@dataclasses.dataclass(frozen=True)
class _DeviceWithCapability(AbstractDevice):
    compute_capability: str = ""  # without it, Mosaic lowers for sm_90


def lower_for(card: Card, program: Any, *arguments: Any) -> Any:
    """Lowers a jitted program. Only the shapes and types of its arrays matter."""
    sharding = make_single_device_sharding(_absent_device(card))

    def placed(leaf: Any) -> Any:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding) if hasattr(leaf, "shape") else leaf

    device = _DeviceWithCapability(card.name, None, "cuda", "{}.{}".format(*divmod(card.capability, 10)))
    with use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        return program.trace(*jax.tree.map(placed, arguments)).lower(lowering_platforms=("cuda",))


def _absent_device(card: Card) -> Any:
    major, minor = divmod(card.capability, 10)
    features = {"feature_extension": "ACCELERATED_FEATURES"} if major >= 9 else {}
    limits = {
        "cuda_compute_capability": {"major": major, "minor": minor} | features,
        "core_count": 132,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.98,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        **dict.fromkeys(["registers_per_block_limit", "registers_per_core_limit"], 2**16),
        **{f"block_dim_limit_{axis}": 2**bits - 1 for axis, bits in zip("xyz", (31, 16, 16), strict=True)},
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": card.shared_bytes,
        "shared_memory_per_core": card.shared_bytes + 1024,
        "l2_cache_size": 50 * 2**20,
        "device_memory_size": 85 * 10**9,
        "memory_bandwidth": 3350 * 10**9,
        **dict.fromkeys(["driver_version", "runtime_version"], '"13.0.0"'),
    }
    target = {
        "platform_name": '"CUDA"',
        "device_description_str": f'"{card.name}"',
        "gpu_device_info": limits,
        "runtime_version": {"major": 13},
        "dnn_version_info": {"major": 9, "minor": 10},
    }
    jax.devices()  # loads the plugin
    return topologies.get_topology_desc(platform="cuda", topology="1x1x1", target_config=_textproto(target)).devices[0]


def _textproto(fields: dict[str, Any]) -> str:
    return " ".join(
        f"{key} {{ {_textproto(value)} }}" if isinstance(value, dict) else f"{key}: {value}"
        for key, value in fields.items()
    )


class Kernel(NamedTuple):
    """What Mosaic made of one kernel."""

    name: str
    ptx: str
    sass: str
    host_llvm: str  # the code that launches it
    registers: int
    spilled_bytes: int
    serializes_wgmma: bool  # ptxas could not keep its products asynchronous

    @property
    def tensor_instructions(self) -> set[str]:
        return set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\S*", self.ptx))


def compile_with_kernels(
    lowered: Any, options: dict[str, Any] | None = None, *, sass: bool = False
) -> tuple[Any, list[Kernel]]:
    """Compiles a lowered program, and reads Mosaic's dumps."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {f"MOSAIC_GPU_DUMP_{what}": "1" for what in ("PTX", "PTXAS", "HOST_LLVM")}
        if sass:
            settings["MOSAIC_GPU_DUMP_SASS"] = "1"
        with mock.patch.dict(os.environ, settings, MOSAIC_GPU_DUMP_TO=folder):
            compiled = lowered.compile(options)
        return compiled, [_read_kernel(path) for path in sorted(Path(folder).glob("*.ptx"))]


def _read_kernel(path: Path) -> Kernel:
    ptx = path.read_text()
    log = path.with_suffix(".ptxas").read_text()
    sass = "".join(map(Path.read_text, path.parent.glob(f"{path.stem}.sass*")))
    registers, spilled = (int(re.findall(rf"(\d+) {what}", log)[0]) for what in ("registers", "bytes stack"))
    name = re.findall(r"\.entry (\w+?)_mosaic", ptx)[0]
    host_llvm = path.with_suffix(".ll").read_text()
    return Kernel(name, ptx, sass, host_llvm, registers, spilled, "are serialized" in log)
