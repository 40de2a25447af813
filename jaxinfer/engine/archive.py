"""Copies a runner's pages to disk and back. Each model's are filed apart, so a change of drafter loses none."""

import jax
import numpy as np

from jaxinfer.cache.allocator import Key
from jaxinfer.cache.paged import PAGE_SIZE
from jaxinfer.cache.snapshots import SnapshotFolder
from jaxinfer.cache.transfer import copy_in, copy_out, from_bytes
from jaxinfer.engine.runner import Runner
from jaxinfer.errors import ModelError
from jaxinfer.host import format_bytes
from jaxinfer.models.fingerprint import fingerprint


class Archive:
    def __init__(self, folder: SnapshotFolder, runner: Runner) -> None:
        self.folder, self._runner = folder, runner
        self._sizes = [model.pool_layout.bytes_per_token * PAGE_SIZE for model in runner.models]
        if 2 * sum(self._sizes) > folder.max_bytes:
            raise ModelError(
                f"{PAGE_SIZE} tokens take {format_bytes(sum(self._sizes))} on disk, "
                f"and the cap is {format_bytes(folder.max_bytes)}; raise --cache-dir-gb"
            )
        self._fingerprints = [fingerprint(model) for model in runner.models]

    def keep(self, key: Key, page: int, age: int, *, patient: bool) -> None:
        """Unless `patient`, it skips the page when the disk is behind."""
        for index in range(len(self._sizes)):
            if not self.folder.touch(name := self._name(index, key), age) and (patient or not self.folder.is_behind):
                self.folder.save(name, self._get(index, page), age)

    def restore(self, index: int, key: Key, page: int) -> bool:
        """Fills a page of the pool with that index, if there is a sound snapshot of it."""
        data = self.folder.load(self._name(index, key), self._sizes[index])
        if data is not None:
            self._put(index, page, data)
        return data is not None

    def warm_up(self) -> None:
        """Compiles both copies, by putting a page back where it was."""
        for index in range(len(self._sizes)):
            self._put(index, 0, np.concatenate([part.reshape(-1).view(np.uint8) for part in self._get(index, 0)]))

    def _get(self, index: int, page: int) -> list[np.ndarray]:
        pool, route = self._runner.resident.pools[index], self._runner.models[index].route
        return jax.device_get(copy_out(route, pool, np.int32(page)))

    def _put(self, index: int, page: int, data: np.ndarray) -> None:
        pools, route = self._runner.resident.pools, self._runner.models[index].route
        pools[index] = copy_in(route, pools[index], np.int32(page), from_bytes(pools[index], data))

    def _name(self, index: int, key: Key) -> str:
        return f"{self._fingerprints[index]}-{key.hex()}"
