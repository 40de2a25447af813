"""A job's rows, and their results."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from jaxinfer.batch.cells import as_text
from jaxinfer.inputs.tables import column_key

Result = dict[str, Any]  # by the name of the output's column; "error" is there only if the row failed


class Row(NamedTuple):
    number: int  # from 0, over all of the job's inputs
    cells: dict[str, Any]
    folder: Path  # from which a picture's path starts

    def digest(self, seed: int) -> bytes:
        """Hashes the job's seed and the row's cells, whatever their file's format, their order and the row's place."""
        texts = ((column_key(name), as_text(cell)) for name, cell in self.cells.items())
        content = sorted(pair for pair in texts if pair[1])
        return hashlib.sha256(json.dumps([seed, content]).encode()).digest()

    def seed(self, job_seed: int) -> int:
        return int.from_bytes(self.digest(job_seed)[:8], "little")


def is_openai_line(cells: dict[str, Any]) -> bool:
    return "custom_id" in cells and "body" in cells and isinstance(cells["body"], dict)
