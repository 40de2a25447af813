"""How far one model's predictions are from another's."""

from typing import NamedTuple

import jax
import numpy as np

from jaxinfer.functional.scoring import logits
from jaxinfer.models.lora import Lora
from jaxinfer.models.model import Model
from jaxinfer.progress import Progress, track


class Predictions(NamedTuple):
    """A model's log-probabilities over the second half of each window of text."""

    windows: np.ndarray  # [windows, width]
    logprobs: np.ndarray  # [windows, width / 2, vocab], of the token that follows each position

    @property
    def perplexity(self) -> float:
        following = self.windows[:, 1 - self.logprobs.shape[1] :, None]
        return float(np.exp(-np.take_along_axis(self.logprobs[:, :-1], following, axis=-1).mean(dtype=np.float64)))


class Divergence(NamedTuple):
    """The KL divergence and top-1 agreement between two models' predictions."""

    kl: float  # mean KL(reference || candidate), in nats
    kl_error: float  # its standard error, from the spread of the windows; NaN with only one
    top1_agreement: float
    positions: int


def predict(
    model: Model, windows: np.ndarray, progress: Progress | None = None, lora: Lora | None = None
) -> Predictions:
    """Scores the second half of each window. The result is on the host, so two models need not be loaded together."""
    count, width = windows.shape
    logprobs = np.empty((count, width - width // 2, model.unpadded_vocab_size), np.float32)
    for index, window in enumerate(track(windows, count, progress)):
        scores = logits(model, window[None], lora=lora)
        logprobs[index] = jax.nn.log_softmax(scores[0, width // 2 :, : model.unpadded_vocab_size])
    return Predictions(windows, logprobs)


def divergence(reference: Predictions, candidate: Predictions) -> Divergence:
    # One model may have added tokens.
    vocab = min(prediction.logprobs.shape[-1] for prediction in (reference, candidate))
    pairs = list(zip(reference.logprobs[..., :vocab], candidate.logprobs[..., :vocab], strict=True))
    kl = [(np.exp(expected) * (expected - actual)).sum(axis=-1).mean(dtype=np.float64) for expected, actual in pairs]
    agreed = np.array([expected.argmax(axis=-1) == actual.argmax(axis=-1) for expected, actual in pairs])
    error = np.std(kl, ddof=1) / np.sqrt(len(kl)) if len(kl) > 1 else np.nan
    return Divergence(float(np.mean(kl)), float(error), float(agreed.mean()), agreed.size)
