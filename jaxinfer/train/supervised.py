"""The objective of fine-tuning: cross-entropy on the assistant's tokens, for a LoRA or for all the weights."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax

from jaxinfer.functional.scoring import logprobs
from jaxinfer.models.lora import Lora
from jaxinfer.models.model import Model
from jaxinfer.train.chats import Chat
from jaxinfer.train.objective import Objective, Sums, pack_rows

_OPEN_ROWS = 32  # more rows to choose from leave less padding


class PackedRow(NamedTuple):
    """Examples packed end to end. Each field is [width]."""

    tokens: Any
    segments: Any  # the number of each token's example, from 1, and 0 for padding
    in_loss: Any


class SupervisedObjective(Objective[Chat]):
    """Trains `lora` over the model, or without one, the model itself, whose weights must then be float32."""

    def __init__(self, model: Model, lora: Lora | None, width: int, *, remat: bool) -> None:
        self.fixed = {"model": model} if lora else {}
        self._first: dict[str, Any] = {"lora": lora} if lora else {"model": model}
        self._width = width
        self._remat = remat

    def first_params(self) -> Any:
        first = self._first
        self._first = {}  # the trainer donates it
        return first

    def optimizer(self) -> optax.GradientTransformation:
        return optax.scale_by_adam()

    def group(self, outputs: Iterable[Chat]) -> Iterator[list[Chat]]:
        return pack_rows(outputs, self._width, _OPEN_ROWS)

    def row(self, outputs: list[Chat], random: np.random.Generator) -> PackedRow:
        def joined(parts: list[np.ndarray]) -> np.ndarray:
            return np.pad(np.concatenate(parts), (0, self._width - sum(map(len, parts))))

        segments = [np.full_like(chat.tokens, number) for number, chat in enumerate(outputs, 1)]
        tokens = [chat.tokens for chat in outputs]
        return PackedRow(joined(tokens), joined(segments), joined([chat.in_loss for chat in outputs]))

    def loss(self, params: Any, fixed: Any, batch: PackedRow) -> Sums:
        model = (fixed | params)["model"]
        lora = params.get("lora")
        options = {"segments": batch.segments, "where": batch.in_loss, "lora": lora, "remat": self._remat}
        return -logprobs(model, batch.tokens, batch.segments > 0, **options).sum(), jnp.sum(batch.in_loss)

    def scores(self, params: Any, fixed: Any, batch: PackedRow) -> dict[str, Sums]:
        return {"loss": self.loss(params, fixed, batch)}
