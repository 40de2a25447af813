"""Folders of arrays, in Orbax's format."""

import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxinfer.errors import first_line

_ENTRIES_AT_ONCE = 12


def save_arrays(folder: Path, arrays: Any) -> None:
    try:
        checkpointer().save(folder, arrays)
    except Exception as error:
        raise OSError("No space left on device" if "No space" in str(error) else first_line(error)) from error


def checkpointer() -> Any:
    import orbax.checkpoint as ocp  # the import takes a second

    # Quantized codes hardly compress.
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=False, use_compression=False))


class ArrayReader:
    """Reads a saved dict of dicts of arrays, an entry at a time, from any thread.

    Each call to Orbax takes 40 ms, and one call for all would hold the whole model, so it restores a few entries ahead.
    """

    def __init__(self, folder: Path, keys: Mapping[str, Iterable[str]]) -> None:
        """`keys` names each entry's arrays, in the order in which the entries are likely to be read."""
        self._folder = folder.absolute()
        self._keys = keys
        self._restored: dict[str, dict[str, np.ndarray]] = {}
        self._unread = list(keys)
        self._lock = threading.Lock()

    def read(self, name: str) -> dict[str, np.ndarray]:
        import orbax.checkpoint as ocp

        with self._lock:
            if name not in self._restored:
                names = {name, *self._unread[:_ENTRIES_AT_ONCE]}
                self._unread = [name for name in self._unread if name not in names]
                wanted = {name: dict.fromkeys(self._keys[name], ocp.RestoreArgs(np.ndarray)) for name in names}
                arguments = ocp.args.PyTreeRestore(wanted, wanted, partial_restore=True)
                # Calls the handler directly, because a checkpointer would wait for the other hosts.
                self._restored |= checkpointer().handler.restore(self._folder, args=arguments)
            return self._restored.pop(name)
