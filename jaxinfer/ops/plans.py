"""Which kernel multiplies which matrices on a GPU, and the file that keeps what was fastest on this card."""

import functools
import hashlib
import json
import logging
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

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
    dtype: str  # of the inputs
    outputs: int
    inputs: int
    rows: int  # one of ROW_COUNTS

    @classmethod
    def of(cls, weight: Array | Quantized, rows: int, dtype: DTypeLike) -> "Matmul":
        if isinstance(weight, Quantized):
            stored, dtype = weight.format.layout, jnp.dtype(dtype).name
        else:
            stored = dtype = weight.dtype.name
        most_rows = next((count for count in ROW_COUNTS if rows <= count), ROW_COUNTS[-1])
        return cls(stored, dtype, weight.shape[0], weight.shape[1], most_rows)


class Plan(NamedTuple):
    kernel: str
    tiles: Tiles = Tiles()

    def __str__(self) -> str:
        changed = [f"{name} {value}" for name, value in self.tiles._asdict().items() if value != getattr(Tiles(), name)]
        return ", ".join([self.kernel, *changed])


class Tuning(NamedTuple):
    plans: tuple[tuple[Matmul, Plan], ...] = ()
    graphed: frozenset[str] = frozenset()  # the loops that are one CUDA graph, branches and inner loops too

    def with_graph(self, loop: object, one_graph: bool) -> "Tuning":
        return self._replace(graphed=self.graphed | {_digest(loop)} if one_graph else self.graphed - {_digest(loop)})

    def is_one_graph(self, loop: object) -> bool:
        return bool(self.graphed) and _digest(loop) in self.graphed

    def save(self) -> None:
        plans = [[*matmul, plan.kernel, *plan.tiles] for matmul, plan in self.plans]
        with replacing_file(tuning_file()) as path:
            path.write_text(json.dumps({"version": _FORMAT_VERSION, "plans": plans, "graphed": sorted(self.graphed)}))


def tuning_file() -> Path:
    key = _FORMAT_VERSION, __version__, jax.__version__, jax.local_devices()[0].device_kind
    return cache_folder() / f"tuning-{_digest(key)}.json"


@functools.cache
def _digest(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:16]


def saved_tuning() -> Tuning | None:
    try:
        saved = json.loads(tuning_file().read_text())
        plans = tuple(
            (Matmul(*row[:5]), Plan(KERNELS[KERNELS.index(row[5])], Tiles(*row[6:]))) for row in saved["plans"]
        )
        return Tuning(plans, frozenset(saved["graphed"]))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError) as error:
        logger.warning("Not using %s (%r); `jaxinfer bench --tune` writes it again", tuning_file(), error)
        return None
