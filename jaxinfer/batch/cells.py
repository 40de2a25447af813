"""A cell of any type, as JSON or as text."""

import base64
import datetime
import json
import math
from typing import Any

import numpy as np


def as_json(value: Any) -> str:
    return json.dumps(_plain(value), ensure_ascii=False)


def as_text(value: Any) -> str:
    """A string stays as it is, an empty cell is "", and a number, a list or an object is written as JSON."""
    plain = _plain(value)
    return "" if plain is None else plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def as_float32(values: Any) -> list[float]:
    """Each value with the fewest digits that give its float32 again, which halves its size as text."""
    return [float(text) for text in np.asarray(values, np.float32).astype(str)]


def _plain(value: Any) -> Any:
    """Converts what Parquet can hold, and JSON cannot."""
    match value:
        case str() | int() | None:
            return value
        case float():
            return value if math.isfinite(value) else None
        case dict():
            return {key: _plain(member) for key, member in value.items()}
        case list() | tuple():
            return list(map(_plain, value))
        case bytes():
            return base64.b64encode(value).decode()
        case datetime.date() | datetime.time():
            return value.isoformat()
    return str(value)
