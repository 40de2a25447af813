"""`logits`, `logprobs` and `hidden_states`: one pass over given tokens, which can be differentiated."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxinfer.backends.route import Route
from jaxinfer.backends.weights import unpack_for_xla
from jaxinfer.decode.sequences import check_context, check_token_ids
from jaxinfer.errors import RequestError
from jaxinfer.functional.arguments import (
    RowInterventions,
    as_token_matrix,
    batch_interventions,
    check_lora,
    is_concrete,
    prepare_lora,
)
from jaxinfer.functional.derivatives import jvp_without_zeros
from jaxinfer.functional.head import token_logprobs
from jaxinfer.kv_cache.cache import PassCache
from jaxinfer.kv_cache.uncached import NoCache
from jaxinfer.loading.shards import with_copies_tied
from jaxinfer.models.decoder import embed, input_embeddings, output_logits, run_layers
from jaxinfer.models.hooks import BatchedIntervention, LayerHook, layers_to_read, transformers_state
from jaxinfer.models.layer import Nodes
from jaxinfer.models.lora import Adapters, Lora
from jaxinfer.models.model import Model
from jaxinfer.sharding import REPLICATED


def logits(
    model: Model,
    tokens: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    segments: ArrayLike | None = None,
    embeddings: ArrayLike | None = None,
    lora: Lora | None = None,
    interventions: RowInterventions = (),
    remat: bool = False,
) -> Array:
    """[batch, length] -> float32 [batch, length, vocab], for the token after each. Padding gets zeros.

    Args:
        tokens: an id outside the vocabulary raises `RequestError`. A traced id gives NaN from there on instead.
        mask: [batch, length], false or 0 for padding, which may be anywhere and hold any id.
        segments: integers [batch, length], for packed sequences. A new sequence starts wherever the value changes.
        embeddings: [batch, length, hidden], in place of the tokens' `token_embeddings`.
        lora: an adapter for the model.
        interventions: one or more of `Intervention` for all the rows, or a list with a list for each row.
        remat: recomputes each layer in the backward pass, which takes far less memory.
    """
    rows = _checked_rows(model, tokens, mask, segments, embeddings, interventions)
    return _run(_Output(_logits, remat), model, lora, rows)


def logprobs(
    model: Model,
    tokens: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    segments: ArrayLike | None = None,
    where: ArrayLike | None = None,
    embeddings: ArrayLike | None = None,
    lora: Lora | None = None,
    interventions: RowInterventions = (),
    remat: bool = True,
) -> Array:
    """[batch, length] -> the log-probability of each token, given those before it. See `logits` for the arguments.

    The result is 0 for padding, and for a sequence's first token. Memory grows only as the length does, in the
    gradient too. The pass runs in XLA, so the values are the same whether or not they are differentiated.

    Args:
        where: bool [batch, length], such as a mask of the replies. Other tokens get 0, and skip the model's head.
    """
    if tokens is None:
        raise RequestError("logprobs needs the tokens to score, also beside embeddings")
    rows = _checked_rows(model, tokens, mask, segments, embeddings, interventions)
    _check_shape("where", where, rows.tokens)
    rows = rows._replace(scored=None if where is None else jnp.asarray(where, bool))
    return _run(_Output(_logprobs, remat, may_use_kernels=False), model, lora, rows)


def hidden_states(
    model: Model,
    tokens: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    layers: int | Sequence[int] = -1,
    segments: ArrayLike | None = None,
    embeddings: ArrayLike | None = None,
    lora: Lora | None = None,
    interventions: RowInterventions = (),
    remat: bool = False,
) -> Array:
    """[batch, length] -> float32 [batch, length, hidden], or [layers, ...] for a list. See `logits` for the arguments.

    `layers` index transformers' `hidden_states`: 0 is the embedding, and the last has been through the final norm.
    With hyper-connections, all but the last hold several streams side by side.
    """
    output = _Output(_HiddenStates(layers_to_read(layers, model.config)), remat)
    states = _run(output, model, lora, _checked_rows(model, tokens, mask, segments, embeddings, interventions))
    return jnp.moveaxis(states, 2, 0) if isinstance(layers, Sequence) else states[:, :, 0]


def token_embeddings(model: Model, tokens: ArrayLike) -> Array:
    """[batch, length] -> float32 [batch, length, hidden]: what transformers takes as `inputs_embeds`."""
    matrix = as_token_matrix(tokens)
    if is_concrete(tokens):
        check_token_ids(np.unique(tokens), model.config.vocab_size)
    return _token_embeddings(model, matrix)


@jax.jit
def _token_embeddings(model: Model, tokens: Array) -> Array:
    def shard(model: Model, tokens: Array) -> Array:
        is_valid = (tokens >= 0) & (tokens < model.config.vocab_size)
        rows = input_embeddings(model if model.quant else _for_xla(model), jnp.where(is_valid, tokens, 0))
        return jnp.where(is_valid[..., None], rows, jnp.nan)

    return model.on_each_device(shard, REPLICATED)(tokens)


class _Rows(NamedTuple):
    """A call's arguments that have a row for each sequence. None stands for an argument that was left out."""

    tokens: Array
    live: Array | None
    segments: Array | None
    embeddings: Array | None
    interventions: tuple[BatchedIntervention, ...]
    scored: Array | None = None


