"""How each kernel did on this kind of card, kept on disk for these versions of JAX and of the kernels."""

import json
import logging
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import jax
from filelock import FileLock

from jaxinfer.backends.gpu.kernels import Card, Kernel
from jaxinfer.backends.gpu.lowering_cache import kernel_sources
from jaxinfer.backends.gpu.operations import Operation, from_json, to_json
from jaxinfer.cache_files import read_cached, write_cached
from jaxinfer.digests import digest
from jaxinfer.host import cache_folder

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 3


class TrialResult(NamedTuple):
    """How one kernel did on one operation: the kernel's time and batch invariance, or its fault."""

    kernel: Kernel
    seconds: float = math.inf  # for 16 rows, in the fastest of several rounds
    same_bits: bool = False  # batch invariant by design, and as measured: alone, in a batch, a tree and a chunk
    fault: str | None = None
    slowest_seconds: float = math.inf  # in the slowest of the rounds


@dataclass
class TrialResults:
    """Every `TrialResult` for one kind of card, as kept on disk."""

    path: Path
    of: dict[Operation, dict[Kernel, TrialResult]] = field(default_factory=dict)
    tuned: dict[Operation, Kernel] = field(default_factory=dict)  # the winners of `bench --tune`
    graphed: set[str] = field(default_factory=set)  # see `PallasRoute.graphed`

    @classmethod
    def load(cls, card: Card) -> "TrialResults":
        device = jax.local_devices()[0]
        software = _FORMAT_VERSION, kernel_sources(), jax.__version__, device.client.platform_version
        key = *software, device.device_kind, card
        return cls._read(cache_folder() / f"kernels-{digest(key)}.json")

    @classmethod
    def _read(cls, path: Path) -> "TrialResults":
        results = cls(path)
        if stored := read_cached(path):
            saved = json.loads(stored)
            for operation, kernel, *outcome in saved["results"]:
                results.add(from_json(operation), TrialResult(Kernel.from_json(kernel), *outcome))
            results.tuned = {from_json(operation): Kernel.from_json(kernel) for operation, kernel in saved["tuned"]}
            results.graphed = set(saved["graphed"])
        return results

    def add(self, operation: Operation, result: TrialResult) -> None:
        self.of.setdefault(operation, {})[result.kernel] = result

    def save(self) -> None:
        """Writes the results to disk, merged with any that other processes have saved meanwhile."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock")):
                saved = self._read(self.path)
                self.tuned = saved.tuned | self.tuned
                for operation, saved_by_kernel in saved.of.items():
                    self.of[operation] = saved_by_kernel | self.of.get(operation, {})
                rows = [
                    [to_json(operation), *result]
                    for operation, by_kernel in self.of.items()
                    for result in by_kernel.values()
                ]
                tuned = [[to_json(operation), kernel] for operation, kernel in self.tuned.items()]
                stored = {"version": _FORMAT_VERSION, "results": rows, "tuned": tuned, "graphed": sorted(self.graphed)}
                write_cached(self.path, json.dumps(stored).encode())
        except OSError as error:
            logger.warning("Cannot keep the kernels' results in %s: %s", self.path.parent, error.strerror)
