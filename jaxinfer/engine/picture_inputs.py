"""Packs the pictures in a chunk of prefill into the arrays that its program takes."""

from typing import Any

import numpy as np

from jaxinfer.engine.batch import Prefill
from jaxinfer.models.pictures import PictureLayout, PictureRows


def picture_rows(work: Prefill, layout: PictureLayout, chunk: int, hidden_size: int) -> PictureRows:
    """The pictures must have been encoded. `chunk` is the program's number of tokens."""
    rows: Any = np.zeros((1, chunk, layout.rows_per_token, hidden_size), np.float32)
    is_picture: Any = np.zeros((1, chunk), bool)
    coordinates = np.zeros((1, chunk, 3), np.int32)
    for request in work.requests:
        start = request.blocks.cached
        coordinates[0] = (start + request.position_offset_at(start) + np.arange(chunk))[:, None]
        for span in work.pictures:
            assert span.encoding.rows is not None
            indices = span.indices_within(start, start + work.tokens)
            columns = span.positions[indices] - start
            rows[0, columns] = span.encoding.rows[indices]
            is_picture[0, columns] = True
            if span.coordinates is not None:
                first_position = span.start + request.position_offset_at(span.start)
                coordinates[0, columns] = first_position + span.coordinates[indices]
                coordinates[0, span.end - start :] += span.position_offset
    positions: Any = coordinates[..., list(layout.rope_axes)] if layout.rope_axes else None
    return PictureRows(layout, rows, is_picture, positions)
