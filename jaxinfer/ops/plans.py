"""Which kernel multiplies which matrices on a GPU, and the file that keeps what was fastest on this card."""

import hashlib
import json
import logging
from pathlib import Path
from typing import NamedTuple

import jax
from jax import Array

from jaxinfer.atomic import replacing_file
from jaxinfer.host import cache_folder
from jaxinfer.ops.quantized import Quantized
from jaxinfer.version import __version__
from pallas_kernels import Tiles

logger = logging.getLogger(__name__)

ROW_COUNTS = (16, 64, 512)  # a tree, a batch of them, and prefill
KERNELS = ("xla", "triton", "hopper")
_FORMAT_VERSION = 1


class Matmul(NamedTuple):
    stored: str  # a format's layout, or a float type
    outputs: int
    inputs: int
    rows: int  # one of ROW_COUNTS

    @classmethod
    def of(cls, weight: Array | Quantized, rows: int) -> "Matmul":
        stored = weight.format.layout if isinstance(weight, Quantized) else weight.dtype.name
        return cls(stored, weight.shape[0], weight.shape[1], next((n for n in ROW_COUNTS if rows <= n), ROW_COUNTS[-1]))


class Plan(NamedTuple):
    kernel: str
    tiles: Tiles = Tiles()

    def __str__(self) -> str:
        changed = [f"{name} {value}" for name, value in self.tiles._asdict().items() if value != getattr(Tiles(), name)]
        return ", ".join([self.kernel, *changed])


class Tuning(NamedTuple):
    plans: tuple[tuple[Matmul, Plan], ...] = ()
    one_graph: bool = False  # the whole loop is one CUDA graph, its branches and inner loops too

    def save(self) -> None:
        plans = [[*matmul, plan.kernel, *plan.tiles] for matmul, plan in self.plans]
        with replacing_file(tuning_file()) as path:
            path.write_text(json.dumps({"version": _FORMAT_VERSION, "plans": plans, "one_graph": self.one_graph}))


def tuning_file() -> Path:
    key = repr((_FORMAT_VERSION, __version__, jax.__version__, jax.local_devices()[0].device_kind))
    return cache_folder() / f"tuning-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def saved_tuning() -> Tuning | None:
    try:
        saved = json.loads(tuning_file().read_text())
        plans = tuple(
            (Matmul(*row[:4]), Plan(KERNELS[KERNELS.index(row[4])], Tiles(*row[5:]))) for row in saved["plans"]
        )
        return Tuning(plans, bool(saved["one_graph"]))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError) as error:
        logger.warning("Not using %s (%r); `jaxinfer bench --tune` writes it again", tuning_file(), error)
        return None
