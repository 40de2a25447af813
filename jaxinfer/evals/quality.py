"""How far one model's predictions are from another's."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxinfer.errors import RequestError
from jaxinfer.functional import logits
from jaxinfer.models.decoder import Model


class Divergence(NamedTuple):
    kl: float  # mean KL(reference || candidate), in nats
    top1_agreement: float
    positions: int


def divergence(reference: Model, candidate: Model, tokens: Sequence[int], *, windows: int, width: int) -> Divergence:
    """Scores the second half of each of the first `windows` windows of `width` tokens."""
    if len(tokens) < windows * width:
        raise RequestError(f"the text has {len(tokens)} tokens, and {windows} windows need {windows * width}")
    kl, agree = [], []
    for window in np.reshape(tokens[: windows * width], (windows, 1, width)):
        expected, actual = (
            jax.nn.log_softmax(logits(model, window)[0, width // 2 :]) for model in (reference, candidate)
        )
        kl.append(np.asarray(jnp.sum(jnp.exp(expected) * (expected - actual), axis=-1)))
        agree.append(np.asarray(expected.argmax(axis=-1) == actual.argmax(axis=-1)))
    return Divergence(float(np.mean(kl)), float(np.mean(agree)), np.size(kl))
