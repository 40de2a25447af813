"""A tree that a network reads a few nodes at a time.

Lookup offers children for each new node at once. The network then reads the nodes where it is likely to
add most, several in a pass, and its odds replace lookup's there. Passes go on while they promise more
tokens than their time is worth: so none is made in a long copy, or below a doubtful token.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.cache.layers import CacheLayout, Held
from jaxinfer.decode.budget import Budget
from jaxinfer.decode.costs import draft_pass_nodes
from jaxinfer.decode.drafter import Proposal
from jaxinfer.draft.candidates import Candidates
from jaxinfer.draft.growth import Growth
from jaxinfer.draft.record import Reading, Record
from jaxinfer.draft.seating import Seating, Slots

_MAX_PASSES = 8
_SURE_COPY = 0.85  # a chance from lookup that needs no second opinion
_OPTIMISM = 1.6  # a pass also offers second choices, and opens the way for the next pass


def room_for(batch: int, budget: Budget) -> int:
    """More nodes than are proposed, as the network turns down many of lookup's."""
    return budget.nodes + draft_pass_nodes(batch) * min(_MAX_PASSES, budget.nodes)


class Passes(NamedTuple):
    """One step's drafting."""

    growth: Growth
    held: Held
    slots: Slots
    readings: Reading  # [batch, room]
    seconds: Array

    @classmethod
    def before_any(cls, growth: Growth, layout: CacheLayout, budget: Budget, lag: Array, seconds: Array) -> "Passes":
        batch, room = growth.nodes.tokens.shape
        slots = Slots(jnp.full((batch, room), -1, jnp.int32), lag)
        return cls(growth, layout.hold(batch, room - budget.nodes), slots, Reading.blank(batch, room), seconds)

    @property
    def width(self) -> int:
        return draft_pass_nodes(len(self.slots.lag))

    def next_nodes(self, unread: Array, record: Record, budget: Budget) -> Array:
        return worth_reading(self.growth, unread, record, budget) & (self.held.size < self.held.room)

    def seat(self, wanted: Array) -> Seating:
        return Seating.of(wanted, self.growth.nodes.ancestry, self.slots, self.held.size, self.width, self.held.room)

    def after(self, seats: Seating, entries: list[Any], offers: Candidates, read: Reading, budget: Budget) -> "Passes":
        """Takes what a pass made of the seated nodes."""
        offers, readings = jax.tree.map(seats.update, (self.growth.nodes.offers, self.readings), (offers, read))
        seconds = self.seconds + budget.costs.of_drafting(seats.mask.any(axis=-1).sum())
        held = Held(entries, self.held.size + self.width)
        return Passes(self.growth.revise(offers, budget), held, seats.slots, readings, seconds)

    def best(self, read: Array, count: int) -> tuple[Proposal, Array]:
        """As `Growth.best`. A node is the network's if that read its parent, and lookup would have said otherwise."""
        proposal, places = self.growth.best(count)
        parent_read, lookup_tokens = of_nodes(of_nodes((read, self.readings.lookup_token), places), proposal.parents)
        sources = (parent_read & (proposal.tokens != lookup_tokens)).astype(jnp.int32)
        return proposal._replace(sources=sources, seconds=self.seconds), places


def worth_reading(growth: Growth, unread: Array, record: Record, budget: Budget) -> Array:
    """The nodes for the next pass, with their ancestors; or none, if the pass would not pay."""
    nodes = growth.nodes
    kept = budget.pays(nodes.path_chances)
    # A new node is either paid for, or takes the place of the weakest.
    weakest = jnp.min(nodes.path_chances, axis=1, where=kept, initial=1)
    bar = jnp.minimum(budget.price_at(kept.sum(axis=1)), weakest)[:, None]

    def surplus(chances: Array) -> Array:
        return jnp.maximum(nodes.path_chances * budget.trusted(chances) - bar, 0)

    known = nodes.offers.chances[..., 0]
    hoped = known + (1 - known) * record.rescue_rate[:, None]
    gains = jnp.where(kept & unread & (known < _SURE_COPY), surplus(hoped) - surplus(known), 0)
    wanted = unread & jnp.any(nodes.ancestry & (gains > 0)[..., None], axis=1)
    seconds = budget.costs.of_drafting(jnp.minimum(wanted.sum(axis=1), draft_pass_nodes(len(wanted))).sum())
    return wanted & (_OPTIMISM * gains.sum() > budget.tokens_per_s * seconds)


def of_nodes(arrays: Any, nodes: Array) -> Any:
    """A pytree of [batch, room] -> the same of [batch, n]."""
    return jax.tree.map(lambda array: jnp.take_along_axis(array, nodes, axis=1), arrays)
