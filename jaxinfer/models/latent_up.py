"""Latent attention's `key_up` and `value_up` as transformers has them: one matrix, by head, keys and then values.

Checkpoints store that matrix, and adapters change it.
"""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.layers import ExpertPicks, MatmulInput
from jaxinfer.backends.reference.lora import Factors
from jaxinfer.backends.route import Route
from jaxinfer.models.config import Config
from jaxinfer.models.mixers.latent_attention import LatentAttention
from jaxinfer.models.weight_spec import Segment, WeightSpec
from jaxinfer.models.weights import specs

HALVES = ("key_up", "value_up")
JOINED = "latent_up"


def stored_specs(config: Config) -> Iterator[WeightSpec]:
    """As `specs`, with one spec in place of each layer's two halves."""
    for spec in specs(config):
        if spec.field != "value_up":
            yield joined_spec(spec, config) if spec.field == "key_up" else spec


def joined_spec(half: WeightSpec, config: Config) -> WeightSpec:
    mixer = mixer_of(half, config)
    heads = Segment(mixer.heads, mixer.key_size + mixer.value_size)
    return WeightSpec(JOINED, half.layer, (heads,), mixer.rank, "segments")


def mixer_of(spec: WeightSpec, config: Config) -> LatentAttention:
    assert spec.layer is not None
    mixer = config.blocks[spec.layer].mixer
    assert isinstance(mixer, LatentAttention)
    return mixer


def cut_half(joined: Any, half: WeightSpec, config: Config) -> Any:
    """Cuts `key_up` or `value_up` out of the joined matrix, or out of one device's shard of it."""
    mixer = mixer_of(half, config)
    by_head = joined.reshape(-1, mixer.key_size + mixer.value_size, mixer.rank)
    if half.field == "key_up":
        return by_head[:, : mixer.key_size].swapaxes(1, 2).reshape(-1, mixer.key_size)
    return by_head[:, mixer.key_size :].reshape(-1, mixer.rank)


def add_lora_to_half(
    route: Route, half: str, y: Array, rows: MatmulInput, heads: int, factors: Factors, indices: Array
) -> Array:
    """Adds the joined matrix's adapters to the result of one half.

    Args:
        y, rows: a row for each head of each token.
        indices: each token's adapter, or -1 for none.
    """
    shared = factors.a[:, None]  # [adapters, 1, the adapter's rank, the latent's rank]
    by_head = factors.b.reshape(len(factors.b), heads, -1, factors.b.shape[2])
    if half == "key_up":  # it is applied transposed
        first, second = by_head[:, :, : rows.x.shape[1]].swapaxes(2, 3), shared.swapaxes(2, 3)
    else:
        first, second = shared, by_head[:, :, -y.shape[1] :]
    in_use = rows.live & (indices >= 0).repeat(heads)

    def multiply(x: Array, matrices: Array) -> Array:
        adapters, per_adapter, _, inputs = matrices.shape
        chosen = indices[:, None] * per_adapter + jnp.arange(heads, dtype=jnp.int32) % per_adapter
        chosen = jnp.where(in_use.reshape(chosen.shape), chosen, -1).reshape(-1, per_adapter)
        picks = ExpertPicks(chosen, jnp.ones(chosen.shape, jnp.float32), adapters * per_adapter)
        return route.grouped_linear(MatmulInput(x, in_use), picks, matrices.reshape(-1, inputs), matrices.dtype)

    return jnp.where(in_use[:, None], y + multiply(multiply(rows.x, first), second), y)
