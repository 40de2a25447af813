"""The inputs of lookup, and its hash tables from a scope and an n-gram to the likeliest next tokens."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.mosaic.lookup.candidates import Candidates
from pallas_kernels.mosaic.target import Target


class Settings(NamedTuple):
    """How far each source of candidates is trusted, and the sizes that no array's shape gives."""

    guesses: int  # the number of candidates at each node
    group_tokens: int  # the length of a group's n-grams, which are the longest n-grams
    longest_match: int
    hash_multiplier: int
    newest_share: float  # the weight of the newest observation in an entry's running average
    odds_per_matched_token: float
    pair_trust: float
    single_trust: float
    group_trust: float
    group_sharpness: float


class Contexts(NamedTuple):
    """The sequences that are drafted for."""

    tokens: Any  # int32 [batch, width]
    lengths: Any  # int32 [batch]
    scopes: Any  # uint32 [batch, 2]; a row sees only the entries of its own scope
    in_group: Any = None  # int32 [batch]: whether other requests sample from the same prompt; None for no groups
    seeds: Any = None  # uint32 [batch, 2], with groups
    temperatures: Any = None  # float32 [batch], with groups
    allowed: Any = None  # uint32 [batch, words]: a bit for each token that a grammar lets follow the root


class Table(NamedTuple):
    tags: Any  # uint32 [rows, 3]: the scope's two words, and the key
    tokens: Any  # int32 [rows, successors]
    chances: Any  # float32 [rows, successors]

    @property
    def successors(self) -> int:
        return self.tokens.shape[1]


def tag_of(settings: Settings, contexts: Contexts, row: Array, ngram: Sequence[Array]) -> list[Array]:
    """Returns the tag of an n-gram, given oldest token first: the row's two scope words, and the n-gram's hash."""
    multiplier = jnp.uint32(settings.hash_multiplier)
    key = functools.reduce(lambda key, token: key * multiplier + token, (token.astype(jnp.uint32) for token in ngram))
    return [contexts.scopes[row, 0], contexts.scopes[row, 1], key]


def place_of(table: Table, tag: Sequence[Array]) -> Array:
    """Returns the row of the hash table in which the tag belongs."""
    first, second, key = tag
    return lax.rem(key * (first | 1) + second, jnp.uint32(table.tags.shape[0])).astype(jnp.int32)


def look_up(target: Target, table: Table, tag: Sequence[Array]) -> Candidates:
    """Returns the table's candidates for the tag, or zeros if the tag's row holds another tag."""
    place = place_of(table, tag)
    is_hit = functools.reduce(jnp.logical_and, (table.tags[place, index] == word for index, word in enumerate(tag)))
    found = Candidates.load(target, table.tokens.at[place], table.chances.at[place], table.successors)
    return Candidates(found.tokens * is_hit.astype(jnp.int32), found.chances * is_hit.astype(jnp.float32))
