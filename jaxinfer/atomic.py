"""Writing files and folders so that a kill or a full disk leaves what was there before."""

import contextlib
import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

_RELATIVE_TO_CWD, _EXCHANGE = -100, 2  # of Linux's renameat2


@contextlib.contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yields a path to write to. Of several writers at once, the last wins."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        yield Path(folder) / path.name
        (Path(folder) / path.name).replace(path)


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder to fill. It clears what a killed writer left, and refuses a second live one."""
    from filelock import FileLock, Timeout

    work = path.with_name(f".{path.name}.partial")
    fresh, old = work / "new", work / "old"
    work.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(work / "lock").acquire(blocking=False)
    except Timeout:
        raise BlockingIOError(0, "another process is writing it") from None
    with lock:
        try:
            _put_back(old, path)
            for leftover in (fresh, old):
                shutil.rmtree(leftover, ignore_errors=True)
            fresh.mkdir()
            yield fresh
            _flush(*fresh.rglob("*"), fresh)
            if not (path.exists() and _exchange(fresh, path)):
                if path.exists():
                    path.rename(old)
                fresh.rename(path)
            _flush(path.parent)
        finally:
            _put_back(old, path)
            shutil.rmtree(work, ignore_errors=True)


def _put_back(old: Path, path: Path) -> None:
    """Where folders cannot be exchanged, a writer may stop between its two renames."""
    if old.exists() and not path.exists():
        old.rename(path)


def _exchange(one: Path, other: Path) -> bool:
    """Swaps two paths in one step, if the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and rename(_RELATIVE_TO_CWD, bytes(one), _RELATIVE_TO_CWD, bytes(other), _EXCHANGE) == 0


def _flush(*paths: Path) -> None:
    if os.name == "posix":
        for path in paths:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
