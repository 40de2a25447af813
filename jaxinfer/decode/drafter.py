"""The interface of drafters. A drafter changes how fast tokens come, and never which tokens they are."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxinfer.decode.budget import Budget
from jaxinfer.decode.sequences import Sequences
from jaxinfer.decode.verify import Tree, Verdict
from jaxinfer.kv_cache.cache import Cache
from jaxinfer.models.model import Model


class DraftState(NamedTuple):
    """A drafter's state between calls. Each field is any pytree of arrays, which is reset with the KV cache."""

    shared: Any = None  # common to all requests
    rows: Any = None  # leaves are [batch, ...], and each row follows its request from batch to batch
    step: Any = None  # lasts from `propose` to `observe`
    cache: Cache | None = None  # the small model's cache. It has the target's page numbers, and may lag behind
    target_cache: Cache | None = None  # set only during `propose`, and read-only

    @property
    def own_cache(self) -> Cache:
        assert self.cache is not None, "only a drafter with a small model has one"
        return self.cache


class Seen(NamedTuple):
    """The target's hidden states for the tokens that it has just cached, which `Drafter.absorb` receives."""

    states: Array  # [batch, nodes, taps * hidden]
    kept: Array  # bool [batch, nodes]; the other nodes' fields may hold anything
    following: Array  # [batch, nodes]: the token after each node


class Proposal(NamedTuple):
    """A drafter's tree of guesses, in arrays of [batch, nodes]. Node 0 is the last token; parents precede children."""

    tokens: Array
    parents: Array
    chances: Array  # the probability that the node is accepted, given that its parent is; 0 for padding
    sources: ArrayLike = 0  # indices into `Drafter.sources`
    seconds: ArrayLike = 0.0  # the time that drafting took, by the budget's costs
    lags: ArrayLike = False  # on a GPU, has `prefill` called before the next step, to catch the small model up

    @classmethod
    def chain(cls, tokens: Array, chances: ArrayLike) -> "Proposal":
        """A tree with no branches, from [batch, count] tokens that would follow one another."""
        with_root = [(0, 0), (1, 0)]
        parents = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        return cls(*(jnp.pad(x, with_root) for x in (tokens, parents, jnp.broadcast_to(chances, tokens.shape))))


class Drafter(ABC):
    """Proposes the tokens that the target model verifies. It is a pytree, and only `propose` is required.

    JAX 0.10.2's `jit` may confuse two dataclass types with identical fields, and reuse the wrong program. If a
    process uses two such drafters, give each a static field that tells them apart.
    """

    @property
    def sources(self) -> tuple[str, ...]:
        """Names for where the drafter's guesses come from, such as "lookup" and "model"."""
        return (type(self).__name__,)

    @property
    def taps(self) -> tuple[int, ...]:
        """Which of the target's hidden states `absorb` gets, as indices into transformers' `hidden_states`."""
        return ()

    @property
    def cache_bytes(self) -> int:
        """The bytes of any KV cache that the drafter keeps in `DraftState.shared`."""
        return 0

    def small_model(self) -> Model | None:
        """The draft model for which the engine is to keep a KV cache, if there is one."""
        return None

    def timed_model(self) -> Model | None:
        """The model whose passes the engine times, for `Costs.of_drafting`."""
        return None if self.taps else self.small_model()

    def borrowing(self, target: Model) -> "Drafter":
        """Returns the drafter to use inside a program, which may refer to the target's weights and hold no copy."""
        return self

    def new_shared(self, target: Model) -> Any:
        """Returns the initial value of `DraftState.shared`."""
        return None

    def new_row(self) -> Any:
        """`DraftState.rows` for a new request, without the batch axis."""
        return None

    def prefill(self, state: DraftState, sequences: Sequences, chunk: int) -> DraftState:
        """Called each time that the target has prefilled each row's next `chunk` tokens, or what was left.

        It is not called for tokens that the prefix cache supplies. A drafter with a small model must bring
        `state.cache` up to `chunk` tokens nearer to the target's cache, and no further than `sequences.before_pause`
        allows. A page is shared only once both models have filled it.
        """
        return state

    def absorb(self, state: DraftState, seen: Seen) -> DraftState:
        """Receives the target's hidden states, and must cache all of `seen`'s tokens.

        If the drafter has `taps`, this is called after each `prefill` and `observe`.
        """
        return state

    @abstractmethod
    def propose(self, state: DraftState, sequences: Sequences, budget: Budget) -> tuple[Proposal, DraftState]:
        """Guesses a tree of next tokens. The engine verifies the likely nodes among the first `budget.nodes`."""

    def observe(self, state: DraftState, sequences: Sequences, tree: Tree, verdict: Verdict) -> DraftState:
        """Learns from the target. `sequences` is as `propose` saw it, and `tree.live` marks what was verified."""
        return state


def as_tree(proposal: Proposal, sequences: Sequences, nodes: int, unpadded_vocab_size: int) -> tuple[Tree, Array]:
    """Turns any proposal into a valid tree and its nodes' probabilities. Invalid nodes get a probability of zero."""
    tokens, parents, chances = (jnp.asarray(field) for field in proposal[:3])
    if not tokens.shape == parents.shape == chances.shape or tokens.shape[:-1] != sequences.lengths.shape:
        shapes = f"{list(tokens.shape)}, {list(parents.shape)} and {list(chances.shape)}"
        raise TypeError(f"a proposal's tokens, parents and chances must each be [batch, nodes], and are {shapes}")
    tokens = tokens[:, :nodes]
    parents = parents[:, :nodes]
    chances = chances[:, :nodes].astype(jnp.float32)
    index = jnp.arange(tokens.shape[1])
    valid = (tokens >= 0) & (tokens < unpadded_vocab_size) & (parents >= 0) & (parents < index) & (chances > 0)
    tokens = jnp.where(index == 0, sequences.last_tokens[:, None], jnp.where(valid, tokens, 0).astype(jnp.int32))
    live = (valid | (index == 0)) & sequences.running[:, None]
    tree = Tree(tokens, jnp.where(valid, parents, 0).astype(jnp.int32), live)
    return tree, jnp.where(live, jnp.where(index == 0, 1, jnp.minimum(chances, 1)), 0)


def models_of(model: Model, drafter: Drafter) -> list[Model]:
    """The models that have a KV cache: the target, and the drafter's if it has one."""
    return [owner for owner in (model, drafter.small_model()) if owner]
