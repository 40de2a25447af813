"""Prefill, and the loop: draft a tree, verify it in one pass, commit the accepted path, and test for the end."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.decode.budget import Budget, Costs, catch_up_chunk
from jaxinfer.decode.drafter import Drafter, DraftState, Seen, as_tree
from jaxinfer.decode.sequences import Sequences
from jaxinfer.decode.stats import SpeculationStats
from jaxinfer.decode.verify import Tree, score_prompt, verify
from jaxinfer.kv_cache.cache import Cache
from jaxinfer.models.decoder import forward_tapped, output_logits
from jaxinfer.models.model import Model


class LoopState(NamedTuple):
    """All that the decoding loop carries. After prefill, the cache holds all of a row's tokens but the last."""

    sequences: Sequences
    cache: Cache
    draft: DraftState
    stats: SpeculationStats

    @classmethod
    def alone(cls, model: Model, drafter: Drafter, sequences: Sequences) -> "LoopState":
        """A fresh state for a batch with its own cache, outside the engine. Its page table counts from 0."""
        batch, width = sequences.tokens.shape
        one_row = drafter.new_row(), SpeculationStats.new_row()
        rows, stats = jax.tree.map(lambda row: jnp.stack([row] * batch), one_row)
        small = drafter.small_model()
        draft = DraftState(drafter.new_shared(model), rows, cache=small.empty_cache(batch, width) if small else None)
        return cls(sequences, model.empty_cache(batch, width), draft, stats)


class PrefillChunk(NamedTuple):
    """The cache after a chunk of prefill, and the chunk's hidden states."""

    cache: Cache
    hidden: Array
    states: Array | None  # at the taps


def prefill_chunk(
    model: Model, sequences: Sequences, cache: Cache, counts: Array, chunk: int, taps: tuple[int, ...] = ()
) -> PrefillChunk:
    """Caches each row's next `counts` tokens, but at most `chunk`."""
    offsets = jnp.arange(chunk, dtype=jnp.int32)
    live = offsets < counts[:, None]
    tokens = jnp.where(live, sequences.tokens_at(cache.lengths[:, None] + offsets), 0)
    hidden, entries, states = forward_tapped(model, tokens, jnp.tri(chunk, dtype=bool) & live[..., None], cache, taps)
    return PrefillChunk(cache.commit(model.route, entries, live), hidden, states)


def prefill(model: Model, drafter: Drafter, state: LoopState, chunk: int) -> LoopState:
    """Caches up to `chunk` more tokens of each row. A row whose prompt this completes gains its first token."""
    sequences, drafter = state.sequences, drafter.borrowing(model)
    missing = jnp.where(sequences.running, sequences.lengths - state.cache.lengths, 0)
    missing = jnp.where(sequences.lengths > sequences.prompt_lengths, jnp.maximum(missing - 1, 0), missing)
    missing = sequences.before_pause(state.cache.lengths, missing)
    cache, hidden, states = prefill_chunk(model, sequences, state.cache, missing, chunk, drafter.taps)
    sequences = score_prompt(model, sequences, hidden, state.cache.lengths, missing)

    complete = (missing > 0) & (cache.lengths == sequences.lengths)
    root = Tree.root(sequences.last_tokens)._replace(live=complete[:, None])
    last_hidden = jnp.take_along_axis(hidden, jnp.clip(missing - 1, 0, chunk - 1)[:, None, None], axis=1)
    sequences, _ = verify(model, sequences, root, root.ancestry(), output_logits(model, last_hidden, root.live))

    draft, positions = drafter.prefill(state.draft, sequences, chunk), state.cache.lengths[:, None] + jnp.arange(chunk)
    if states is not None:
        seen = Seen(states, positions < cache.lengths[:, None], sequences.tokens_at(positions + 1))
        draft = drafter.absorb(draft, seen)
    return LoopState(sequences, cache, draft, state.stats)


