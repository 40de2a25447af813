"""Moves the KV cache between the device and disk."""

import itertools

import jax
import numpy as np

from jaxinfer.engine.model_runner import ModelRunner
from jaxinfer.errors import ModelError
from jaxinfer.host import format_bytes
from jaxinfer.kv_cache.allocator import Key
from jaxinfer.kv_cache.paged import PAGE_SIZE
from jaxinfer.kv_cache.pool import Unit
from jaxinfer.kv_cache.snapshots import SnapshotFolder
from jaxinfer.models.fingerprint import dependent_fingerprint, fingerprint
from jaxinfer.models.model import Model


class KVOffloader:
    """Saves pages and state checkpoints as snapshots on disk, and restores them. Each model has its own snapshots."""

    def __init__(self, folder: SnapshotFolder, runner: ModelRunner) -> None:
        self.folder = folder
        self._runner = runner
        self._indices = range(len(runner.models))
        units: tuple[Unit, ...] = ("page", "slot") if runner.slots else ("page",)
        self._shapes = {(index, unit): runner.shapes_of(index, unit) for index in self._indices for unit in units}
        if 2 * (smallest := sum(sum(self._leaf_bytes(*key)) for key in self._shapes)) > folder.max_bytes:
            raise ModelError(
                f"{PAGE_SIZE} tokens take {format_bytes(smallest)} on disk, "
                f"and the cap is {format_bytes(folder.max_bytes)}; raise --cache-dir-gb"
            )
        # Such a drafter's pages come from the target's states, so it cannot recompute a missing page.
        self.draft_needs_target_states = bool(runner.drafter.taps) and len(runner.models) > 1
        self.set_target(runner.model)

    def set_target(self, target: Model) -> None:
        """Names later snapshots by this target's weights."""
        target_fingerprint = fingerprint(target)
        drafter = self._runner.drafter
        self._fingerprints = [target_fingerprint] + [
            dependent_fingerprint(draft_model, drafter, target_fingerprint)
            if self.draft_needs_target_states
            else fingerprint(draft_model)
            for draft_model in self._runner.models[1:]
        ]

    def has(self, key: Key) -> bool:
        return self.folder.has(self._name(0, key, "page"))

    def save(self, key: Key, unit: Unit, place: int, age: int) -> None:
        """Writes every model's page or slot in the background. Skips the writes if the disk is far behind."""
        for index in self._indices:
            name = self._name(index, key, unit)
            if self.folder.wants(name, age):
                self.folder.save(name, self._get(index, unit, place), age)

    def restore(self, key: Key, unit: Unit, place: int, *, target_only: bool = False) -> bool:
        """Fills that page or slot for every model, or for none if a snapshot is missing or damaged."""
        indices = self._indices[:1] if target_only else self._indices
        found = [data for index in indices if (data := self._load(index, key, unit)) is not None]
        if len(found) < len(indices):
            return False
        for index, data in enumerate(found):
            self._put(index, unit, place, data)
        return True

    def warm_up(self) -> None:
        """Compiles the copy programs, by copying page 0 and slot 0 out and back in."""
        for index, unit in self._shapes:
            parts = [part.reshape(-1).view(np.uint8) for part in self._get(index, unit, 0)]
            self._put(index, unit, 0, np.concatenate([np.zeros(0, np.uint8), *parts]))

    def _load(self, index: int, key: Key, unit: Unit) -> np.ndarray | None:
        return self.folder.load(self._name(index, key, unit), sum(self._leaf_bytes(index, unit)))

    def _get(self, index: int, unit: Unit, place: int) -> list[np.ndarray]:
        return jax.tree.leaves(jax.device_get(self._runner.copy_out(index, unit, place)))

    def _put(self, index: int, unit: Unit, place: int, data: np.ndarray) -> None:
        shapes, structure = jax.tree.flatten(self._shapes[index, unit])
        parts = np.split(data, list(itertools.accumulate(self._leaf_bytes(index, unit))))[:-1]
        arrays = [part.view(like.dtype).reshape(like.shape) for part, like in zip(parts, shapes, strict=True)]
        self._runner.copy_in(index, unit, place, jax.tree.unflatten(structure, arrays))

    def _leaf_bytes(self, index: int, unit: Unit) -> list[int]:
        return [leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self._shapes[index, unit])]

    def _name(self, index: int, key: Key, unit: Unit) -> str:
        name = f"{self._fingerprints[index]}-{key.hex()}"
        return f"{name}-slot" if unit == "slot" else name