class _Pass(NamedTuple):
    """A forward pass over rows whose padding has been moved to their ends. Arrays are [batch, length, ...]."""

    states: list[Array]  # before the layers, and after each
    tokens: Array
    positions: Array  # from 0 in each sequence, and -1 for padding
    scored: Array  # the tokens whose log-probabilities are wanted


@dataclass(frozen=True)
class _Output:
    """How to run a pass, and the function that reads the wanted array from it."""

    read: Callable[[Model, _Pass], Array]
    remat: bool
    may_use_kernels: bool = True


def _logits(model: Model, done: _Pass) -> Array:
    return output_logits(model, done.states[-1], done.positions >= 0)


@dataclass(frozen=True)
class _HiddenStates:
    layers: tuple[int, ...]

    def __call__(self, model: Model, done: _Pass) -> Array:
        live = done.positions >= 0
        return jnp.stack([transformers_state(model, done.states, live, layer) for layer in self.layers], axis=2)


def _logprobs(model: Model, done: _Pass) -> Array:
    states_before = jnp.roll(done.states[-1], 1, axis=1).reshape(done.tokens.size, -1)
    return token_logprobs(model, states_before, done.tokens.ravel(), done.scored.ravel()).reshape(done.tokens.shape)


def _checked_rows(model: Model, tokens: Any, mask: Any, segments: Any, embeddings: Any, interventions: Any) -> _Rows:
    config = model.config
    if embeddings is not None:
        embeddings = jnp.asarray(embeddings, jnp.float32)
        if embeddings.ndim != 3 or embeddings.shape[2] != config.hidden_size:
            shape = f"[batch, length, {config.hidden_size}]"
            raise RequestError(f"embeddings must have shape {shape}, not {list(embeddings.shape)}")
    if tokens is None:
        if embeddings is None:
            raise RequestError("give tokens or embeddings")
        if config.ngrams or config.blocks[0].input_size:
            raise RequestError("this model's layers look up the token ids too, so give tokens beside the embeddings")
        tokens = np.zeros(embeddings.shape[:2], np.int32)
    matrix = as_token_matrix(tokens)
    if embeddings is not None and embeddings.shape[:2] != matrix.shape:
        raise RequestError(f"the tokens are {list(matrix.shape)}, and the embeddings {list(embeddings.shape)}")
    _check_shape("mask", mask, matrix)
    _check_shape("segments", segments, matrix)
    if mask is None and segments is None:
        check_context(matrix.shape[1], config.context_length, new_tokens=0)
    if all(map(is_concrete, jax.tree.leaves((tokens, mask, segments)))):
        _check_sequences(model, np.asarray(tokens), mask, segments)
    live = None if mask is None else jnp.asarray(mask, bool)
    segments = None if segments is None else jnp.asarray(segments)
    return _Rows(matrix, live, segments, embeddings, batch_interventions(model, interventions, len(matrix)))


def _check_shape(name: str, value: Any, tokens: Array) -> None:
    if value is not None and np.shape(value) != tokens.shape:
        raise RequestError(f"{name} must have the tokens' shape, {list(tokens.shape)}, not {list(np.shape(value))}")


def _run(output: _Output, model: Model, lora: Lora | None, rows: _Rows) -> Array:
    check_lora(model, lora)
    uses_kernels = output.may_use_kernels and rows.live is None and rows.segments is None
    rows = rows._replace(
        live=jnp.ones(rows.tokens.shape, bool) if rows.live is None else rows.live,
        segments=jnp.zeros_like(rows.tokens) if rows.segments is None else rows.segments,
    )
    return (_run_on_kernels if uses_kernels else _run_in_xla)(output, (model, lora), rows)


