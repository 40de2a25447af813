"""`embed`: an encoder's pass over given tokens, which can be differentiated."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxinfer.backends.route import Route
from jaxinfer.backends.weights import unpack_for_xla
from jaxinfer.decode.sequences import check_token_ids
from jaxinfer.errors import ModelError, RequestError
from jaxinfer.functional.arguments import as_token_matrix, is_concrete
from jaxinfer.models.encoders.backbone import Packed
from jaxinfer.models.encoders.encoder import Encoder
from jaxinfer.models.encoders.head import apply_head


def embed(
    encoder: Encoder,
    tokens: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    token_types: ArrayLike | None = None,
    pooled: ArrayLike | None = None,
) -> Array:
    """[batch, length] -> float32 [batch, dimensions]. A reranker gives its scores, as [batch, 1].

    The pass runs in XLA, so the values are the same whether or not they are differentiated.

    Args:
        encoder: from `load_encoder` or `LLM.encoder`.
        tokens: with their special tokens. An id outside the vocabulary raises `RequestError`, and so does a row that
            is empty or too long. If the arguments are traced, such a row gives NaN instead.
        mask: [batch, length], false or 0 for padding, which may be anywhere and hold any id.
        token_types: [batch, length], 1 in the second text of a pair, for BERT.
        pooled: [batch, length], false for the tokens that pooling leaves out, such as a prompt's.
    """
    if not isinstance(encoder, Encoder):
        raise ModelError(f"encoder must come from `load_encoder` or `LLM.encoder`, and is {encoder!r:.80}")
    matrix = as_token_matrix(tokens)
    for name, value in (("mask", mask), ("token_types", token_types), ("pooled", pooled)):
        if value is not None and np.shape(value) != matrix.shape:
            raise RequestError(f"{name} must have the tokens' shape, {list(matrix.shape)}, not {list(np.shape(value))}")
    if all(map(is_concrete, jax.tree.leaves((tokens, mask)))):
        _check_rows(
            encoder, np.asarray(tokens), np.ones(matrix.shape, bool) if mask is None else np.asarray(mask, bool)
        )

    live = jnp.ones(matrix.shape, bool) if mask is None else jnp.asarray(mask, bool)
    types = jnp.zeros_like(matrix) if token_types is None else jnp.asarray(token_types, jnp.int32)
    return _embed(encoder, matrix, types, live, live if pooled is None else live & jnp.asarray(pooled, bool))


def _check_rows(encoder: Encoder, tokens: np.ndarray, live: np.ndarray) -> None:
    check_token_ids(np.unique(tokens[live]), encoder.backbone.vocab_size)
    limit = encoder.tokenizer.max_length
    for row, length in enumerate(live.sum(axis=1)):
        if not 0 < length <= limit:
            raise RequestError(f"row {row} has {length} tokens, and the model takes from 1 to {limit}")


@jax.jit
def _embed(encoder: Encoder, tokens: Array, token_types: Array, live: Array, pooled: Array) -> Array:
    batch, length = tokens.shape
    # Tokens are often constants of the caller's jit, and XLA would spend seconds folding what follows from them.
    rows = jax.lax.optimization_barrier((tokens, token_types, live, pooled))
    padding_last = jnp.argsort(~rows[2], axis=1, stable=True)
    tokens, token_types, live, pooled = (jnp.take_along_axis(x, padding_last, axis=1) for x in rows)
    positions = jnp.where(live, jnp.arange(length), -1)
    is_unknown = (tokens < 0) | (tokens >= encoder.backbone.vocab_size)
    is_bad = (live & is_unknown).any(axis=1) | (live.sum(axis=1) > encoder.tokenizer.max_length) | ~pooled.any(axis=1)

    route = Route()
    packed = Packed(jnp.where(is_unknown, 0, tokens), token_types, positions)
    *_, states = unpack_for_xla(encoder.backbone, encoder.route).hidden_states(route, encoder.dtype, packed)
    segments = jnp.where(pooled, jnp.arange(batch)[:, None], -1).ravel()
    vectors = apply_head(route, batch, encoder.head, states, positions, segments)[:, : encoder.dimensions]
    return vectors * jnp.where(is_bad, jnp.float32(jnp.nan), 1)[:, None]  # multiplied, so that gradients turn NaN too
