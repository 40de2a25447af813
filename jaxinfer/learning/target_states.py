"""Computes the target's hidden states again, for a drafter that reads them. They are too large to store."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.kv_cache.cache import Cache
from jaxinfer.learning.samples import MAX_SAMPLE_TOKENS
from jaxinfer.models.decoder import forward_tapped
from jaxinfer.models.layer import Nodes
from jaxinfer.models.model import Model

_TOKENS_PER_PASS = 16  # a request that arrives may wait for one such pass, which costs about a decoding step


def target_states(
    target: Model, taps: tuple[int, ...], tokens: np.ndarray, before_each_pass: Callable[[], None]
) -> np.ndarray:
    """Returns bfloat16 [tokens, taps * hidden]. It leaves the engine's cache alone."""
    cache = target.empty_cache(1, MAX_SAMPLE_TOKENS)
    padded = np.pad(tokens, (0, -len(tokens) % _TOKENS_PER_PASS))
    parts = []
    for chunk in padded.reshape(-1, 1, _TOKENS_PER_PASS):
        before_each_pass()
        states, cache = _run_chunk(target, cache, chunk, taps)
        parts.append(np.asarray(states))
    return np.concatenate(parts)[: len(tokens)]


@functools.partial(jax.jit, static_argnames="taps", donate_argnames="cache")
def _run_chunk(target: Model, cache: Cache, tokens: Array, taps: tuple[int, ...]) -> tuple[Array, Cache]:
    live = jnp.ones(tokens.shape, bool)
    _, entries, states = forward_tapped(target, tokens, Nodes.chain(cache.lengths, live), cache, taps)
    assert states is not None
    return states[0].astype(jnp.bfloat16), cache.commit(target.route, entries, live)
