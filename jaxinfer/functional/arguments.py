"""Checks the arguments that the pure functions share. Of a traced argument, only the shape can be checked."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxinfer.errors import ModelError, RequestError
from jaxinfer.loading.model import with_chosen_kernels
from jaxinfer.models.hooks import BatchedIntervention
from jaxinfer.models.interventions import Intervention, Interventions, as_interventions, layer_mask, trace
from jaxinfer.models.lora import Adapters, Lora
from jaxinfer.models.model import Model

# For all the rows, or a list with a list for each row.
RowInterventions = Interventions | Sequence[Sequence[Intervention]]


def is_concrete(value: object) -> bool:
    return not isinstance(value, jax.core.Tracer)


def as_token_matrix(tokens: ArrayLike) -> Array:
    tokens = jnp.asarray(tokens)
    if tokens.ndim != 2 or tokens.size == 0 or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise RequestError(f"tokens must be integers of shape [batch, length], not {tokens.dtype} {list(tokens.shape)}")
    as_int32 = tokens.astype(jnp.int32)
    return jnp.where(as_int32 == tokens, as_int32, -1) if tokens.dtype.itemsize > 4 else as_int32


def check_lora(model: Model, lora: object) -> None:
    if not isinstance(lora, Lora | None):
        raise ModelError(f"lora must come from `new_lora` or `load_lora`, and is {lora!r:.80}")
    if lora is not None:
        lora.check_fits(model.config)


def prepare_lora(model: Model, lora: Lora | None) -> tuple[Model, Adapters | None]:
    """Returns the model with kernels chosen for the LoRA's matmuls too, and the LoRA as a pass's `Adapters`."""
    if lora is None:
        return model, None
    adapters = Adapters.from_one_lora(lora, model.config, model.dtype)
    return with_chosen_kernels(model, adapters), adapters


def batch_interventions(
    model: Model, given: RowInterventions | None, batch: int, prompt_lengths: Array | None = None
) -> tuple[BatchedIntervention, ...]:
    """Checks the interventions, and stacks the arguments of those that share a function and a place in their row."""
    if isinstance(given, Sequence) and given and all(isinstance(row, Sequence) for row in given):
        if len(given) != batch:
            raise RequestError(f"there are {batch} rows, and {len(given)} lists of interventions")
        rows = list(map(as_interventions, given))
    else:
        rows = [as_interventions(given)]

    groups: dict[Any, dict[int, Intervention]] = {}  # the interventions of each group, by row
    for order in range(max(map(len, rows))):
        for index, row in enumerate(rows):
            if order < len(row):
                leaves, structure = jax.tree.flatten(row[order].params)
                key = order, row[order].function, structure, tuple(map(np.shape, leaves))
                groups.setdefault(key, {})[index] = row[order]

    def batched(by_row: dict[int, Intervention]) -> BatchedIntervention:
        first = next(iter(by_row.values()))
        trace(first, model.config)
        # A row without the intervention borrows arguments, as zeros might give NaN in a gradient.
        chosen = [by_row.get(index, first) for index in range(len(rows))]
        if prompt_lengths is None and any(item.start < 0 for item in chosen):
            raise RequestError("a negative start counts from a prompt's end, so it is only for generating")
        arguments = [
            (item.params, layer_mask(item, model.config) & (index in by_row), np.int32(item.start))
            for index, item in enumerate(chosen)
        ]
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *arguments)
        params, layers, starts = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (batch, *leaf.shape[1:])), stacked)
        if prompt_lengths is not None:
            starts = jnp.where(starts < 0, prompt_lengths + starts, starts)
        return BatchedIntervention(first.function, params, layers, starts)

    return tuple(map(batched, groups.values()))
