"""The files of the cache folder. Each ends in a checksum, and the least recently used are deleted over a size cap."""

import contextlib
import logging
import math
import os
import zlib
from pathlib import Path
from typing import NamedTuple

from jaxinfer.errors import JaxinferError
from jaxinfer.filesystem import replacing_file
from jaxinfer.host import cache_folder

logger = logging.getLogger(__name__)

CAP_VARIABLE = "JAXINFER_CACHE_GB"
DEFAULT_CAP_GB = 5.0

_RECORDS = "sources"  # the subfolder that records where checkpoints came from, which cannot be rebuilt
_TRAILER_BYTES = 16


class CachedFile(NamedTuple):
    used_at: float
    size: int
    path: Path


def read_cached(path: Path) -> bytes | None:
    """Returns the content that `write_cached` was given, or None if the file is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content = stored[:-_TRAILER_BYTES]
    if stored[-_TRAILER_BYTES:] != _trailer(content):
        logger.warning("%s is damaged, so it is made again", path)
        return None
    with contextlib.suppress(OSError):  # a read-only cache folder is still of use
        os.utime(path)
    return content


def write_cached(path: Path, content: bytes) -> None:
    """Writes the content and its checksum atomically, and trims the cache.

    The checksum comes last, as a shared library still loads with trailing bytes.
    """
    with replacing_file(path) as fresh:
        fresh.write_bytes(content + _trailer(content))
    trim_cache(keep=path)


def try_write_cached(path: Path, content: bytes, what: str) -> None:
    """Calls `write_cached`, and only logs a warning if that fails. `what` names the content in the warning."""
    try:
        write_cached(path, content)
    except OSError as error:
        logger.warning("Cannot keep %s in %s: %s", what, path.parent, error.strerror)


def _trailer(content: bytes) -> bytes:
    return b"\ncrc32 %08x\n" % zlib.crc32(content)


def cap_bytes() -> int:
    stated = os.environ.get(CAP_VARIABLE) or DEFAULT_CAP_GB
    with contextlib.suppress(ValueError):
        if 0 <= float(stated) * 1e9 < math.inf:
            return int(float(stated) * 1e9)
    raise JaxinferError(f"{CAP_VARIABLE} must be a number of gigabytes, not {stated!r:.80}")


def cached_files() -> list[CachedFile]:
    """Lists the cached files that can be rebuilt, least recently used first.

    Files that are still being written lie in temporary folders, and are left out.
    """
    folder = cache_folder()
    files = []
    for path in (*folder.glob("*.json"), *folder.glob("*/*")):
        with contextlib.suppress(OSError):  # another process has just deleted it
            status = path.stat()
            if path.is_file() and path.parent.name != _RECORDS and not path.parent.name.startswith("tmp"):
                # JAX does not touch its files on use, but the file system updates atime about once a day.
                files.append(CachedFile(max(status.st_mtime, status.st_atime), status.st_size, path))
    return sorted(files)


def trim_cache(keep: Path | None = None) -> None:
    files = cached_files()
    excess = sum(file.size for file in files) - cap_bytes()
    for _, size, path in files:
        if excess > 0 and path != keep:
            with contextlib.suppress(OSError):
                path.unlink()
            excess -= size
