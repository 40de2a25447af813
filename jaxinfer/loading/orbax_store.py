"""Folders of arrays, in Orbax's format."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from jaxinfer.errors import first_line
from jaxinfer.memory import host_buffer


def save_arrays(folder: Path, arrays: Any) -> None:
    try:
        checkpointer().save(folder, arrays)
    except Exception as error:
        raise OSError("No space left on device" if "No space" in str(error) else first_line(error)) from error


def checkpointer() -> Any:
    import orbax.checkpoint as ocp  # it takes a second

    # Codes hardly compress.
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=False, use_compression=False))


class ArrayReader:
    """Reads a saved dict of dicts an entry at a time, from any thread.

    It goes straight to TensorStore, which Orbax writes through. Orbax would bring in all of it at once, and by
    way of a second copy.
    """

    def __init__(self, folder: Path) -> None:
        import tensorstore

        self._keys: dict[str, list[str]] = {}
        for leaf in json.loads((folder / "_METADATA").read_bytes())["tree_metadata"].values():
            name, key = (level["key"] for level in leaf["key_metadata"])
            self._keys.setdefault(name, []).append(key)
        files = {"driver": "file", "path": f"{folder.absolute()}/", "file_io_mode": {"mode": "memmap"}}
        self._store = tensorstore.KvStore.open({"driver": "ocdbt", "base": files}).result()

    def read(self, name: str) -> dict[str, np.ndarray]:
        return {key: self._array(f"{name}.{key}/") for key in self._keys.get(name, ())}

    def _array(self, path: str) -> np.ndarray:
        import tensorstore

        stored = tensorstore.open({"driver": "zarr"}, kvstore=self._store / path, read=True).result()
        array = host_buffer(stored.shape, stored.dtype.numpy_dtype)
        tensorstore.array(array, copy=False, write=True).write(stored).result()
        return array
