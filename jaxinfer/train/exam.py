"""Scores on the held-out lessons, with their standard errors. Rows count as independent, and their tokens do not."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxinfer.train.course import Course
from jaxinfer.train.lessons import Lesson

Marks = dict[str, list[list[float]]]  # by name, each row's total and count


def examiner(course: Course, lessons: Sequence[Lesson]) -> Callable[[Any, Any], Marks]:
    scores = jax.jit(course.scores)

    def examine(params: Any, fixed: Any) -> Marks:
        random = np.random.default_rng(0)  # the same rows each time
        rows = (jax.tree.map(lambda one: one[None], course.row(group, random)) for group in course.group(lessons))
        each = [jax.device_get(scores(params, fixed, row)) for row in rows]
        return {name: [list(map(float, row[name])) for row in each] for name in each[0]}

    return examine


def describe(marks: Marks) -> str:
    return ", ".join(f"{name} {_mean(np.array(rows))[0]:.4f}" for name, rows in marks.items())


def summary(first: Marks, last: Marks) -> dict[str, dict[str, float | None]]:
    """The error is that of the change, on the same rows. With only one row there is none."""
    scores = {}
    for name in first:
        (before, old), (after, new) = (_mean(np.array(marks[name])) for marks in (first, last))
        error = math.sqrt(np.sum((new - old) ** 2) * len(new) / (len(new) - 1)) if len(new) > 1 else None
        scores[name] = {"before": before, "after": after, "error": error}
    return scores


def _mean(rows: np.ndarray) -> tuple[float, np.ndarray]:
    """Also each row's pull on it."""
    totals, counts = rows.T
    count = max(counts.sum(), 1)
    mean = totals.sum() / count
    return float(mean), (totals - mean * counts) / count
