"""The interface between the cache and a layer: how the layer's past is stored, and what the layer may read of it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeVar

import jax
from jax import Array

from jaxinfer.backends.route import Route

# A sequence holds more pages as it grows, and always one slot.
Unit = Literal["page", "slot"]


class RowPlaces(NamedTuple):
    """Where each row of a batch is in the pools."""

    page_table: Array  # int32 [batch, pages of a row]
    slots: Array  # int32 [batch]
    lengths: Array  # int32 [batch]: the tokens that are cached


@dataclass(frozen=True)
class PoolLayout(ABC):
    """The shape of a pool: the arrays that cache all the layers of one kind and shape.

    A layer's *entry* is what it would store for a pass's new tokens, as a pytree of [batch, nodes, ...]. By default,
    each of a pool's arrays has the slot as its first axis.
    """

    layers: int

    kind: ClassVar[str]  # snapshots hold the pools in the alphabetical order of their kinds
    unit: ClassVar[Unit] = "slot"

    @property
    @abstractmethod
    def description(self) -> str:
        """Completes "3 layers ..."."""

    @property
    def bytes_per_token(self) -> int:
        """The bytes that one token takes, or 0 if the pool does not store tokens one by one."""
        return 0

    @property
    def bytes_per_slot(self) -> int:
        return 0

    def usable_pages(self, pages: int, route: Route) -> int:
        """Rounds a number of pages up to a number that the route can address."""
        return pages

    def sized_for(self, tokens: int) -> Self:
        """The layout for sequences that never grow past that many tokens."""
        return self

    @abstractmethod
    def allocate(self, count: int, route: Route) -> Any:
        """Allocates a pool of `count` pages or slots. A slot is not cleared before a new sequence gets it."""

    @abstractmethod
    def blank_entry(self, batch: int, max_nodes: int) -> Any:
        """An entry of zeros, with capacity for `max_nodes` nodes in each row."""

    @abstractmethod
    def commit(self, route: Route, pool: Any, rows: RowPlaces, entries: Sequence[Any], path: Array) -> Any:
        """Returns the pool with the nodes marked in `path`, bool [batch, nodes], appended to their rows.

        `entries` has an entry for each of the pool's layers. A row with an empty path must write nothing.
        """

    def copy_out(self, route: Route, pool: Any, place: Array) -> Any:
        """The content of the page or the slot with that number."""
        return jax.tree.map(lambda array: array[place], pool)

    def copy_in(self, route: Route, pool: Any, place: Array, content: Any) -> Any:
        return jax.tree.map(lambda array, part: array.at[place].set(part), pool, content)


Layout = TypeVar("Layout", bound=PoolLayout)


class Pending(NamedTuple):
    """A layer's entry for the nodes of earlier draft passes, which are not committed."""

    entry: Any
    size: Array  # the number of nodes in `entry`, and so the index of this pass's first node

    def joined(self, new: Any) -> Any:
        """The entry, with this pass's nodes written after the earlier nodes."""

        def write(earlier: Array, part: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(earlier, part.view(earlier.dtype), self.size, axis=1)

        return jax.tree.map(write, self.entry, new)


class Past(NamedTuple, Generic[Layout]):
    """What one layer may read of the tokens before a pass."""

    layout: Layout
    pool: Any
    layer: Array  # int32 []: its index among the pool's layers
    rows: RowPlaces
    pending: Pending | None = None  # if set, the mask and the new entry span the pending nodes too
    shared: Any = None  # for a layer that stores nothing: this pass's entry of the layer whose cache it reads
