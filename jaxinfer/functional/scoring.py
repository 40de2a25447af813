"""`logits`, `logprobs` and `hidden_states`: one pass over given tokens, which can be differentiated."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxinfer.backends.route import Route
from jaxinfer.backends.weights import unpack_for_xla
from jaxinfer.decode.sequences import check_context, check_token_ids
from jaxinfer.errors import RequestError
from jaxinfer.functional.arguments import as_token_matrix, check_lora, is_concrete, prepare_lora
from jaxinfer.kv_cache.cache import PassCache
from jaxinfer.kv_cache.uncached import NoCache
from jaxinfer.loading.shards import with_copies_tied
from jaxinfer.models.decoder import embed, output_logits, run_layers, tapped_states
from jaxinfer.models.layer import Nodes
from jaxinfer.models.lora import Adapters, Lora
from jaxinfer.models.model import Model
from jaxinfer.sharding import REPLICATED

_LOGITS_AT_ONCE = 2**24  # in `logprobs`


def logits(
    model: Model,
    tokens: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    segments: ArrayLike | None = None,
    lora: Lora | None = None,
    remat: bool = False,
) -> Array:
    """[batch, length] -> float32 [batch, length, vocab], for the token after each. Padding gets zeros.

    Args:
        tokens: an id outside the vocabulary raises `RequestError`. A traced id gives NaN from there on instead.
        mask: [batch, length], false or 0 for padding, which may be anywhere and hold any id.
        segments: integers [batch, length], for packed sequences. A new sequence starts wherever the value changes.
        lora: an adapter for the model.
        remat: recomputes each layer in the backward pass, which takes far less memory.
    """
    return _run(_Output(_logits, remat), model, lora, tokens, mask, segments)


def logprobs(
    model: Model,
    tokens: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    segments: ArrayLike | None = None,
    lora: Lora | None = None,
    remat: bool = True,
) -> Array:
    """[batch, length] -> the log-probability of each token, given those before it. See `logits` for the arguments.

    The result is 0 for padding, and for a sequence's first token. Memory grows only as the length does, in the
    gradient too. The pass runs in XLA, so the values are the same whether or not they are differentiated.
    """
    return _run(_Output(_logprobs, remat, may_use_kernels=False), model, lora, tokens, mask, segments)


def hidden_states(
    model: Model,
    tokens: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    layers: int | Sequence[int] = -1,
    segments: ArrayLike | None = None,
    lora: Lora | None = None,
    remat: bool = False,
) -> Array:
    """[batch, length] -> float32 [batch, length, hidden], or [layers, ...] for a list. See `logits` for the arguments.

    `layers` index transformers' `hidden_states`: 0 is the embedding, and the last has been through the final norm.
    With hyper-connections, all but the last hold several streams side by side.
    """
    count = len(model.config.blocks) + 1
    is_list = isinstance(layers, Sequence)
    indices = list(layers) if isinstance(layers, Sequence) else [layers]
    if not indices or not all(isinstance(layer, Integral) and -count <= int(layer) < count for layer in indices):
        raise RequestError(f"layers must be one or more whole numbers from {-count} to {count - 1}, not {layers!r:.80}")
    taps = tuple(int(layer) % count for layer in indices)
    if model.config.streams and count - 1 in taps and len(set(taps)) > 1:
        raise RequestError("this model's last state is narrower than its other states; ask for the last one alone")
    output = _Output(_HiddenStates(taps), remat)
    states = _run(output, model, lora, tokens, mask, segments)
    return jnp.moveaxis(states, 2, 0) if is_list else states[:, :, 0]


class _Pass(NamedTuple):
    """A forward pass over rows whose padding has been moved to their ends. Arrays are [batch, length, ...]."""

    states: list[Array]  # before the layers, and after each
    tokens: Array
    positions: Array  # from 0 in each sequence, and -1 for padding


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
        last = len(model.config.blocks)
        states = tapped_states(model, done.states, done.positions >= 0, self.layers)
        scales = [1 if layer == last else model.config.state_scale for layer in self.layers]
        return jnp.stack([state * scale for state, scale in zip(states, scales, strict=True)], axis=2)


def _logprobs(model: Model, done: _Pass) -> Array:
    total = done.tokens.size
    blocks = -(-total * model.config.vocab_size // _LOGITS_AT_ONCE)
    size = -(-total // blocks)

    def in_blocks(x: Array) -> Array:
        return jnp.pad(x.reshape(total, -1), [(0, -total % size), (0, 0)]).reshape(-1, size, x.size // total)

    @jax.checkpoint
    def score(block: tuple[Array, Array]) -> Array:
        hidden, tokens = block
        scores = output_logits(model, hidden[None], jnp.ones((1, size), bool))[0]
        return jnp.take_along_axis(scores, tokens, axis=1)[:, 0] - jax.nn.logsumexp(scores, axis=1)

    flat_logprobs = jax.lax.map(score, (in_blocks(jnp.roll(done.states[-1], 1, axis=1)), in_blocks(done.tokens)))
    return jnp.where(done.positions > 0, flat_logprobs.ravel()[:total].reshape(done.tokens.shape), 0)


def _run(output: _Output, model: Model, lora: Lora | None, tokens: ArrayLike, mask: Any, segments: Any) -> Array:
    check_lora(model, lora)
    matrix = as_token_matrix(tokens)
    for name, value in (("mask", mask), ("segments", segments)):
        if value is not None and np.shape(value) != matrix.shape:
            raise RequestError(f"{name} must have the tokens' shape, {list(matrix.shape)}, not {list(np.shape(value))}")
    if mask is None and segments is None:
        check_context(matrix.shape[1], model.config.context_length, new_tokens=0)
    if all(map(is_concrete, jax.tree.leaves((tokens, mask, segments)))):
        _check_sequences(model, np.asarray(tokens), mask, segments)

    live = jnp.ones(matrix.shape, bool) if mask is None else jnp.asarray(mask, bool)
    rows = matrix, live, jnp.zeros_like(matrix) if segments is None else jnp.asarray(segments)
    uses_kernels = output.may_use_kernels and mask is None and segments is None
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
def _run_in_xla(output: _Output, weights: Weights, rows: tuple[Array, ...]) -> Array:
    def shard(model: Model, adapters: Adapters | None, rows: tuple[Array, ...]) -> Array:
        model = with_copies_tied(_for_xla(model)).with_adapters(adapters)
        return model.placement.by_replica(functools.partial(_read_pass, output, model, False), rows)

    model, lora = weights
    return model.on_each_device(shard, REPLICATED, REPLICATED)(
        lora and Adapters.from_one_lora(lora, model.config, model.dtype), rows
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@functools.partial(jax.jit, static_argnums=0)
def _run_on_kernels(output: _Output, weights: Weights, rows: tuple[Array, ...]) -> Array:
    def shard(model: Model, adapters: Adapters | None, rows: tuple[Array, ...]) -> Array:
        model = model.with_adapters(adapters)
        return model.placement.by_replica(functools.partial(_read_pass, output, model, True), rows)

    model, adapters = prepare_lora(*weights)
    return model.on_each_device(shard, REPLICATED, REPLICATED)(adapters, rows)


@functools.partial(_run_on_kernels.defjvp, symbolic_zeros=True)
def _derivative(output: _Output, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The JVP of `_run_on_kernels`. Kernels have no derivatives, so this differentiates `_run_in_xla`.

    Weights with a symbolic zero tangent, which are not being trained, are left out.
    """
    leaves, tree = jax.tree.flatten(primals)
    nonzero_tangents = {
        index: tangent
        for index, tangent in enumerate(jax.tree.leaves(tangents))
        if not isinstance(tangent, SymbolicZero)
    }

    def run_with_leaves(values: dict[int, Array]) -> Array:
        return _run_in_xla(
            output, *jax.tree.unflatten(tree, [values.get(index, leaf) for index, leaf in enumerate(leaves)])
        )

    return jax.jvp(run_with_leaves, ({index: leaves[index] for index in nonzero_tangents},), (nonzero_tangents,))


def _for_xla(model: Model) -> Model:
    """The same model on the `xla` route, with its quantized weights out of any kernel's packing."""
    return replace(model, params=unpack_for_xla(model.params, model.route), route=Route())


def _read_pass(output: _Output, model: Model, uses_kernels: bool, rows: tuple[Array, ...]) -> Array:
    # Tokens are often constants of the caller's jit, and XLA would spend seconds folding what follows from them.
    tokens, live, segments = jax.lax.optimization_barrier(rows)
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
    states, _ = run_layers(model, embed(model, tokens, nodes), nodes, cache, remat=output.remat)
    result = output.read(model, _Pass(states, tokens, positions))

    # NaN from a bad token on, and 0 for padding. It is multiplied in, so that gradients turn NaN too.
    factors = jnp.where(live, jnp.where(jnp.cumsum(is_bad, axis=1) > 0, jnp.float32(jnp.nan), 1), 0)
    result *= factors.reshape(batch, length, *[1] * (result.ndim - 2))
    return result if uses_kernels else result[jnp.arange(batch)[:, None], jnp.argsort(order, axis=1)]
