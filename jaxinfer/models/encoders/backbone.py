"""The interface of the transformer in an encoder."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from jax import Array

from jaxinfer.backends.route import Route


class Packed(NamedTuple):
    """The tokens of a pass, as int32 [batch, length]. A row holds sequences one after another, and then padding."""

    tokens: Array
    token_types: Array  # 1 in the second text of a pair, if the model tells the two apart
    positions: Array  # from 0 in each sequence, and -1 for padding

    @property
    def live(self) -> Array:
        return self.positions.ravel() >= 0


class Backbone(ABC):
    """A transformer that gives each token a hidden state. A subclass is a pytree of its weights."""

    @property
    @abstractmethod
    def vocab_size(self) -> int:
        """One past the highest token id."""

    @abstractmethod
    def hidden_states(self, route: Route, dtype: str, packed: Packed) -> Iterator[Array]:
        """Yields [batch * length, hidden] after each layer. The last array is the transformer's output.

        Each layer is a program of its own. So a layer is compiled once for them all, and another model can have the
        device between two layers.
        """
