"""The candidates that may follow a node: a copy from the context, and what the tables hold for its last tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.mosaic.indexing import gather
from pallas_kernels.mosaic.lookup.candidates import LIST, Candidates, lanes, merge_best
from pallas_kernels.mosaic.lookup.tables import Contexts, Settings, Table, look_up, tag_of
from pallas_kernels.mosaic.registers import LANES, full
from pallas_kernels.mosaic.target import Target

_THREEFRY_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_THREEFRY_PARITY = 0x1BD11BDA


class PathEnd(NamedTuple):
    """The tip of a path in a draft tree. All are scalars."""

    recent: Sequence[Array]  # the path's last tokens, oldest first
    depth: Array
    match_length: Array  # of the longest suffix of the path that occurs in the context with a token after it
    match_end: Array


class Guesser(NamedTuple):
    """Proposes candidates for one row, inside a kernel."""

    target: Target
    settings: Settings
    row: Any
    scratch: Candidates
    singles: Table
    pairs: Table  # this table holds the groups' n-grams too
    contexts: Contexts

    def guess(self, end: PathEnd) -> Candidates:
        settings = self.settings
        contexts = self.contexts
        odds = settings.odds_per_matched_token * jnp.maximum(end.match_length.astype(jnp.float32) - 0.5, 0)
        following = contexts.tokens[self.row, jnp.minimum(end.match_end + 1, contexts.tokens.shape[1] - 1)]
        copy = Candidates(full((LANES,), following, LIST, jnp.int32), full((LANES,), odds / (1 + odds), LIST))
        copy = self._allowed(copy.where(lanes() == 0), end)

        pair = self._found(self.pairs, end, 2).scaled(settings.pair_trust)
        single = self._found(self.singles, end, 1).scaled(settings.single_trust * (1 - pair.chances.sum()))
        rest = 1 - copy.chances.sum()
        successors = self.pairs.successors
        unshared = self._best([(copy, 1), (pair.scaled(rest), successors), (single.scaled(rest), successors)])
        if contexts.in_group is None:
            return unshared

        def with_group() -> Candidates:
            found = self._found(self.pairs, end, settings.group_tokens)
            shared = self._reweight_by_noise(found, end).scaled(settings.group_trust)
            return self._best([(shared, successors), (unshared.scaled(1 - shared.chances.sum()), settings.guesses)])

        return lax.cond(contexts.in_group[self.row] != 0, with_group, lambda: unshared)

    def _best(self, lists: list[tuple[Candidates, int]]) -> Candidates:
        return merge_best(self.target, self.scratch, lists, self.settings.guesses)

    def _found(self, table: Table, end: PathEnd, tokens: int) -> Candidates:
        """Looks up the path's last `tokens` tokens in `table`, and drops the candidates that a grammar forbids."""
        tag = tag_of(self.settings, self.contexts, self.row, end.recent[-tokens:])
        return self._allowed(look_up(self.target, table, tag), end)

    def _allowed(self, found: Candidates, end: PathEnd) -> Candidates:
        """Zeroes the chances of the tokens that a grammar forbids. The grammar's mask is known only at the root."""
        if self.contexts.allowed is None:
            return found
        words = self.contexts.allowed.at[self.row]
        places = found.tokens >> 5
        word = gather(self.target, words, [jnp.minimum(places, words.shape[0] - 1)], LIST)
        is_in_mask = (places < words.shape[0]) & (word >> (found.tokens & 31).astype(jnp.uint32) & 1 == 1)
        return found.where(is_in_mask | (full((LANES,), end.depth, LIST, jnp.int32) > 0))

    def _reweight_by_noise(self, found: Candidates, end: PathEnd) -> Candidates:
        """Reweights the chances by the Gumbel noise that this row will sample with at that position.

        The noise depends only on the seed, the position and the token, so it is known in advance.
        """
        contexts = self.contexts
        seed = contexts.seeds[self.row, 0], contexts.seeds[self.row, 1]
        position = full((LANES,), contexts.lengths[self.row] + end.depth, LIST, jnp.int32)
        bits = _threefry(seed, position.astype(jnp.uint32), found.tokens.astype(jnp.uint32))
        uniform = ((bits >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-23
        temperature = contexts.temperatures[self.row]
        scores = self.settings.group_sharpness * (jnp.log(found.chances) - temperature * jnp.log(-jnp.log(uniform)))
        weights = jnp.exp(scores - scores.max())
        total = full((LANES,), found.chances.sum(), LIST)
        chances = weights / weights.sum() * jnp.exp(temperature * jnp.log(total))
        return Candidates(found.tokens, chances).where(found.chances > 0)


def _threefry(key: tuple[Array, Array], first: Array, second: Array) -> Array:
    """The first word of Threefry-2x32 with 20 rounds (Salmon et al., 2011), which Mosaic GPU cannot lower itself."""
    keys = key[0], key[1], key[0] ^ key[1] ^ jnp.uint32(_THREEFRY_PARITY)
    first += keys[0]
    second += keys[1]
    for injection in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[(injection - 1) % 2]:
            first += second
            second = (second << rotation | second >> 32 - rotation) ^ first
        first += keys[injection % 3]
        second += keys[(injection + 1) % 3] + injection
    return first
