"""Names a value by its hash, for the keys and file names of caches."""

import hashlib


def digest(value: object, digits: int = 16) -> str:
    """The first hexadecimal `digits` of the SHA-256 of `repr(value)`, which must be the same in every process."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:digits]
