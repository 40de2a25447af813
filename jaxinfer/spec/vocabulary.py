"""Translates between the target's tokens and a draft model's, which are called pieces here."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.text.tokenizer import Tokenizer

MOST_PIECES = 8  # per token; a token with more pieces keeps only its first MOST_PIECES


class SameVocabulary(NamedTuple):
    """Stands in for `VocabularyMap` where the two models have one tokenizer."""

    def first_pieces(self, tokens: Array) -> Array:
        return tokens

    def last_pieces(self, tokens: Array) -> Array:
        return tokens

    def is_one_piece(self, tokens: Array) -> Array:
        return jnp.ones(tokens.shape, bool)

    def to_tokens(self, pieces: Array) -> Array:
        return pieces


class VocabularyMap(NamedTuple):
    """Tables between tokens and pieces. No tokenizer can run in the loop, so each token is cut into pieces alone."""

    pieces: Array  # [the target's vocabulary, MOST_PIECES]
    counts: Array  # the pieces of each token, at least 1
    tokens: Array  # [the draft model's vocabulary]: the token that has a piece's text, or else begins it

    @classmethod
    def between(cls, target: Tokenizer, draft: Tokenizer, target_size: int, draft_size: int) -> "VocabularyMap":
        """Builds the tables for two tokenizers. The sizes are the models' vocabulary sizes, padding included."""
        target_texts = _spellings(target, target_size)
        draft_texts = _spellings(draft, draft_size)
        pieces = np.zeros((target_size, MOST_PIECES), np.int32)
        counts = np.ones(target_size, np.int32)
        for token, token_pieces in enumerate(map(_encoder(draft, draft_texts), target_texts)):
            counts[token] = min(len(token_pieces), MOST_PIECES)
            pieces[token, : len(token_pieces)] = token_pieces[:MOST_PIECES]
        tokens = np.zeros(draft_size, np.int32)
        tokens[: len(draft_texts)] = [encoded[0] for encoded in map(_encoder(target, target_texts), draft_texts)]
        for token, piece in zip(target.end_tokens, draft.end_tokens, strict=False):  # their names may differ
            if token < target_size and piece < draft_size:
                pieces[token, 0] = piece
                counts[token] = 1
                tokens[piece] = token
        return cls(*map(jnp.asarray, (pieces, counts, tokens)))

    def first_pieces(self, tokens: Array) -> Array:
        return self.pieces[tokens, 0]

    def last_pieces(self, tokens: Array) -> Array:
        return self.pieces[tokens, self.counts[tokens] - 1]

    def is_one_piece(self, tokens: Array) -> Array:
        return self.counts[tokens] == 1

    def to_tokens(self, pieces: Array) -> Array:
        return self.tokens[pieces]

    def window(self, tokens: Array, lengths: Array, stride: int, width: int) -> tuple[Array, Array]:
        """Translates the end of each row into pieces. Returns the pieces, [batch, width], and each row's count.

        The window starts at a multiple of `stride` pieces. So it is under two strides long, and grows only at its end
        until its start moves on by a stride.
        """
        counts = jnp.where(jnp.arange(tokens.shape[1]) < lengths[:, None], self.counts[tokens], 0)
        ends = jnp.cumsum(counts, axis=1)
        first = jnp.maximum(ends[:, -1] // stride - 1, 0) * stride
        rows = jnp.arange(len(tokens))[:, None]
        indices = first[:, None] + jnp.arange(width)
        # The index of the token that owns a piece is the number of tokens that end at or before that piece.
        ended = jnp.zeros(indices.shape, jnp.int32).at[rows, jnp.maximum(ends - first[:, None], 0)].add(1, mode="drop")
        owners = jnp.minimum(jnp.cumsum(ended, axis=1), lengths[:, None] - 1)
        offsets = jnp.clip(indices - (ends - counts)[rows, owners], 0, MOST_PIECES - 1)
        return self.pieces[tokens[rows, owners], offsets], ends[:, -1] - first


Vocabulary = SameVocabulary | VocabularyMap


def _spellings(tokenizer: Tokenizer, size: int) -> list[bytes]:
    return [tokenizer.spell(token) for token in range(min(tokenizer.size, size))]


def _encoder(tokenizer: Tokenizer, spellings: Sequence[bytes]) -> Callable[[bytes], list[int]]:
    """Returns a function that gives at least one id for any bytes, as if they stood in the middle of a text."""
    ids = {text: token for token, text in enumerate(spellings)}

    def encode(text: bytes) -> list[int]:
        if text in ids:
            return [ids[text]]
        encoded = tokenizer.encode(text.decode(errors="ignore"), add_special_tokens=False)
        # Decoding drops the bytes of a partial character, and some tokenizers add a space.
        is_exact = b"".join(spellings[token] for token in encoded if token < len(spellings)) == text
        return (encoded if is_exact else _longest_matches(text, ids)) or [0]

    return encode


def _longest_matches(text: bytes, ids: Mapping[bytes, int]) -> list[int]:
    """Tokenizes `text` greedily, by the longest match first. A byte that no id spells is left out."""
    found = []
    while text:
        size = next((size for size in range(len(text), 0, -1) if text[:size] in ids), 0)
        found += [ids[text[:size]]] if size else []
        text = text[size or 1 :]
    return found
