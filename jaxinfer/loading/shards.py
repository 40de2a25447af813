"""Cuts a model into a shard for each device: by heads, MLP columns, experts, and the vocabulary."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.errors import ModelError
from jaxinfer.models.config import Config
from jaxinfer.models.model import Model
from jaxinfer.models.weight_spec import WeightSpec
from jaxinfer.models.weights import build_params, rows_of_shard
from jaxinfer.quant.arrays import Quantized, cut_inputs, cut_outputs
from jaxinfer.sharding import Placement

_MOST_DEVICES = 64


def device_counts(config: Config) -> list[int]:
    """Lists the numbers of devices that the model can be split over."""
    return [shards for shards in range(1, _MOST_DEVICES + 1) if not any(_obstacles(config, shards))]


def check_shards(config: Config, shards: int) -> None:
    if obstacle := next(_obstacles(config, shards), None):
        counts = ", ".join(map(str, device_counts(config)))
        raise ModelError(f"the model's {obstacle} do not divide among {shards} devices; it can be split over {counts}")


def _obstacles(config: Config, shards: int) -> Iterator[str]:
    for block in dict.fromkeys(config.blocks):
        yield from block.mixer.obstacles_to_sharding(shards)
        if block.mlp_size % shards:
            yield f"{block.mlp_size} MLP columns"
        if block.experts and block.experts.total % shards:
            yield f"{block.experts.total} experts"


def check_input_split(spec: WeightSpec, group: int, shards: int, *, is_shuffled: bool) -> None:
    """Raises unless the inputs of a matrix that is stored quantized can be split `shards` ways in whole groups."""
    if is_shuffled or spec.shape[1] // shards % group:
        reason = "are shuffled" if is_shuffled else f"are in groups of {group}"
        raise ModelError(
            f"the {spec.shape[1]} inputs of {spec.field} {reason} in this checkpoint, so they cannot be split "
            f"{shards} ways; use fewer devices, or the original model with --quant"
        )


def shard_of(weight: Any, spec: WeightSpec, index: int, shards: int) -> Any:
    """Cuts one device's shard out of a weight on the host."""
    if not spec.is_split(shards):
        return weight
    if spec.split == "inputs":
        count = spec.shape[1] // shards
        if isinstance(weight, Quantized):
            check_input_split(spec, weight.format.unit, shards, is_shuffled=weight.order is not None)
        return cut_inputs(weight, index * count, count)
    return cut_outputs(weight, rows_of_shard(spec, index, shards))


def join_shards(shards: Sequence[np.ndarray], spec: WeightSpec) -> np.ndarray:
    """The whole weight, from each device's shard."""
    if len(shards) == 1:
        return shards[0]
    if spec.split == "inputs":
        return np.hstack(shards)
    whole = np.empty(spec.shape, shards[0].dtype)
    for index, shard in enumerate(shards):
        whole[rows_of_shard(spec, index, len(shards))] = shard
    return whole


def with_copies_tied(model: Model) -> Model:
    """Inside `on_each_device`: the same model, in which each copy of a KV head gets that head's whole gradient.

    With more devices than KV heads, the copies would otherwise drift apart, each with only its own queries' gradient.
    """
    placement = model.placement

    def tied(spec: WeightSpec) -> Any:
        weight = model.params.get(spec)
        if (
            spec.split != "segments"
            or spec.layer is None
            or all(units >= placement.shards for units, _ in spec.segments)
        ):
            return weight
        # An identity whose transpose sums over the copies. Unlike custom_vjp, this leaves forward mode working.
        return jax.lax.custom_linear_solve(
            lambda x: x, weight, lambda _, x: x, lambda _, gradient: _sum_over_copies(gradient, spec, placement)
        )

    return replace(model, params=build_params(model.config, tied))


def _sum_over_copies(shard: Array, spec: WeightSpec, placement: Placement) -> Array:
    sizes = [max(1, units // placement.shards) * width for units, width in spec.segments]
    parts = jnp.split(shard, np.cumsum(sizes)[:-1])
    for index, (units, _) in enumerate(spec.segments):
        if units < placement.shards:
            gathered = jax.lax.all_gather(parts[index], placement.axis).reshape(units, -1, *parts[index].shape)
            parts[index] = gathered.sum(axis=1)[placement.index() * units // placement.shards]
    return jnp.concatenate(parts)
