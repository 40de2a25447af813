"""The interface of a kind of training, and its validation on held-out examples."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

import jax
import numpy as np
import optax
from jax import Array

Sums = tuple[Array, Array]  # a total, and the count that makes it a mean

RowScores = dict[str, list[list[float]]]  # by name, each row's total and count


class _HasTokens(Protocol):
    @property
    def tokens(self) -> np.ndarray: ...


Labelled = TypeVar("Labelled", bound=_HasTokens)  # an example, with what the teacher made of it


class Objective(ABC, Generic[Labelled]):
    """What one kind of training gives the trainer: its parameters, rows, loss and validation scores.

    A batch is a pytree of rows, stacked. `fixed` is a pytree of the arrays that are used and not trained.
    """

    fixed: Any

    @abstractmethod
    def first_params(self) -> Any:
        """The initial parameters. Called only once."""

    @abstractmethod
    def optimizer(self) -> optax.GradientTransformation:
        """The optimizer, without the learning rate."""

    @abstractmethod
    def group(self, outputs: Iterable[Labelled]) -> Iterator[list[Labelled]]:
        """Packs the examples into rows."""

    @abstractmethod
    def row(self, outputs: list[Labelled], random: np.random.Generator) -> Any: ...

    @abstractmethod
    def loss(self, params: Any, fixed: Any, batch: Any) -> Sums: ...

    @abstractmethod
    def scores(self, params: Any, fixed: Any, batch: Any) -> dict[str, Sums]:
        """The scores to report for held-out rows."""


def pack_rows(outputs: Iterable[Labelled], width: int, open_rows: int = 8) -> Iterator[list[Labelled]]:
    """Packs whole examples into rows, first fit: each goes into the first of a few open rows where it fits."""
    rows: list[list[Labelled]] = []
    for output in outputs:
        rows_with_space = (row for row in rows if sum(len(member.tokens) for member in (*row, output)) <= width)
        if (row := next(rows_with_space, None)) is None:
            rows.append(row := [])
        row.append(output)
        if len(rows) > open_rows:
            yield rows.pop(0)
    yield from rows


def compute_dtype() -> str:
    """The dtype of the matmuls. The weights that are trained stay in float32."""
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"


def validator(objective: Objective[Labelled], outputs: Sequence[Labelled]) -> Callable[[Any, Any], RowScores]:
    score = jax.jit(objective.scores)

    def validate(params: Any, fixed: Any) -> RowScores:
        random = np.random.default_rng(0)  # the same rows each time
        rows = (
            jax.tree.map(lambda array: array[None], objective.row(group, random)) for group in objective.group(outputs)
        )
        by_row = [jax.device_get(score(params, fixed, row)) for row in rows]
        return {name: [list(map(float, row[name])) for row in by_row] for name in by_row[0]}

    return validate


def describe(scores: RowScores) -> str:
    return ", ".join(f"{name} {_mean(np.array(rows))[0]:.4f}" for name, rows in scores.items())


def summary(first: RowScores, last: RowScores) -> dict[str, dict[str, float | None]]:
    """Each score before and after, with the standard error of the change. Rows count as independent."""
    scores = {}
    for name in first:
        (before, old), (after, new) = (_mean(np.array(rows[name])) for rows in (first, last))
        error = math.sqrt(np.sum((new - old) ** 2) * len(new) / (len(new) - 1)) if len(new) > 1 else None
        scores[name] = {"before": before, "after": after, "error": error}
    return scores


def _mean(rows: np.ndarray) -> tuple[float, np.ndarray]:
    """The mean over rows of (total, count), and each row's contribution to the error of that mean."""
    totals, counts = rows.T
    count = max(counts.sum(), 1)
    mean = totals.sum() / count
    return float(mean), (totals - mean * counts) / count
