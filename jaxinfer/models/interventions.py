"""Interventions: users' own functions, which replace the residual stream between layers."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxinfer.errors import RequestError, first_line
from jaxinfer.models.config import Config

Layers = int | Sequence[int]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Intervention:
    """A change to the residual stream. It is a pytree whose leaves are its `params`.

    Attributes:
        function: a pure JAX function `(hidden, layer, position, params)` that returns one token's new hidden state.
            `hidden` is float32 [hidden_size], and `layer` and `position` are traced integers. With no `params`, the
            function takes three arguments.
        params: any pytree of arrays. Requests that differ only in them share a compiled program and a batch.
        layers: where it applies; by default after every layer. As in `hidden_states`, layer n is the state after n
            layers, 0 is the embedding, and -1 is the last. The last state is changed before the final norm.
        start: the first position that it changes. A negative start counts from the prompt's end.
    """

    function: Callable[..., Array] = field(metadata={"static": True})
    params: Any = None
    _: KW_ONLY
    layers: Layers | None = field(default=None, metadata={"static": True})
    start: int = field(default=0, metadata={"static": True})

    def __post_init__(self) -> None:
        if isinstance(self.layers, Sequence):  # a static field must be hashable
            object.__setattr__(self, "layers", tuple(self.layers))


Interventions = Intervention | Sequence[Intervention]


def add_vector(vector: ArrayLike, layers: Layers, strength: ArrayLike = 1.0, *, start: int = 0) -> Intervention:
    """Adds `strength * vector` to the hidden state. See `Intervention` for `layers` and `start`."""
    params = {"vector": jnp.asarray(vector, jnp.float32), "strength": jnp.asarray(strength, jnp.float32)}
    return Intervention(_add_vector, params, layers=layers, start=start)


def project_out(direction: ArrayLike, layers: Layers | None = None, *, start: int = 0) -> Intervention:
    """Removes the hidden state's component along `direction`, whose length does not matter."""
    return Intervention(_project_out, {"direction": jnp.asarray(direction, jnp.float32)}, layers=layers, start=start)


def _add_vector(hidden: Array, layer: Array, position: Array, params: dict[str, Array]) -> Array:
    return hidden + params["strength"] * _shaped_like(hidden, params["vector"])


def _project_out(hidden: Array, layer: Array, position: Array, params: dict[str, Array]) -> Array:
    direction = _shaped_like(hidden, params["direction"])
    return hidden - direction * (jnp.sum(hidden * direction) / jnp.sum(direction * direction))


def _shaped_like(hidden: Array, vector: Array) -> Array:
    if vector.shape != hidden.shape:
        raise RequestError(f"the vector has shape {list(vector.shape)}, and the hidden state {list(hidden.shape)}")
    return vector


def as_interventions(given: Any) -> tuple[Intervention, ...]:
    interventions = () if given is None else given if isinstance(given, Sequence) else (given,)
    for intervention in interventions:
        if not isinstance(intervention, Intervention):
            raise RequestError(f"interventions must be one or more of jaxinfer.Intervention, not {intervention!r:.80}")
        if not isinstance(intervention.start, Integral) or abs(intervention.start) >= 2**31:
            raise RequestError(f"an intervention's start must be a position, not {intervention.start!r:.80}")
    return tuple(interventions)


def call(function: Callable[..., Array], hidden: Array, layer: Array, position: Array, params: Any) -> Array:
    return function(hidden, layer, position) if params is None else function(hidden, layer, position, params)


def trace(intervention: Intervention, config: Config) -> Any:
    """Traces the function afresh, and returns JAX's `Traced`. Raises if the function cannot serve this model."""
    function = intervention.function
    name = f"the intervention {getattr(function, '__name__', type(function).__name__).lstrip('_')}"
    hidden = jax.ShapeDtypeStruct((config.state_size,), jnp.float32)
    scalar = jax.ShapeDtypeStruct((), jnp.int32)

    def intervene(*arguments: Any) -> Any:
        return call(function, *arguments)

    try:
        params = jax.eval_shape(_as_arrays, intervention.params)
        traced = jax.jit(intervene, keep_unused=True).trace(hidden, scalar, scalar, params)
    except jax.errors.ConcretizationTypeError as error:
        advice = "choose layers with `layers=`, and branch with jnp.where"
        raise RequestError(f"{name} needs the value of a traced argument; {advice}") from error
    except Exception as error:  # it is the user's code
        raise RequestError(f"{name} cannot be traced: {type(error).__name__}: {first_line(error)}") from error
    result = traced.out_info
    is_array = isinstance(result, jax.ShapeDtypeStruct)
    if not is_array or result.shape != hidden.shape or not jnp.issubdtype(result.dtype, jnp.floating):
        given = f"{result.dtype} {list(result.shape)}" if is_array else type(result).__name__
        raise RequestError(f"{name} must return floats of shape {list(hidden.shape)}, and returns {given}")
    return traced


def _as_arrays(params: Any) -> Any:
    """Python's numbers lose their weak types, as they do when a batch stacks them."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), params)


def layer_indices(layers: Any, config: Config) -> tuple[int, ...]:
    """Checks one index or a list of indices into transformers' `hidden_states`, and makes each non-negative."""
    count = len(config.blocks) + 1
    indices = list(layers) if isinstance(layers, Sequence) else [layers]

    def is_index(layer: Any) -> bool:
        return isinstance(layer, Integral) and not isinstance(layer, bool) and -count <= int(layer) < count

    if not indices or not all(map(is_index, indices)):
        raise RequestError(f"layers must be one or more whole numbers from {-count} to {count - 1}, not {layers!r:.80}")
    return tuple(int(layer) % count for layer in indices)


def layer_mask(intervention: Intervention, config: Config) -> np.ndarray:
    """bool [layers + 1]: where the intervention applies."""
    every_state = np.arange(len(config.blocks) + 1)
    if intervention.layers is None:
        return every_state > 0
    return np.isin(every_state, layer_indices(intervention.layers, config))
