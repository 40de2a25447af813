"""A table of the tokens that the target found likely after a short context."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.decode.verify import SUCCESSORS
from jaxinfer.draft.candidates import Candidates, merge

_NEWEST_SHARE = 0.3  # of an entry's running average


class SuccessorTable(NamedTuple):
    """A hash table by scope and key, in which an entry evicts any other at its row."""

    tags: Array  # uint32 [rows, 3]: the scope's two words, and the key
    entries: Candidates  # [rows, SUCCESSORS]

    @classmethod
    def empty(cls, rows: int) -> "SuccessorTable":
        return cls(jnp.zeros((rows, 3), jnp.uint32), Candidates.none(rows, SUCCESSORS))

    def get(self, scopes: Array, keys: Array) -> Candidates:
        """`scopes` is [..., 2], and broadcasts against `keys`."""
        rows, tags = self._locate(scopes, keys)
        found = Candidates(self.entries.tokens[rows], self.entries.chances[rows])
        is_own = jnp.all(self.tags[rows] == tags, axis=-1, keepdims=True)
        return Candidates(*(jnp.where(is_own, field, 0) for field in found))

    def refresh(self, scopes: Array, keys: Array, seen: Candidates, valid: Array) -> "SuccessorTable":
        """Blends `seen` into the entries of `keys`, where `valid`."""
        known = self.get(scopes, keys)
        share = jnp.where(known.chances[..., 0] > 0, _NEWEST_SHARE, 1)
        blended = merge(seen.scaled(share), known.scaled(1 - share)).best(SUCCESSORS)
        rows, tags = self._locate(scopes, keys)
        rows = jnp.where(valid, rows, len(self.tags))
        # One writer for each row. A GPU could otherwise pair one scope's tag with another's entry.
        is_overwritten = jnp.triu(rows.ravel()[:, None] == rows.ravel(), k=1).any(axis=1).reshape(rows.shape)
        rows = jnp.where(is_overwritten, len(self.tags), rows)
        return jax.tree.map(lambda old, new: old.at[rows].set(new, mode="drop"), self, SuccessorTable(tags, blended))

    def _locate(self, scopes: Array, keys: Array) -> tuple[Array, Array]:
        """Each scope scatters its keys in its own way, so an eviction does not tell which key another one used."""
        tags = jnp.stack(jnp.broadcast_arrays(scopes[..., 0], scopes[..., 1], keys.astype(jnp.uint32)), axis=-1)
        return (tags[..., 2] * (tags[..., 0] | 1) + tags[..., 1]) % len(self.tags), tags
