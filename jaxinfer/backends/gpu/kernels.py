"""The kernels that can run each operation on a card."""

from typing import Any, NamedTuple

from jaxinfer.backends.gpu.block_scaled import BlockScaledRoute
from jaxinfer.backends.gpu.operations import (
    MOST_GROUPED_HEADS,
    Attention,
    Delta,
    Index,
    Lookup,
    Matmul,
    Operation,
    Rope,
    Sampling,
    Uncached,
)
from jaxinfer.backends.gpu.xla import GpuRoute
from pallas_kernels import Tiles, has_mosaic, has_triton

ADA = 89
HOPPER = 90
BLACKWELL = 100
FP8_TERMS = 2  # activations as one FP8 term cost quality, and as a sum of two do not; see docs/performance.md


class Card(NamedTuple):
    """A kind of NVIDIA GPU, by its compute capability."""

    capability: int  # 89 for sm_89
    interpret: bool = False  # the kernels run in Pallas's interpreter, on any device


class Kernel(NamedTuple):
    """One implementation of an operation on a GPU: its name, such as "mosaic", and its tiling."""

    name: str
    tiles: Tiles = Tiles()

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Kernel":
        name, tiles = fields
        return cls(name, Tiles(*tiles))

    def __str__(self) -> str:
        changed = [f"{name} {value}" for name, value in self.tiles._asdict().items() if value != getattr(Tiles(), name)]
        return ", ".join([self.name, *changed])

    def promises_same_bits(self, operation: Operation) -> bool:
        """Whether this kernel is batch invariant by design, for that operation."""
        return self.name.startswith("mosaic") or isinstance(operation, Sampling | Lookup)

    def route(self, card: Card) -> GpuRoute:
        """Returns the route that runs this kernel. Imports only the Pallas back end in use, as each import is slow."""
        if self.name.startswith("mosaic"):
            from jaxinfer.backends.gpu.mosaic import MosaicRoute
            from pallas_kernels.mosaic import Target

            target = Target(card.capability, "wgmma" in self.name, card.interpret)
            return MosaicRoute(target, self.tiles, FP8_TERMS * ("fp8" in self.name))
        if self.name == "triton":
            from jaxinfer.backends.gpu.triton import TritonRoute

            return TritonRoute(card.interpret, self.tiles)
        return BlockScaledRoute() if self.name == "scaled-dot" else GpuRoute()


XLA = Kernel("xla")
NAMES = "mosaic-wgmma-fp8", "mosaic-fp8", "mosaic-wgmma", "mosaic", "triton", "xla", "scaled-dot"


def candidates(operation: Operation, card: Card, *, on_request: bool = False) -> list[Kernel]:
    """Lists the kernels that can run the operation on the card, the likely fastest first.

    `on_request` adds the kernels that cost quality.
    """
    matmul = operation if isinstance(operation, Matmul) else None
    element = matmul.stored.partition("/")[0] if matmul and matmul.dtype != "float32" else None
    mosaic = has_mosaic() and not isinstance(operation, Sampling)
    if isinstance(operation, Delta):
        mosaic &= operation.key_size % 16 == operation.value_size % 32 == 0
    if isinstance(operation, Attention):
        mosaic &= operation.head_size % 32 == 0
        mosaic &= operation.latent or operation.heads <= MOST_GROUPED_HEADS * operation.kv_heads
    if isinstance(operation, Uncached):
        mosaic &= operation.head_size <= 128
    wgmma = mosaic and card.capability == HOPPER and isinstance(operation, Matmul | Attention | Uncached | Index)
    fp8 = mosaic and element == "e4m3" and card.capability >= ADA
    fp4 = matmul and element == "e2m1" and not matmul.experts and card.capability >= BLACKWELL
    usable = {
        "mosaic-wgmma-fp8": fp8 and wgmma,
        "mosaic-fp8": fp8 and not wgmma,  # Hopper has no FP8 `mma`, and would convert to float16
        "mosaic-wgmma": wgmma,
        "mosaic": mosaic,
        "triton": has_triton() and isinstance(operation, Matmul | Attention | Rope),
        "xla": True,
        "scaled-dot": fp4 and on_request,
    }
    return [Kernel(name) for name in NAMES if usable[name]]
