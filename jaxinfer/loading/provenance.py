"""Which model a checkpoint was made from.

Checkpoints are shared, so one that was made from a folder records only that folder's name. Its path stays on this
machine, in the cache folder.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from jaxinfer.cache_files import read_cached, try_write_cached
from jaxinfer.host import cache_folder
from jaxinfer.hub import CopiedSource, Source, full_name, is_local
from jaxinfer.loading.checkpoint import Manifest


def public_name(source: Source) -> str:
    return source.location.resolve().name if is_local(source) else source.name


def source_record(source: Source) -> dict[str, Any]:
    """The fields of a manifest's `made` that name the source."""
    if isinstance(source, CopiedSource):  # its weights may have been trained since, so no baseline can be assumed
        return {"source": source.original, "source_is_folder": True}
    return {"source": public_name(source), "source_is_folder": is_local(source)}


def remember_source(checkpoint: Path, source: Source) -> None:
    manifest = Manifest.find(Source(str(checkpoint), checkpoint))
    if manifest and is_local(source):
        try_write_cached(_path_file(manifest), os.fsencode(full_name(source)), "the source's path, for `eval`")


def find_original(source: Source) -> str | None:
    """The name or path of the model that a checkpoint was made from, or of the source itself. None if unknown."""
    if (manifest := Manifest.find(source)) is None:
        return source.name
    if not manifest.made.get("source_is_folder"):
        return str(manifest.made.get("source", source.name))
    stored = read_cached(_path_file(manifest))
    return os.fsdecode(stored) if stored else None


def original_name(source: Source) -> str:
    """As `find_original`, but falls back to the source folder's bare name."""
    manifest = Manifest.find(source)
    return find_original(source) or str(manifest and manifest.made.get("source"))


def _path_file(manifest: Manifest) -> Path:
    identity = json.dumps([manifest.made.get("source"), manifest.checksums], sort_keys=True)
    return cache_folder() / "sources" / hashlib.sha256(identity.encode()).hexdigest()[:32]
