"""Checks the arguments that the pure functions share. Only the shapes of traced ones can be checked."""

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
    narrow = tokens.astype(jnp.int32)
    return jnp.where(narrow == tokens, narrow, -1) if tokens.dtype.itemsize > 4 else narrow


def check_lora(model: Model, lora: object) -> None:
    if not isinstance(lora, Lora | None):
        raise ModelError(f"lora must come from `new_lora` or `load_lora`, and is {lora!r:.80}")
    if lora is not None:
        lora.check_fits(model.config)


def ready_for(model: Model, lora: Lora | None) -> tuple[Model, Adapters | None]:
    """The model with kernels for the adapter's matmuls too, and the adapter as a pass takes it."""
    if lora is None:
        return model, None
    adapters = Adapters.only(lora, model.config, model.dtype)
    return with_chosen_kernels(model, adapters), adapters
