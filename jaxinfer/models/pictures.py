"""How a vision tower's rows enter the language model."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax import Array


@dataclass(frozen=True)
class TwoWayAttention:
    """A picture's tokens also attend to its later tokens, so each picture needs a pass to itself."""

    max_tokens: int  # of a picture
    in_full_layers: bool  # or only in the layers with a sliding window


@jax.tree_util.register_static
@dataclass(frozen=True)
class PictureLayout:
    """What a program for passes with pictures is compiled for."""

    # A token's first row takes the place of its embedding. Each further row is added after one more layer (DeepStack).
    rows_per_token: int = 1
    # For M-RoPE, the axis by which each pair of dimensions turns: 0 for time, 1 for the row and 2 for the column.
    rope_axes: tuple[int, ...] = ()
    two_way: TwoWayAttention | None = None
    stand_in_token: int = 0  # a picture's tokens get this token's per-layer or n-gram embeddings


class PictureRows(NamedTuple):
    """The pictures in one pass."""

    layout: PictureLayout
    rows: Array  # [batch, nodes, rows_per_token, hidden]; zeros for text
    is_picture: Array  # bool [batch, nodes]
    positions: Array | None  # for M-RoPE, int32 [batch, nodes, pairs], of the text too
