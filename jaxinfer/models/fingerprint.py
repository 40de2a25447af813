"""A hash of everything that decides a model's keys and values. Snapshots are named by it, so it must never change."""

from collections.abc import Iterator
from dataclasses import astuple, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from jaxinfer.backends.route import Route
from jaxinfer.models.config import Block, Config, Router
from jaxinfer.models.mixers.attention import Attention
from jaxinfer.models.model import Model
from jaxinfer.quant.arrays import Quantized
from jaxinfer.quant.planes import unpack_codes


def fingerprint(model: Model) -> str:
    """Hashes every weight, the settings and the route, as each route rounds in its own way."""
    config = model.config
    digest = xxhash.xxh3_128(f"{model.route.arithmetic} {model.dtype} {model.kv_dtype}".encode())
    if llama := _llama_attention(config):
        digest.update(f" {llama.heads} {llama.kv_heads} {llama.head_size}".encode())
        numbers = [config.norm_epsilon, *llama.rope.frequencies]
    else:
        numbers = [
            config.norm_epsilon,
            config.embedding_scale,
            *(x for block in config.blocks for x in _numbers(block)),
        ]
    digest.update(np.array(numbers, "<f4").tobytes())
    for weight in jax.tree.leaves(model.params, is_leaf=lambda node: isinstance(node, Quantized)):
        for shard in range(len(model.placement.local_devices) if model.placement.axis else 1):
            for part in _parts(_fetch(weight, shard), model.route):
                data = part.encode() if isinstance(part, str) else np.ascontiguousarray(part).view(np.uint8).data
                digest.update(data)
    return digest.hexdigest()


def dependent_fingerprint(body: Model, drafter: Any, target: str) -> str:
    """The fingerprint of a drafter that reads the hidden states of the model with the fingerprint `target`."""
    drafter_fingerprint = fingerprint(replace(body, params=drafter))
    return xxhash.xxh3_128_hexdigest(f"{target} {drafter_fingerprint} {list(drafter.taps)}".encode())


def _llama_attention(config: Config) -> Attention | None:
    """The attention of every layer if the model is a plain Llama, and otherwise None."""
    block = config.blocks[0]
    mixer = config.blocks[0].mixer
    if not isinstance(mixer, Attention) or len(set(config.blocks)) > 1 or config.embedding_scale != 1:
        return None
    plain = Attention(mixer.heads, mixer.kv_heads, mixer.head_size, mixer.head_size**-0.5, mixer.rope)
    return plain if block == Block(plain, block.mlp_size) and mixer.rope.magnitude == 1 else None


def _numbers(block: Block) -> Iterator[float]:
    """Yields a layer's settings that change its output and not its weights' shapes.

    A new setting must yield a number only when it is enabled, so that existing fingerprints stay the same.
    """
    experts = block.experts
    yield from block.mixer.fingerprint_numbers()
    yield from block.gate
    if block.norms == "after":
        yield 2
    yield from (experts.picks, experts.normalized, experts.interleaved) if experts else ()
    if experts and experts.router != Router():
        yield from astuple(experts.router)
    yield from (block.activation or "").encode()
    if block.ngrams:
        yield from repr(block.ngrams).encode()


def _fetch(weight: Any, shard: int) -> Any:
    local = jax.tree.map(lambda array: array.addressable_data(shard), weight)
    # A JAX array caches its host copy after `device_get`, so a GPU's weights are fetched through a temporary copy.
    return jax.device_get(local if jax.default_backend() == "cpu" else jax.tree.map(jnp.copy, local))


def _parts(weight: Any, route: Route) -> Iterator[str | np.ndarray]:
    """Yields a weight's format, shape and arrays as a checkpoint has them, and not in a kernel's packing."""
    if isinstance(weight, Quantized):
        weight = route.unpack(weight)
        layout, codes = _layout_and_codes(weight)
        yield f"{layout} {list(weight.shape)}"
        arrays = codes, weight.scales, weight.row_scales, weight.zeros, weight.order
        more = weight.minimums, weight.block_scales, weight.block_minimums
        yield from (array for array in (*arrays, *more) if array is not None)
    else:
        yield from (f"{weight.dtype.name} {list(weight.shape)}", weight)


def _layout_and_codes(weight: Quantized) -> tuple[str, np.ndarray]:
    """Codes of five and six bits are hashed as int8, a byte each. Existing snapshots are named by that hash."""
    kind = weight.format
    if kind.planes is None or kind.bits not in (5, 6):
        return kind.layout, weight.codes
    codes = unpack_codes(kind.planes, weight.codes).astype(np.uint8) - np.uint8(kind.planes.offset)
    # The padding of a row has the code 0, which is not the weight 0.
    codes[:, weight.shape[1] :] = 0
    return replace(kind, element="int8", planes=None).layout, codes
