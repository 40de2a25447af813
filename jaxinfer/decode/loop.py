"""Prefill, and the loop: draft a tree, verify it in one pass, commit the accepted path, and test for the end."""

from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.cache.paged import PagedCache
from jaxinfer.decode.sequences import Sequences
from jaxinfer.decode.tree import Tree
from jaxinfer.decode.verify import Verdict, verify
from jaxinfer.models.decoder import Model, forward, output_logits


class Drafter(Protocol):
    """A pytree that guesses. It decides how fast tokens come, and never which."""

    def propose(self, sequences: Sequences) -> Tree:
        """A tree rooted at each row's last token."""

    def observe(self, sequences: Sequences, tree: Tree, verdict: Verdict) -> Self:
        """Learns from the target. `sequences` is as `propose` saw it."""


class State(NamedTuple):
    """Once a row's prompt is in, the cache holds all of its tokens but the last."""

    sequences: Sequences
    cache: PagedCache
    drafter: Drafter


def prefill(model: Model, sequences: Sequences, cache: PagedCache, chunk: int) -> tuple[Sequences, PagedCache]:
    """Caches up to `chunk` more tokens of each row. A row whose prompt this completes gains its first token."""
    missing = jnp.where(sequences.running, sequences.lengths - cache.lengths, 0)
    missing = jnp.where(sequences.lengths > sequences.prompt_lengths, jnp.maximum(missing - 1, 0), missing)
    offsets = jnp.arange(chunk, dtype=jnp.int32)
    live = offsets < missing[:, None]
    tokens = jnp.where(live, sequences.tokens_at(cache.lengths[:, None] + offsets), 0)
    hidden, entries = forward(model, tokens, jnp.tri(chunk, dtype=bool) & live[..., None], cache)
    cache = cache.commit(model.route, entries, live)

    root = Tree.root(sequences.last_tokens)._replace(live=(live[:, 0] & (cache.lengths == sequences.lengths))[:, None])
    last_hidden = jnp.take_along_axis(hidden, jnp.clip(missing - 1, 0, chunk - 1)[:, None, None], axis=1)
    sequences, _ = verify(model, sequences, root, root.ancestry(), output_logits(model, last_hidden, root.live))
    return sequences, cache


def step(model: Model, state: State) -> State:
    sequences, cache, drafter = state
    with jax.named_scope("draft"):
        tree = drafter.propose(sequences)
        tree = tree._replace(live=tree.live & sequences.running[:, None])
        ancestry = tree.ancestry()

    hidden, entries = forward(model, tree.tokens, ancestry, cache)
    logits = output_logits(model, hidden, tree.live)

    with jax.named_scope("verify"):
        extended, verdict = verify(model, sequences, tree, ancestry, logits)
        extended = extended._replace(steps=sequences.steps + sequences.running)
    with jax.named_scope("commit"):
        return State(
            extended, cache.commit(model.route, entries, verdict.path), drafter.observe(sequences, tree, verdict)
        )


def decode(model: Model, state: State, max_steps: Array | int) -> State:
    """Steps until every row has ended, or `max_steps` times."""

    def unfinished(carry: tuple[Array, State]) -> Array:
        taken, state = carry
        return (taken < max_steps) & state.sequences.running.any()

    return jax.lax.while_loop(unfinished, lambda carry: (carry[0] + 1, step(model, carry[1])), (jnp.int32(0), state))[1]
