"""A table of the tokens that the target found likely after a short context."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxinfer.decode.verify import SUCCESSORS
from jaxinfer.draft.candidates import Candidates, merge

_NEWEST_SHARE = 0.3  # of an entry's running average


class SuccessorTable(NamedTuple):
    """A key lives at key % rows, and evicts any other key there."""

    keys: Array  # uint32 [rows]
    entries: Candidates  # [rows, SUCCESSORS]

    @classmethod
    def empty(cls, rows: int) -> "SuccessorTable":
        entries = Candidates(jnp.zeros((rows, SUCCESSORS), jnp.int32), jnp.zeros((rows, SUCCESSORS), jnp.float32))
        return cls(jnp.zeros(rows, jnp.uint32), entries)

    def get(self, keys: Array) -> Candidates:
        rows = keys % len(self.keys)
        return Candidates(self.entries.tokens[rows], self.entries.chances[rows]).scaled(self.keys[rows] == keys)

    def refresh(self, keys: Array, seen: Candidates, valid: Array) -> "SuccessorTable":
        """Blends `seen` into the entries of `keys`, where `valid`."""
        known = self.get(keys)
        share = jnp.where(known.chances[..., 0] > 0, _NEWEST_SHARE, 1)
        blended = merge(seen.scaled(share), known.scaled(1 - share)).best(SUCCESSORS)
        rows = jnp.where(valid, keys % len(self.keys), len(self.keys))
        entries = (old.at[rows].set(new, mode="drop") for old, new in zip(self.entries, blended, strict=True))
        return SuccessorTable(self.keys.at[rows].set(keys, mode="drop"), Candidates(*entries))
