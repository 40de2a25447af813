"""Models with random weights at real shapes, for timing and compiling where no checkpoint can be had."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.models.config import Config
from jaxinfer.models.decoder import Model, build_params, format_of
from jaxinfer.models.families import read_family
from jaxinfer.ops.formats import FORMATS
from jaxinfer.ops.route import Route
from jaxinfer.quant.rounding import round_to_nearest
from jaxinfer.quant.weight import Weight


def _llama(vocab: int, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, *, tied: bool) -> Config:
    return read_family(
        {
            "model_type": "llama",
            "vocab_size": vocab,
            "hidden_size": hidden,
            "intermediate_size": mlp,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "tie_word_embeddings": tied,
            "max_position_embeddings": 131_072,
        }
    )[1]


SHAPES = {
    "tiny": _llama(131, 96, 160, 2, 3, 1, tied=False),
    "Llama-3.2-1B": _llama(128_256, 2048, 8192, 16, 32, 8, tied=True),
    "Llama-3.1-8B": _llama(128_256, 4096, 14_336, 32, 32, 8, tied=False),
}


def random_model(config: Config, route: Route, dtype: str, quant: str | None, kv_dtype: str | None = None) -> Model:
    """Made on the device, and the same each time. With `quant`, the route must read weights unpacked."""
    keys = iter(jax.random.split(jax.random.key(0), 3 + config.layers * len(config.layer_shapes)))

    def make(field: str, layer: int | None, shape: tuple[int, ...]) -> Weight:
        if len(shape) == 1:
            return jnp.ones(shape, jnp.float32)
        weight, kind = _random_matrix(next(keys), shape, dtype), format_of(layer, FORMATS[quant] if quant else None)
        return round_to_nearest(weight, kind) if kind else weight

    return Model(build_params(config, make), config, route, dtype, (), config.vocab_size, kv_dtype)


@functools.partial(jax.jit, static_argnames=["shape", "dtype"])
def _random_matrix(key: Array, shape: tuple[int, int], dtype: str) -> Array:
    bound = (3 / shape[1]) ** 0.5  # keeps the variance of what it multiplies
    return jax.random.uniform(key, shape, jnp.float32, -bound, bound).astype(dtype)
