"""A folder of pages that outlive the process: one file per page, so that conversations share a common prefix.

Files are written in the background, each whole or not at all. Several processes may share the folder. A caller never
waits long for the disk: while the disk is slow, pages count as missing, and are not written.
"""

import contextlib
import logging
import os
import struct
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import xxhash

from jaxinfer.errors import ModelError
from jaxinfer.filesystem import make_private
from jaxinfer.host import available_memory
from jaxinfer.kv_cache.slow_disk import DiskWaits
from jaxinfer.memory import host_buffer

logger = logging.getLogger(__name__)


FORMAT_VERSION = 1

_MAGIC = b"jaxinfer page\n"
_HEADER = struct.Struct("<16sI28x16s")  # the magic, the version and the checksum, in 64 bytes
_MOST_PENDING_BYTES = 2 << 30  # in memory, waiting for the disk; and at most an eighth of what is free
_SLACK = 0.1  # the fraction of the cap that may be written between two scans of the folder
_ABANDONED_AFTER_S = 600


class SnapshotFolder:
    """A size-capped folder of cache pages. A page's `age` is its file's mtime in ns, and the oldest are evicted."""

    def __init__(self, parent: Path, max_bytes: int) -> None:
        self.path = parent.expanduser().absolute() / f"snapshots-v{FORMAT_VERSION}"
        self.max_bytes = max_bytes
        try:
            self._make_private()
        except OSError as error:
            raise ModelError(f"cannot keep snapshots in {parent}: {error.strerror}; see --cache-dir") from error
        self._writer = ThreadPoolExecutor(1, "jaxinfer-snapshots")  # Python waits for it before it exits
        self._pending: dict[str, list[np.ndarray]] = {}  # the bytes of each page that is yet to be written
        self._pending_bytes = 0
        self._most_pending = min(_MOST_PENDING_BYTES, available_memory() // 8)
        self._lock = threading.Lock()
        self._waits = DiskWaits(self.path)
        self._room = 0  # bytes until the next scan; at 0, nothing is scanned or evicted before the first write
        self._failing = False

    def has(self, name: str) -> bool:
        return name in self._pending or bool(self._waits.ask(self._file(name).exists))

    def wants(self, name: str, age: int) -> bool:
        """Whether the page is missing, and could be written now. If its file exists, sets the file's mtime to `age`."""

        def is_missing() -> bool:
            try:
                os.utime(self._file(name), ns=(age, age))
            except OSError:
                return True
            return False

        return (
            name not in self._pending and bool(self._waits.ask(is_missing)) and self._pending_bytes < self._most_pending
        )

    def save(self, name: str, arrays: Sequence[np.ndarray], age: int) -> None:
        content = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]
        with self._lock, contextlib.suppress(RuntimeError):  # the interpreter is shutting down
            if name not in self._pending:
                self._pending[name] = content
                self._pending_bytes += sum(map(len, content))
                self._writer.submit(self._write, name, age)

    def load(self, name: str, size: int) -> np.ndarray | None:
        """Returns the page's `size` bytes, or None if the page is missing or damaged, or the disk is too slow."""
        if (content := self._pending.get(name)) is not None:
            return np.concatenate([np.zeros(0, np.uint8), *content])
        return self._waits.ask(lambda: self._read(name, size), size)

    def _read(self, name: str, size: int) -> np.ndarray | None:
        path = self._file(name)
        content = host_buffer((size,), np.uint8)
        try:
            with path.open("rb") as file:
                header = file.read(_HEADER.size)
                is_complete = file.readinto(content.data) == size and not file.read(1)
        except OSError:
            return None
        if is_complete and header == _header(name, [content]):
            return content
        logger.warning("The snapshot %s is damaged, so its tokens are computed again", path)
        with contextlib.suppress(OSError):
            path.unlink()
        return None

    def flush(self) -> None:
        self._writer.submit(lambda: None).result()

    def _file(self, name: str) -> Path:
        return self.path / f"{name}.page"

    def _make_private(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        make_private(self.path)
        tempfile.TemporaryFile(dir=self.path).close()

    def _write(self, name: str, age: int) -> None:
        content = self._pending[name]
        size = _HEADER.size + sum(map(len, content))
        try:
            if size > self._room:
                self._make_private()  # someone may have deleted it
                self._room = self._make_room(size)
            if size <= self._room:
                self._room -= size
                self._replace(self._file(name), [_header(name, content), *(part.data for part in content)], age)
            self._failing = False
        except OSError as error:
            if not self._failing:
                logger.warning("Cannot write snapshots in %s: %s. Generation goes on", self.path, error.strerror)
            self._room = 0
            self._failing = True
        finally:
            with self._lock:
                self._pending_bytes -= sum(map(len, self._pending.pop(name)))

    def _replace(self, path: Path, parts: Sequence[bytes | memoryview], age: int) -> None:
        """Writes a file atomically, by a rename. There is no fsync: the checksum detects a file torn by a power cut."""
        descriptor, partial = tempfile.mkstemp(".partial", dir=self.path)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines(parts)
            Path(partial).replace(path)
        finally:
            Path(partial).unlink(missing_ok=True)
        os.utime(path, ns=(age, age))

    def _make_room(self, size: int) -> int:
        """Deletes the oldest pages if `size` more bytes would not fit.

        Returns the number of bytes that may be written before the folder must be scanned again.
        """
        pages = []
        slack = max(size, int(_SLACK * self.max_bytes))
        for path in self.path.iterdir():
            with contextlib.suppress(FileNotFoundError):  # another process came first
                status = path.stat()
                if path.suffix == ".page":
                    pages.append((status.st_mtime_ns, status.st_size, path))
                elif path.suffix == ".partial" and status.st_mtime < time.time() - _ABANDONED_AFTER_S:
                    path.unlink()
        pages.sort(reverse=True)
        free_bytes = self.max_bytes - sum(page_bytes for _, page_bytes, _ in pages)
        if free_bytes < size:
            while pages and free_bytes < slack:
                _, page_bytes, path = pages.pop()
                path.unlink(missing_ok=True)
                free_bytes += page_bytes
        return min(free_bytes, slack)


def _header(name: str, content: Sequence[np.ndarray]) -> bytes:
    """Builds a page file's header. The checksum covers the page's name, so a file cannot stand in for another."""
    checksum = xxhash.xxh3_128(name.encode())
    for part in content:
        checksum.update(part.data)
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, checksum.digest())
