"""A plain training loop in transformers and PEFT, which repeats the batches of a run of `jaxinfer.finetune`."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from jaxinfer.train import trainer
from jaxinfer.train.objective import validator
from jaxinfer.train.supervised import PackedRow

_IGNORED = -100


@dataclass
class Steps:
    """What each step of a training was given, and its loss."""

    batches: list[PackedRow] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    held_out: list[PackedRow] = field(default_factory=list)


class TorchRun(NamedTuple):
    """The trained model, each step's loss, and the held-out loss before and after."""

    model: Any
    losses: list[float]
    held_out: tuple[float, float]


@contextlib.contextmanager
def recorded_steps() -> Iterator[Steps]:
    steps = Steps()
    usual_updater = trainer._updater

    def recording_updater(*arguments: Any) -> Callable[..., Any]:
        update = usual_updater(*arguments)

        def recording_update(state: Any, fixed: Any, batch: PackedRow, rate: float) -> Any:
            state, loss = update(state, fixed, batch, rate)
            steps.batches.append(batch)
            steps.rates.append(float(rate))
            steps.losses.append(float(loss))
            return state, loss

        return recording_update

    def recording_validator(objective: Any, held_out: Any) -> Any:
        rows = (objective.row(group, None) for group in objective.group(held_out))
        steps.held_out += [PackedRow(*(field[None] for field in row)) for row in rows]
        return validator(objective, held_out)

    with mock.patch.multiple(trainer, _updater=recording_updater, validator=recording_validator):
        yield steps


def train_in_torch(name: str | Path, first_adapter: Path | None, steps: Steps) -> TorchRun:
    """Trains the adapter, or with None all the weights, in float32."""
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if first_adapter:
        model = PeftModel.from_pretrained(model, first_adapter, is_trainable=True)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(parameters)
    before = held_out_loss(model, steps)
    losses = []
    for batch, rate in zip(steps.batches, steps.rates, strict=True):
        loss = model(**_inputs(batch), use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return TorchRun(model, losses, (before, held_out_loss(model, steps)))


def held_out_loss(model: Any, steps: Steps) -> float:
    with torch.no_grad():
        losses = [model(**_inputs(row), use_cache=False).loss.item() for row in steps.held_out]
    return float(np.average(losses, weights=[row.in_loss.sum() for row in steps.held_out]))


def _inputs(batch: PackedRow) -> dict[str, torch.Tensor]:
    """transformers tells packed examples apart by their positions. Padding that all the rows have is cut off."""
    places = np.arange(batch.tokens.shape[1])
    starts = np.maximum.accumulate(np.where(np.diff(batch.segments, prepend=-1) != 0, places, 0), axis=1)
    arrays = {
        "input_ids": batch.tokens,
        "position_ids": places - starts,
        "labels": np.where(batch.in_loss, batch.tokens, _IGNORED),
    }
    length = (batch.segments > 0).sum(axis=1).max()
    return {name: torch.tensor(array[:, :length], dtype=torch.long) for name, array in arrays.items()}
