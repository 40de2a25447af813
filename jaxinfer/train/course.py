"""What a kind of training gives the loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

from jaxinfer.train.lessons import Lesson

Sums = tuple[Array, Array]  # a total, and the count that makes it a mean


class Course(ABC):
    """A batch is a pytree of rows, stacked. `fixed` is a pytree of the arrays that are used and not trained."""

    fixed: Any

    @abstractmethod
    def first_params(self) -> Any:
        """Called once."""

    @abstractmethod
    def optimizer(self) -> optax.GradientTransformation:
        """Without the learning rate."""

    @abstractmethod
    def group(self, lessons: Iterable[Lesson]) -> Iterator[list[Lesson]]:
        """The lessons of each row."""

    @abstractmethod
    def row(self, lessons: list[Lesson], random: np.random.Generator) -> Any: ...

    @abstractmethod
    def loss(self, params: Any, fixed: Any, batch: Any) -> Sums: ...

    @abstractmethod
    def scores(self, params: Any, fixed: Any, batch: Any) -> dict[str, Sums]:
        """What is reported of the held-out rows."""


def compute_dtype() -> str:
    """Of the matmuls. The weights that are trained stay in float32."""
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"
