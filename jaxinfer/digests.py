"""Names a value or a file by its hash."""

import hashlib
from pathlib import Path
from typing import Any

import xxhash


def digest(value: object, digits: int = 16) -> str:
    """The first hexadecimal `digits` of the SHA-256 of `repr(value)`, which must be the same in every process."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:digits]


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return stream_digest(stream)


def stream_digest(stream: Any) -> str:
    """A fast hash, which tells whether a file has changed, and does not stand up to forgery."""
    make_hash: Any = xxhash.xxh3_128
    return hashlib.file_digest(stream, make_hash).hexdigest()