def _check_sequences(model: Model, tokens: np.ndarray, mask: Any, segments: Any) -> None:
    if mask is not None and not np.isin(mask, (0, 1)).all():
        raise RequestError("mask must hold only 0 and 1; the numbers of packed sequences go in `segments`")
    live = np.ones(tokens.shape, bool) if mask is None else np.asarray(mask, bool)
    check_token_ids(np.unique(tokens[live]), model.config.vocab_size)
    for row_live, row_segments in zip(
        live, np.zeros_like(tokens) if segments is None else np.asarray(segments), strict=True
    ):
        edges = [0, *np.flatnonzero(row_segments[row_live][1:] != row_segments[row_live][:-1]) + 1, row_live.sum()]
        check_context(np.diff(edges).max(), model.config.context_length, new_tokens=0)


Weights = tuple[Model, Lora | None]


@functools.partial(jax.jit, static_argnums=0)
def _run_in_xla(output: _Output, weights: Weights, rows: _Rows) -> Array:
    def shard(model: Model, adapters: Adapters | None, rows: _Rows) -> Array:
        model = with_copies_tied(_for_xla(model)).with_adapters(adapters)
        return model.placement.by_replica(functools.partial(_read_pass, output, model, False), rows)

    model, lora = weights
    return model.on_each_device(shard, REPLICATED, REPLICATED)(
        lora and Adapters.from_one_lora(lora, model.config, model.dtype), rows
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@functools.partial(jax.jit, static_argnums=0)
def _run_on_kernels(output: _Output, weights: Weights, rows: _Rows) -> Array:
    def shard(model: Model, adapters: Adapters | None, rows: _Rows) -> Array:
        model = model.with_adapters(adapters)
        return model.placement.by_replica(functools.partial(_read_pass, output, model, True), rows)

    model, adapters = prepare_lora(*weights)
    return model.on_each_device(shard, REPLICATED, REPLICATED)(adapters, rows)


@functools.partial(_run_on_kernels.defjvp, symbolic_zeros=True)
def _derivative(output: _Output, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The JVP of `_run_on_kernels`. Kernels have no derivatives, so this differentiates `_run_in_xla`."""
    return jvp_without_zeros(functools.partial(_run_in_xla, output), primals, tangents)


def _for_xla(model: Model) -> Model:
    """The same model on the `xla` route, with its quantized weights out of any kernel's packing."""
    return replace(model, params=unpack_for_xla(model.params, model.route), route=Route())


def _read_pass(output: _Output, model: Model, uses_kernels: bool, rows: _Rows) -> Array:
    # Tokens are often constants of the caller's jit, and XLA would spend seconds folding what follows from them.
    tokens, live, segments = jax.lax.optimization_barrier((rows.tokens, rows.live, rows.segments))
    batch, length = tokens.shape
    order = jnp.argsort(~live, axis=1, stable=True)
    tokens, live, segments = (jnp.take_along_axis(x, order, axis=1) for x in (tokens, live, segments))
    starts = jax.lax.cummax(jnp.where(segments != jnp.roll(segments, 1, axis=1), jnp.arange(length), 0), axis=1)
    positions = jnp.where(live, jnp.arange(length) - starts, -1)
    is_bad = live & ((tokens < 0) | (tokens >= model.config.vocab_size) | (positions >= model.config.context_length))
    tokens = jnp.where(live & ~is_bad, tokens, 0)

    nodes = Nodes(jnp.maximum(positions, 0), live)
    cache: PassCache = NoCache(model.cache_layout, positions)
    if uses_kernels:
        nodes = nodes._replace(mask=jnp.tri(length, dtype=bool) & live[..., None])
        cache = model.empty_cache(batch, 0)
    embeddings = rows.embeddings
    if embeddings is not None:
        embeddings = jnp.where(live[..., None], jnp.take_along_axis(embeddings, order[..., None], axis=1), 0)
    hook = LayerHook(model, rows.interventions, positions, live)
    embedded = embed(model, tokens, nodes, embeddings=embeddings)
    states, _ = run_layers(model, embedded, nodes, cache, remat=output.remat, hook=hook)
    scored = positions > 0
    if rows.scored is not None:
        scored &= jnp.take_along_axis(rows.scored, order, axis=1)
    result = output.read(model, _Pass(states, tokens, positions, scored))
    is_bad |= hook.failed

    # NaN from a bad token or a failed intervention on, and 0 for padding.
    # It is multiplied in, so that gradients turn NaN too.
    factors = jnp.where(live, jnp.where(jnp.cumsum(is_bad, axis=1) > 0, jnp.float32(jnp.nan), 1), 0)
    result *= factors.reshape(batch, length, *[1] * (result.ndim - 2))
    return result if uses_kernels else result[jnp.arange(batch)[:, None], jnp.argsort(order, axis=1)]
