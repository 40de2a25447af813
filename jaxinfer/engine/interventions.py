"""The engine's interventions: each is traced once, and named by its code and its arrays."""

import hashlib
import secrets
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import jaxpr_as_fun

from jaxinfer.errors import RequestError
from jaxinfer.models.config import Config
from jaxinfer.models.hooks import BatchedIntervention
from jaxinfer.models.interventions import Intervention, as_interventions, layer_mask, trace


@dataclass(frozen=True, order=True)
class TracedFunction:
    """An intervention's function as it was when traced, with the values that it closed over.

    Two are equal if their code is, so a function that is defined again compiles nothing, and one whose closure has
    changed never meets a stale program or prefix.
    """

    order: int  # among its request's interventions
    code_digest: bytes
    jaxpr: Any = field(compare=False, repr=False)

    def __call__(self, hidden: Array, layer: Array, position: Array, arrays: Sequence[Array]) -> Array:
        [result] = jaxpr_as_fun(self.jaxpr)(hidden, layer, position, *arrays)
        return result

    def zeros(self) -> list[np.ndarray]:
        """Arrays for a row that does not use the function."""
        return [np.zeros(array.shape, array.dtype) for array in self.jaxpr.in_avals[3:]]


class RequestIntervention(NamedTuple):
    """One intervention of one request, on the host."""

    function: TracedFunction
    arrays: list[np.ndarray]
    layers: np.ndarray
    start: int  # not negative
    digest: bytes  # of its order, the function, the arrays and the layers


class InterventionTracer:
    """Checks a request's interventions, and copies what they need, so that nothing changes while the request runs."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._traced = weakref.WeakKeyDictionary[Intervention, tuple[bytes, Any]]()

    def for_request(self, given: Any, prompt_length: int) -> list[RequestIntervention]:
        return [self._prepare(*numbered, prompt_length) for numbered in enumerate(as_interventions(given))]

    def _prepare(self, order: int, intervention: Intervention, prompt_length: int) -> RequestIntervention:
        layers = layer_mask(intervention, self._config)
        if intervention not in self._traced:
            self._traced[intervention] = self._trace(intervention)
        function = TracedFunction(order, *self._traced[intervention])
        leaves = zip(jax.tree.leaves(intervention.params), function.jaxpr.in_avals[3:], strict=True)
        arrays = [np.array(leaf, traced.dtype).reshape(traced.shape) for leaf, traced in leaves]
        digest = hashlib.sha256(b"%d:" % order + function.code_digest + layers.tobytes())
        for array in arrays:
            digest.update(array.tobytes())
        start = intervention.start if intervention.start >= 0 else max(prompt_length + intervention.start, 0)
        return RequestIntervention(function, arrays, layers, int(start), digest.digest())

    def _trace(self, intervention: Intervention) -> tuple[bytes, Any]:
        traced = trace(intervention, self._config)
        if any(jnp.issubdtype(array.dtype, jax.dtypes.prng_key) for array in traced.jaxpr.in_avals):
            raise RequestError("an LLM's intervention takes no typed key; give it jax.random.PRNGKey(seed), or a seed")
        code = traced.lower().as_text()
        if "callback" in code:  # the text does not say which Python function is called
            code += secrets.token_hex()
        return hashlib.sha256(code.encode()).digest(), traced.jaxpr


def pack_interventions(
    functions: Sequence[TracedFunction], rows: Sequence[Sequence[RequestIntervention]], config: Config
) -> tuple[BatchedIntervention, ...]:
    """Stacks the arguments of each function. `functions` must be sorted, and include those of all the rows."""

    def batched(function: TracedFunction) -> BatchedIntervention:
        unused = RequestIntervention(function, function.zeros(), np.zeros(len(config.blocks) + 1, bool), 0, b"")
        chosen = [next((item for item in row if item.function == function), unused) for row in rows]
        arguments = [(item.arrays, item.layers, np.int32(item.start)) for item in chosen]
        return BatchedIntervention(function, *jax.tree.map(lambda *leaves: np.stack(leaves), *arguments))

    return tuple(map(batched, functions))
