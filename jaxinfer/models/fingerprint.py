"""A name for everything that decides a model's keys and values. Snapshots are filed under it, so it must not drift."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from jaxinfer.models.decoder import Model
from jaxinfer.ops.quantized import Quantized
from jaxinfer.ops.route import Route


def fingerprint(model: Model) -> str:
    """It reads every weight. The route counts too, as each rounds in its own way."""
    config = model.config
    settings = model.route.name, model.dtype, model.kv_dtype, config.heads, config.kv_heads, config.head_size
    digest = xxhash.xxh3_128(" ".join(map(str, settings)).encode())
    digest.update(np.array([config.norm_epsilon, *config.rope_frequencies], "<f4").tobytes())
    for weight in jax.tree.leaves(model.params, is_leaf=lambda node: isinstance(node, Quantized)):
        # An array keeps the copy that is fetched from it, so a GPU's weights are fetched from a passing one.
        source = weight if jax.default_backend() == "cpu" else jax.tree.map(jnp.copy, weight)
        for part in _parts(jax.device_get(source), model.route):
            digest.update(part.encode() if isinstance(part, str) else np.ascontiguousarray(part).view(np.uint8).data)
    return digest.hexdigest()


def _parts(weight: Any, route: Route) -> Iterator[str | np.ndarray]:
    """As a checkpoint has them, and not in a kernel's packing."""
    if isinstance(weight, Quantized):
        weight = route.unpack(weight)
        yield f"{weight.format.layout} {list(weight.shape)}"
        arrays = weight.codes, weight.scales, weight.row_scales, weight.zeros, weight.order
        yield from (array for array in arrays if array is not None)
    else:
        yield from (f"{weight.dtype.name} {list(weight.shape)}", weight)
