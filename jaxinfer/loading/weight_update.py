"""Changes a loaded model's weights and keeps their format and sharding, so that its compiled programs take them."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.backends.reference.lora import Factors
from jaxinfer.backends.route import Route
from jaxinfer.backends.weights import pack
from jaxinfer.errors import ModelError
from jaxinfer.loading.shards import shard_of
from jaxinfer.memory import to_device
from jaxinfer.models.latent_up import HALVES, JOINED, cut_half
from jaxinfer.models.lora import Adapters, Lora
from jaxinfer.models.model import Model
from jaxinfer.models.weight_spec import WeightSpec
from jaxinfer.models.weights import (
    Params,
    build_params,
    check_readable,
    check_weights_match_config,
    path_of,
    weights_by_path,
)
from jaxinfer.quant.arrays import Quantized
from jaxinfer.quant.formats import Format
from jaxinfer.quant.rounding import round_stochastically, round_to_nearest
from jaxinfer.sharding import REPLICATED


def with_params(model: Model, given: Model | Params) -> Model:
    """Returns `model` with the `given` weights, converted to the old weights' format, dtype and sharding.

    The old weights' values are never read, so the caller may have donated them.
    """
    if isinstance(given, Model) and given.config.without_context != model.config.without_context:
        raise ModelError("the new weights are of a model with another config; load it as an LLM of its own")
    if isinstance(given, Model) and given.placement.shards != model.placement.shards:
        raise ModelError("the new weights are split over another number of devices; load them on the same mesh")
    params = given.params if isinstance(given, Model) else given
    if not isinstance(params, Params) or not isinstance(params.layers, tuple | list):
        raise ModelError(f"the new weights must be a Model or its params, not {type(params).__name__}")
    check_readable(params, "the new weights")
    check_weights_match_config(params, model.config, "the new weights")
    old_weights = weights_by_path(model.params)
    new_weights = weights_by_path(params)

    def take(spec: WeightSpec) -> Any:
        path = path_of(spec.field, spec.layer)
        old = old_weights[path]
        new = new_weights[path]
        shards = model.placement.shards if spec.is_split(model.placement.shards) else 1
        if _can_round(new, old, shards):
            new = _quantize_shards(np.split(np.asarray(new), shards), spec, old.format, model.route)
        if _structure(new) != _structure(old):
            raise ModelError(f"the new {path} is {_describe(new)}, and the old one is {_describe(old)}")
        placed = jax.tree.map(_place_like, new, old)
        for given_array, placed_array in zip(jax.tree.leaves(new), jax.tree.leaves(placed), strict=True):
            is_narrowed = placed_array.dtype == jnp.float16 and given_array.dtype != jnp.float16
            if is_narrowed and jnp.isinf(placed_array).any():
                raise ModelError(f"the new {path} has values past the range of float16; load the LLM in another dtype")
        return placed

    return replace(model, params=build_params(model.config, take))


def _is_float(weight: Any) -> bool:
    return isinstance(weight, Array | np.ndarray) and jnp.issubdtype(weight.dtype, jnp.floating)


def _structure(weight: Any) -> object:
    """A weight's structure and shapes, without its values or the width of its floats."""
    leaves, tree = jax.tree.flatten(weight)
    return tree, [(np.shape(leaf), _is_float(leaf) or getattr(leaf, "dtype", None)) for leaf in leaves]


def _describe(weight: Any) -> str:
    if isinstance(weight, Quantized):
        return f"{weight.format.layout} {list(weight.shape)} with codes {list(weight.codes.shape)}"
    if isinstance(weight, Array | np.ndarray):
        return f"{weight.dtype} {list(weight.shape)}"
    return f"a {type(weight).__name__}"


def _can_round(new: Any, old: Any, shards: int) -> bool:
    if not isinstance(old, Quantized) or old.order is not None:
        return False
    is_gguf_type = old.format.has_minimums or old.format.block or old.format.planes
    return not is_gguf_type and _is_float(new) and new.shape == (old.shape[0] * shards, old.shape[1])


def _quantize_shards(shards: list[np.ndarray], spec: WeightSpec, kind: Format, route: Route) -> Quantized:
    """Quantizes as loading does: a row that is split is rounded whole, unless a cut falls inside a group."""
    if spec.split == "inputs" and shards[0].shape[1] % kind.group == 0:
        whole = jax.device_get(round_to_nearest(np.hstack(shards), kind))
        parts = [shard_of(whole, spec, index, len(shards)) for index in range(len(shards))]
    else:
        parts = [jax.device_get(round_to_nearest(shard, kind)) for shard in shards]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *(pack(part, route) for part in parts))


def _place_like(new: Any, old: Array) -> Array:
    """Gives `new` the dtype, sharding and device commitment of `old`, since jit would recompile if any differed.

    A NumPy array is copied.
    """
    new = new.astype(old.dtype)
    if old.committed:
        return jax.device_put(new, old.sharding)
    return new if isinstance(new, Array) and not new.committed else to_device(np.asarray(new))


def add_factors(weight: Array | Quantized, factors: Factors, route: Route) -> Array | Quantized:
    """Returns weight + b @ a, in the weight's own format. The weight must be on one device, with unpermuted columns."""
    if not isinstance(weight, Quantized):
        return _place_like(_plus_product(weight, factors), weight)
    summed = _plus_product(route.unpack(jax.device_get(weight)), factors)
    rounded = jax.device_get(round_stochastically(summed, weight.format, jax.random.key(0)))
    return jax.tree.map(_place_like, pack(rounded, route), weight)


@jax.jit
def _plus_product(weight: Array | Quantized, factors: Factors) -> Array:
    values = weight.dequantize() if isinstance(weight, Quantized) else weight
    return values + jnp.matmul(factors.b, factors.a, precision="highest")


def merge_lora(model: Model, lora: Lora) -> Model:
    """The model with the adapter added to its weights, to save it or to serve it as a model of its own."""
    lora.check_fits(model.config)
    check_weights_match_config(model.params, model.config, "the model's weights")
    if model.quant:
        raise ModelError(f"an adapter cannot be added to {model.quant} weights; merge it into the unquantized model")
    if model.config.tied_head and any(target.spec.field == "head" for target, _ in lora.scales):
        raise ModelError(
            "an adapter of lm_head cannot be added to a head that is also the embedding; serve it unmerged"
        )

    def shard(model: Model, adapters: Adapters) -> Params:
        local = adapters.shard(model.config, model.placement)

        def merged(spec: WeightSpec) -> Any:
            weight = model.params.get(spec)
            is_half = spec.field in HALVES
            if not (factors := local.layer_factors(spec).get(JOINED if is_half else spec.field)):
                return weight
            product = jnp.matmul(factors.b[0], factors.a[0], precision="highest")
            return (weight + (cut_half(product, spec, model.config) if is_half else product)).astype(weight.dtype)

        return build_params(model.config, merged)

    program = model.on_each_device(shard, REPLICATED, outputs=model.param_specs)
    return replace(model, params=program(Adapters.from_one_lora(lora, model.config, "float32")))
