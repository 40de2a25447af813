"""Qwen4's n-gram embeddings: hashes of the last few tokens pick rows of a large table, which join the streams."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.backends.reference.layers import MatmulInput
from jaxinfer.kv_cache.cache import Entry
from jaxinfer.kv_cache.pool import PoolLayout
from jaxinfer.models.hyper_connections import norm_each_stream, spread_over_streams
from jaxinfer.models.layer import LayerContext
from jaxinfer.models.mixers.convolution import ConvolutionLayout, convolve
from jaxinfer.models.weight_spec import Segment, WeightSpec

# A hash has 64 bits, and JAX's integers have 32. So it is computed in digits, which limits its operands.
_DIGIT_BITS = 4
_DIGIT_MASK = 2**_DIGIT_BITS - 1
MOST_HEAD_ROWS = 2 ** (32 - _DIGIT_BITS)
MOST_TOKENS = 2**24  # an id also passes through a float32


@dataclass(frozen=True)
class Ngrams:
    """One layer's n-gram embeddings. Each length of n-gram, from 2 up, has the same number of heads."""

    multipliers: tuple[int, ...]  # for the token, and then for each token before it
    head_rows: tuple[int, ...]  # the rows of each head's part of the table, a prime
    first_row: int  # in `Params.ngram_embeddings`, which has each such layer's rows in turn
    rows: int  # of all the heads, and any padding after them
    head_size: int
    end_token: int  # no n-gram reaches back past it, and it stands in for the tokens before a text's start
    channels: int  # of the convolution: all the streams
    taps: int  # they are as many tokens apart as the longest n-gram is long

    @property
    def longest(self) -> int:
        return len(self.multipliers)

    @property
    def head_offsets(self) -> np.ndarray:
        return np.cumsum([0, *self.head_rows[:-1]])

    @property
    def span(self) -> int:
        """The tokens from the convolution's first tap to its last."""
        return (self.taps - 1) * self.longest + 1

    @property
    def histories(self) -> dict[str, PoolLayout]:
        return {
            "tokens": ConvolutionLayout(1, self.longest, self.longest),
            "ngram_values": ConvolutionLayout(1, self.channels, self.span),
        }

    def weight_specs(self, layer: int, hidden_size: int) -> Iterator[WeightSpec]:
        channels = Segment(self.channels)
        yield WeightSpec("ngram_kv", layer, (channels, Segment(hidden_size)), len(self.head_rows) * self.head_size)
        for part in ("query", "key", "convolution"):
            yield WeightSpec(f"ngram_{part}_norm", layer, (channels,))
        yield WeightSpec("ngram_convolution", layer, (channels,), self.taps, exact=True)

    def table_rows(self, tokens: Array) -> Array:
        """[rows, longest], a token and then those before it -> [rows, heads], the row that each head picks."""
        heads_per_length = len(self.head_rows) // (self.longest - 1)
        by_token = tokens.astype(jnp.uint32).T
        products = [
            _product_digits(ids, multiplier) for ids, multiplier in zip(by_token, self.multipliers, strict=True)
        ]
        picked = []
        for length, primes in enumerate(np.array(self.head_rows, np.uint32).reshape(-1, heads_per_length), 2):
            remainder = jnp.zeros((len(tokens), heads_per_length), jnp.uint32)
            for digits in reversed(list(zip(*products[:length], strict=True))):
                remainder = (remainder << _DIGIT_BITS | functools.reduce(jnp.bitwise_xor, digits)[:, None]) % primes
            picked.append(remainder.astype(jnp.int32))
        return jnp.concatenate(picked, axis=1) + (self.first_row + self.head_offsets).astype(np.int32)


def _product_digits(tokens: Array, multiplier: int) -> list[Array]:
    """The digits of tokens * multiplier, from the lowest up."""
    digits = []
    carry = jnp.zeros_like(tokens)
    for shift in range(0, 64, _DIGIT_BITS):
        carry += tokens * (multiplier >> shift & _DIGIT_MASK)
        digits.append(carry & _DIGIT_MASK)
        carry >>= _DIGIT_BITS
    return digits


@jax.named_scope("ngrams")
def add_ngram_embeddings(context: LayerContext[Any], ngrams: Ngrams, x: Array) -> tuple[Array, dict[str, Entry]]:
    """Returns the streams x with the embeddings added, and the entries of `Ngrams.histories`."""
    assert context.look_up_ngrams is not None
    weights = context.weights
    tokens, tokens_entry = _latest_tokens(context, ngrams)
    embeddings = context.look_up_ngrams(ngrams.table_rows(tokens)).reshape(len(x), -1)
    keys, value = jnp.split(context.project("ngram_kv", MatmulInput(embeddings, context.live)), [ngrams.channels], 1)
    hidden_size = value.shape[1]
    streams = ngrams.channels // hidden_size

    def normed(states: Array, gain: Array) -> Array:
        return norm_each_stream(context.route, streams, context.normed(states, gain))

    # A matmul adds up each stream's products, as XLA's sum would depend on the number of rows.
    products = normed(x, weights.ngram_query_norm) * normed(keys, weights.ngram_key_norm)
    by_stream = MatmulInput(products.reshape(-1, hidden_size), context.live.repeat(streams))
    scores = context.route.linear(by_stream, jnp.full((1, hidden_size), hidden_size**-0.5, jnp.float32))
    logits = jnp.sign(scores) * jnp.sqrt(jnp.maximum(abs(scores), 1e-6))
    values = spread_over_streams(context, logits.reshape(-1, streams), value)

    dilated = jnp.zeros((ngrams.channels, ngrams.span), jnp.float32)
    dilated = dilated.at[:, :: ngrams.longest].set(weights.ngram_convolution)
    channels = normed(values, weights.ngram_convolution_norm)
    convolved, values_entry = convolve(context.for_history("ngram_values"), channels, dilated)
    activated = context.route.activate(convolved, jnp.zeros(ngrams.channels, jnp.float32), "silu", context.live)
    return x + (values + activated), {"tokens": tokens_entry, "ngram_values": values_entry}


def _latest_tokens(context: LayerContext[Any], ngrams: Ngrams) -> tuple[Array, Entry]:
    """Returns [rows, longest]: each token, and then those before it.

    A convolution finds them, with one tap in each channel. It takes the ids less the end token, as it has zeros before
    a text's start.
    """
    assert context.tokens is not None
    channels = jnp.tile((context.tokens - ngrams.end_token).astype(jnp.float32)[:, None], ngrams.longest)
    one_tap_each = jnp.eye(ngrams.longest, dtype=jnp.float32)[::-1]
    latest, entry = convolve(context.for_history("tokens"), channels, one_tap_each)
    is_end = (latest == 0).at[:, 0].set(False)
    is_in_text = context.live[:, None] & (jnp.cumsum(is_end, axis=1) == 0)
    return jnp.where(is_in_text, latest, 0).astype(jnp.int32) + ngrams.end_token, entry
