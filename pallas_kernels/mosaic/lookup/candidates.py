"""Short lists of tokens and their probabilities ("chances"), with an entry in each lane.

All four warps hold the same list.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.mosaic.indexing import gather, scatter
from pallas_kernels.mosaic.registers import LANES, Ref, by_rows, iota, spread
from pallas_kernels.mosaic.shared_memory import block_barrier, row_major
from pallas_kernels.mosaic.target import Target

LISTS = by_rows(1, LANES, vector=1, lanes=LANES)  # [any, 32]: a thread holds a column
LIST = LISTS.reduce(0)


def lanes() -> Array:
    return iota((LANES,), 0, LIST)


class Candidates(NamedTuple):
    """A list of tokens and their chances, each [32]. Past the list's end, the chances are zero."""

    tokens: Any
    chances: Any

    @classmethod
    def scratch(cls) -> "Candidates":
        """The shared memory that `merge_best` needs."""
        return cls(row_major((LANES,), jnp.int32), row_major((LANES,), jnp.float32))

    @classmethod
    def load(cls, target: Target, tokens: Ref, chances: Ref, count: int) -> "Candidates":
        places = [jnp.minimum(lanes(), count - 1)]
        found = cls(gather(target, tokens, places, LIST), gather(target, chances, places, LIST))
        return found.where(lanes() < count)

    def store(self, target: Target, tokens: Ref, chances: Ref, count: int, first: int = 0) -> None:
        for ref, values in zip((tokens, chances), self, strict=True):
            scatter(target, ref, [lanes() + first], values, LIST, where=lanes() < count)

    def where(self, is_kept: Array) -> "Candidates":
        return Candidates(self.tokens, jnp.where(is_kept, self.chances, 0))

    def scaled(self, factor: Array | float) -> "Candidates":
        return Candidates(self.tokens, self.chances * factor)


def merge_best(target: Target, scratch: Candidates, lists: list[tuple[Candidates, int]], count: int) -> Candidates:
    """Merges `lists`, which are pairs of (candidates, length), and keeps the `count` likeliest tokens, best first.

    A token that appears several times gets the sum of its chances, at its first position. Of two entries with equal
    chances, the earlier entry wins.
    """
    length = 0
    block_barrier(target)
    for candidates, own_length in lists:
        candidates.store(target, *scratch, own_length, first=length)
        length += own_length
    block_barrier(target)
    tokens = gather(target, scratch.tokens, [jnp.minimum(lanes(), length - 1)], LIST)

    # Each lane compares its entry with all the others, which lie along the first axis.
    shape = length, LANES
    other_indices = iota(shape, 0, LISTS)
    is_earlier = other_indices < iota(shape, 1, LISTS)
    is_same = gather(target, scratch.tokens, [other_indices], LISTS) == spread(tokens, shape, 1, LISTS)
    sums = jnp.where(is_same, gather(target, scratch.chances, [other_indices], LISTS), 0).sum(axis=0)
    merged = jnp.where(_count(is_same & is_earlier) > 0, 0, sums)

    block_barrier(target)
    scatter(target, scratch.chances, [lanes()], merged, LIST)
    block_barrier(target)
    other_chances = gather(target, scratch.chances, [other_indices], LISTS)
    own_chances = spread(merged, shape, 1, LISTS)
    ranks = _count((other_chances > own_chances) | ((other_chances == own_chances) & is_earlier))

    block_barrier(target)
    for ref, values in zip(scratch, (tokens, merged), strict=True):
        scatter(target, ref, [ranks], values, LIST, where=lanes() < length)
    block_barrier(target)
    return Candidates.load(target, *scratch, count)


def _count(marks: Array) -> Array:
    return marks.astype(jnp.int32).sum(axis=0)
