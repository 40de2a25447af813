"""Checks the arguments that the pure functions share. Of a traced argument, only the shape can be checked."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxinfer.errors import ModelError, RequestError
from jaxinfer.loading.model import with_chosen_kernels
from jaxinfer.models.lora import Adapters, Lora
from jaxinfer.models.model import Model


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
