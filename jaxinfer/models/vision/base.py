"""The interface of a family's way with pictures."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
from jax import Array
from PIL import Image

from jaxinfer.backends.route import Route
from jaxinfer.models.config import Config
from jaxinfer.models.pictures import PictureLayout
from jaxinfer.models.settings import Settings


class Vision(ABC):
    """A model's settings for pictures, from its config files. A subclass is a frozen dataclass.

    A `size` is a picture's width and height, before any preprocessing.
    """

    placeholder: str  # what the chat template writes for a picture
    token: int  # the id that a picture's rows take the place of
    layout: PictureLayout

    @classmethod
    @abstractmethod
    def read(cls, raw: Mapping[str, Any], preprocessor: Settings, text: Config) -> Self:
        """Reads config.json and the preprocessor's settings. `text` is the language model's config."""

    def limited_to(self, tokens: int) -> Self:
        """If a picture's tokens grow with its pixels, returns settings that scale pictures down to that many."""
        return self

    @abstractmethod
    def prompt_text(self, size: tuple[int, int]) -> str:
        """What replaces the placeholder."""

    @abstractmethod
    def count_tokens(self, size: tuple[int, int]) -> int:
        """How often `token` is in the picture's `prompt_text`."""

    def coordinates(self, size: tuple[int, int]) -> np.ndarray | None:
        """For M-RoPE, [tokens, 3]: each token's time, row and column, which count from 0."""
        return None

    @abstractmethod
    def preprocess(self, image: Image.Image) -> Iterator[Any]:
        """From an RGB picture, yields the arrays for each run of the tower."""

    @abstractmethod
    def run(self, route: Route, dtype: str, weights: Any, inputs: Any) -> Iterator[Array]:
        """Yields after each layer, and at last yields [tokens, rows_per_token * hidden].

        The picture's last run may end in padding.
        """