def step(model: Model, drafter: Drafter, costs: Costs, state: LoopState) -> tuple[LoopState, Array]:
    """Drafts, verifies and commits once. Also returns whether the draft model must catch up."""
    (sequences, cache, draft, stats), drafter = state, drafter.borrowing(model)
    with jax.named_scope("draft"):
        speculative = sequences.settings.speculative
        trust = stats.trust if speculative is None else stats.trust * speculative
        budget = Budget.of(costs, sequences.running, stats.speedup, trust)
        proposal, draft = drafter.propose(draft, sequences, budget)
        tree, chances = as_tree(proposal, sequences, budget.nodes, model.token_count)
        ancestry = tree.ancestry()
        tree = tree._replace(live=budget.select(budget.path_chances(chances, ancestry)))
        ancestry &= tree.live[..., None]

    hidden, entries, states = forward_tapped(model, tree.tokens, ancestry, cache, drafter.taps)
    logits = output_logits(model, hidden, tree.live)

    with jax.named_scope("verify"):
        extended, verdict = verify(model, sequences, tree, ancestry, logits)
    with jax.named_scope("commit"):
        draft = drafter.observe(draft, sequences, tree, verdict)._replace(step=None)
        depths = ancestry.sum(axis=-1) - 1
        sources = jnp.broadcast_to(proposal.sources, jnp.shape(proposal.tokens))[:, : budget.nodes]
        sources = jnp.clip(sources, 0, len(drafter.sources) - 1)
        state = LoopState(
            extended.with_sources(
                sequences.lengths[:, None] + depths - 1, sources, verdict.path & (depths > 0)
            )._replace(steps=sequences.steps + sequences.running),
            cache.commit(model.route, entries, verdict.path),
            draft if states is None else drafter.absorb(draft, Seen(states, verdict.path, verdict.choices)),
            stats.record(tree, depths, chances, verdict, costs, proposal.seconds),
        )
    return state, jnp.asarray(proposal.lags, bool)


def decode(model: Model, drafter: Drafter, costs: Costs, state: LoopState, max_steps: Array | int) -> LoopState:
    """Steps until every row has ended, or `max_steps` times."""

    def unfinished(carry: _Carry) -> Array:
        return (carry.taken < max_steps) & carry.state.sequences.running.any()

    def advance(carry: _Carry) -> _Carry:
        return _Carry(carry.taken + 1, *step(model, drafter, costs, carry.state))

    def advance_and_catch_up(carry: _Carry) -> _Carry:
        taken, state, lags = jax.lax.while_loop(lambda carry: unfinished(carry) & ~carry.lags, advance, carry)
        return _Carry(taken, state._replace(draft=_caught_up(drafter, state, lags)), jnp.bool(False))

    may_lag = state.sequences.plan and drafter.small_model() and not drafter.taps
    start = _Carry(jnp.int32(0), state, jnp.bool(False))
    return jax.lax.while_loop(unfinished, advance_and_catch_up if may_lag else advance, start).state


class _Carry(NamedTuple):
    taken: Array
    state: LoopState
    lags: Array


def _caught_up(drafter: Drafter, state: LoopState, wanted: Array) -> DraftState:
    sequences, chunk = state.sequences, catch_up_chunk(len(state.sequences.lengths))
    lag = jnp.max(state.cache.lengths - state.draft.own_cache.lengths, where=wanted & sequences.running, initial=0)
    chunks = -(-lag // chunk)
    return jax.lax.fori_loop(0, chunks, lambda _, draft: drafter.prefill(draft, sequences, chunk), state.draft)


def loop_key(model: Model, drafter: Drafter) -> object:
    """The key under which tuning keeps this loop's compiler options."""
    return model.config, model.placement.shards, tuple(drafter.sources)


def jit_loop(program: Callable[..., Any], model: Model, drafter: Drafter, donated: str) -> Any:
    """Jits a program around `decode`, as the model's route wants it compiled."""
    return _jit(program, donated, model.route.loop_options(loop_key(model, drafter)))


@functools.cache
def _jit(program: Callable[..., Any], donated: str, options: tuple[tuple[str, Any], ...]) -> Any:
    return jax.jit(program, donate_argnames=donated, compiler_options=dict(options) or None)
