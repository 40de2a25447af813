"""Applies a batch's interventions in a forward pass, and reads its hidden states."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.errors import RequestError
from jaxinfer.models.config import Config
from jaxinfer.models.decoder import final_state
from jaxinfer.models.interventions import call, layer_indices
from jaxinfer.models.model import Model


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BatchedIntervention:
    """One function, with the arguments of each row of a batch. A row that does not use the function has no layers."""

    function: Callable[..., Array] = field(metadata={"static": True})
    params: Any  # leaves are [batch, ...]
    layers: Array  # bool [batch, layers + 1]
    starts: Array  # [batch]


class LayerHook:
    """What `run_layers` calls with each hidden state, in one pass.

    A result that is not finite is left out, and its token is marked in `failed`. In a tree, the NaN of a wrong guess
    would otherwise reach the other nodes through attention.
    """

    def __init__(
        self, model: Model, interventions: Sequence[BatchedIntervention], positions: Array, live: Array
    ) -> None:
        """`positions` and `live` are [batch, nodes]. A position is the token's index in its sequence."""
        self.failed = jnp.zeros_like(live)
        self._model = model
        self._positions = positions
        self._live = live
        self._states: list[Array] = []
        self._interventions = [
            (intervention, _changed_tokens(intervention, positions, live)) for intervention in interventions
        ]

    def __call__(self, layer: int, x: Array) -> Array:
        """Returns the new states, in the shape of `x`, which has a row for each node."""
        route = self._model.route
        state = x.reshape(*self._live.shape, -1)
        for intervention, changed in self._interventions:
            arguments = intervention, jnp.int32(layer), state, self._positions, changed
            options = {"scale": self._model.config.state_scale}
            if route.traits.branches_wait_for_host:
                state, failed = _all_at_once(*arguments, **options)
            elif route.is_batch_invariant:
                state, failed = _token_by_token(*arguments, **options)
            else:
                state, failed = _all_at_once_if_needed(*arguments, **options)
            self.failed |= failed
        self._states.append(state)
        return state.reshape(x.shape)

    def read(self, layer: int) -> Array:
        """After the pass: [batch, nodes, width], as in transformers' `hidden_states`."""
        return transformers_state(self._model, self._states, self._live, layer)


def transformers_state(model: Model, states: Sequence[Array], live: Array, layer: int) -> Array:
    if layer == len(model.config.blocks):
        return final_state(model, states[-1], live)
    return states[layer] * model.config.state_scale


def layers_to_read(layers: Any, config: Config) -> tuple[int, ...]:
    indices = layer_indices(layers, config)
    if config.streams and len(config.blocks) in indices and len(set(indices)) > 1:
        raise RequestError("this model's last state is narrower than its other states; ask for the last one alone")
    return indices


def state_width(config: Config, layer: int) -> int:
    return config.hidden_size if layer == len(config.blocks) else config.state_size


Changed = tuple[Array, Array]  # a mask of [batch, nodes], and the flat indices of its marks, padded


def _changed_tokens(intervention: BatchedIntervention, positions: Array, live: Array) -> Changed:
    mask = live & (positions >= intervention.starts[:, None]) & intervention.layers.any(axis=1, keepdims=True)
    return mask, jnp.flatnonzero(mask, size=mask.size)


def _one_token(
    function: Callable[..., Array], scale: float, layer: Array, params: Any, old: Array, position: Array, wanted: Array
) -> tuple[Array, Array]:
    """Returns the token's new state, and whether the function failed."""
    new = call(function, old * scale, layer, position, params).astype(jnp.float32) / scale
    is_finite = jnp.isfinite(new).all()
    return jnp.where(wanted & is_finite, new, old), wanted & ~is_finite


@functools.partial(jax.jit, static_argnames="scale")
def _all_at_once(
    intervention: BatchedIntervention, layer: Array, states: Array, positions: Array, changed: Changed, scale: float
) -> tuple[Array, Array]:
    one_token = functools.partial(_one_token, intervention.function, scale, layer)
    one_row = jax.vmap(one_token, in_axes=(None, 0, 0, 0))
    wanted = changed[0] & intervention.layers[:, layer, None]
    return jax.vmap(one_row)(intervention.params, states, positions, wanted)


@functools.partial(jax.jit, static_argnames="scale")
def _all_at_once_if_needed(
    intervention: BatchedIntervention, layer: Array, states: Array, positions: Array, changed: Changed, scale: float
) -> tuple[Array, Array]:
    return jax.lax.cond(
        intervention.layers[:, layer].any(),
        lambda: _all_at_once(intervention, layer, states, positions, changed, scale),
        lambda: (states, jnp.zeros(positions.shape, bool)),
    )


@functools.partial(jax.jit, static_argnames="scale")
def _token_by_token(
    intervention: BatchedIntervention, layer: Array, states: Array, positions: Array, changed: Changed, scale: float
) -> tuple[Array, Array]:
    """Computes each token by itself, so that XLA gives it the same bits in any batch or tree."""
    mask, indices = changed

    def change_one(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        states, failed = carry
        row, node = jnp.divmod(indices[number], mask.shape[1])
        params = jax.tree.map(lambda leaf: leaf[row], intervention.params)
        token = states[row, node], positions[row, node], intervention.layers[row, layer]
        new, has_failed = _one_token(intervention.function, scale, layer, params, *token)
        return states.at[row, node].set(new), failed.at[row, node].set(has_failed)

    count = jnp.where(intervention.layers[:, layer].any(), mask.sum(dtype=jnp.int32), 0)
    return jax.lax.fori_loop(0, count, change_one, (states, jnp.zeros_like(mask)))
