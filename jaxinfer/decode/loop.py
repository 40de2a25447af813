"""Prefill, and the loop: draft a tree, verify it in one pass, commit the accepted path, and test for the end."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.decode.budget import Budget, Costs, catch_up_chunk
from jaxinfer.decode.drafter import Drafter, DraftState, Seen, as_tree
from jaxinfer.decode.sequences import Sequences, Status
from jaxinfer.decode.stats import SpeculationStats
from jaxinfer.decode.verify import Tree, Verdict, score_prompt, verify
from jaxinfer.kv_cache.cache import Cache
from jaxinfer.models.decoder import Hook, forward_tapped, output_logits
from jaxinfer.models.hooks import LayerHook
from jaxinfer.models.layer import Nodes
from jaxinfer.models.model import Model
from jaxinfer.models.pictures import PictureRows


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
        draft_model = drafter.small_model()
        draft = DraftState(
            drafter.new_shared(model), rows, cache=draft_model.empty_cache(batch, width) if draft_model else None
        )
        return cls(sequences, model.empty_cache(batch, width), draft, stats)


class PrefillChunk(NamedTuple):
    """The cache after a chunk of prefill, and the chunk's hidden states."""

    cache: Cache
    hidden: Array
    states: Array | None  # at the taps


def prefill_chunk(
    model: Model,
    sequences: Sequences,
    cache: Cache,
    counts: Array,
    chunk: int,
    taps: tuple[int, ...] = (),
    pictures: PictureRows | None = None,
    first_positions: Array | None = None,
    hook: Hook | None = None,
) -> PrefillChunk:
    """Caches each row's next `counts` tokens, but at most `chunk`. By default, a token's position is its index."""
    offsets = jnp.arange(chunk, dtype=jnp.int32)
    live = offsets < counts[:, None]
    tokens = jnp.where(live, sequences.tokens_at(cache.lengths[:, None] + offsets), 0)
    nodes = Nodes.chain(cache.lengths if first_positions is None else first_positions, live)
    hidden, entries, states = forward_tapped(model, tokens, nodes, cache, taps, pictures, hook)
    return PrefillChunk(cache.commit(model.route, entries, live), hidden, states)


def prefill(
    model: Model,
    drafter: Drafter,
    state: LoopState,
    chunk: int,
    masks: Array | None = None,
    pictures: PictureRows | None = None,
) -> LoopState:
    """Caches up to `chunk` more tokens of each row. A row whose prompt this completes gains its first token."""
    counts = tokens_to_prefill(state)
    positions = state.sequences.rope_positions(state.cache.lengths)
    hook = prefill_hook(model, state, jnp.arange(chunk) < counts[:, None])
    computed = prefill_chunk(
        model, state.sequences, state.cache, counts, chunk, drafter.taps, pictures, positions, hook
    )
    return after_prefill(model, drafter, state, counts, computed, hook, masks)


def prefill_hook(model: Model, state: LoopState, live: Array) -> LayerHook:
    positions = state.cache.lengths[:, None] + jnp.arange(live.shape[1], dtype=jnp.int32)
    return LayerHook(model, state.sequences.interventions, positions, live)


def tokens_to_prefill(state: LoopState) -> Array:
    """Counts each row's uncached tokens, up to its pause. Once there is output, the last token is left to decoding."""
    sequences = state.sequences
    missing = jnp.where(sequences.running, sequences.lengths - state.cache.lengths, 0)
    missing = jnp.where(sequences.lengths > sequences.prompt_lengths, jnp.maximum(missing - 1, 0), missing)
    return sequences.before_pause(state.cache.lengths, missing)


def after_prefill(
    model: Model,
    drafter: Drafter,
    state: LoopState,
    missing: Array,
    computed: PrefillChunk,
    hook: LayerHook,
    masks: Array | None,
) -> LoopState:
    """Scores what was computed, gives a token to each row that is now cached whole, and tells the drafter."""
    cache, hidden, states = computed
    drafter = drafter.borrowing(model)
    sequences = score_prompt(model, state.sequences, hidden, state.cache.lengths, missing)
    chunk = hidden.shape[1]
    positions = state.cache.lengths[:, None] + jnp.arange(chunk)
    is_cached = positions < cache.lengths[:, None]
    sequences = sequences.with_hidden_states(hook, positions, is_cached)
    has_failed = hook.failed.any(axis=1)
    sequences = sequences._replace(status=jnp.where(has_failed, Status.BAD_INTERVENTION.value, sequences.status))
    is_complete = (missing > 0) & (cache.lengths == sequences.lengths) & ~has_failed
    root = Tree.root(sequences.last_tokens)._replace(live=is_complete[:, None])
    last_hidden = jnp.take_along_axis(hidden, jnp.clip(missing - 1, 0, chunk - 1)[:, None, None], axis=1)
    logits = output_logits(model, last_hidden, root.live)
    sequences, _ = verify(model, sequences, root, root.ancestry(), logits, masks)

    draft = drafter.prefill(state.draft, sequences, chunk)
    if states is not None:
        seen = Seen(states, is_cached, sequences.tokens_at(positions + 1))
        draft = drafter.absorb(draft, seen)
    return LoopState(sequences, cache, draft, state.stats)


class Draft(NamedTuple):
    """A step's tree, with what verifying and the statistics need to know of it. Arrays are [batch, nodes]."""

    tree: Tree
    chances: Array
    sources: Array  # indices into `Drafter.sources`
    seconds: Array  # a scalar


def budget_for(model: Model, costs: Costs, state: LoopState) -> Budget:
    speculative = state.sequences.settings.speculative
    stats = state.stats
    trust = stats.trust if speculative is None else stats.trust * speculative
    budget = Budget.of(costs, state.sequences.running, stats.speedup, trust)
    return budget._replace(loops_wait_for_host=model.route.traits.branches_wait_for_host)


def draft_tree(
    model: Model, drafter: Drafter, budget: Budget, sequences: Sequences, state: LoopState
) -> tuple[Draft, DraftState, Array]:
    """Has the drafter propose a tree, and makes it valid. Also returns whether the draft model must catch up."""
    proposal, draft_state = drafter.propose(state.draft._replace(target_cache=state.cache), sequences, budget)
    tree, chances = as_tree(proposal, sequences, budget.nodes, model.unpadded_vocab_size)
    sources = jnp.broadcast_to(proposal.sources, jnp.shape(proposal.tokens))[:, : budget.nodes]
    draft = Draft(
        tree, chances, jnp.clip(sources, 0, len(drafter.sources) - 1), jnp.asarray(proposal.seconds, "float32")
    )
    return draft, draft_state._replace(target_cache=None), jnp.asarray(proposal.lags, bool)


def verify_and_commit(
    model: Model,
    drafter: Drafter,
    costs: Costs,
    state: LoopState,
    draft: Draft,
    observe: Callable[[Verdict], DraftState],
    masks: Array | None = None,
) -> LoopState:
    """Runs the target on the tree's live nodes, and keeps the accepted path. `observe` tells the drafter."""
    sequences, cache, _, stats = state
    tree = draft.tree
    ancestry = tree.ancestry()
    depths = ancestry.sum(axis=-1, dtype=jnp.int32) - 1
    nodes = Nodes.tree(sequences.rope_positions(cache.lengths), depths, ancestry)
    positions = sequences.lengths[:, None] + depths - 1
    hook = LayerHook(model, sequences.interventions, positions, tree.live)
    hidden, entries, states = forward_tapped(model, tree.tokens, nodes, cache, drafter.taps, hook=hook)
    logits = output_logits(model, hidden, tree.live)

    with jax.named_scope("verify"):
        new_sequences, verdict = verify(model, sequences, tree, ancestry, logits, masks, hook.failed)
    with jax.named_scope("commit"):
        draft_state = observe(verdict)._replace(step=None)
        new_sequences = new_sequences.with_hidden_states(hook, positions, verdict.path)
        new_sequences = new_sequences.with_sources(positions, draft.sources, verdict.path & (depths > 0))
        return LoopState(
            new_sequences._replace(steps=sequences.steps + sequences.running),
            cache.commit(model.route, entries, verdict.path),
            draft_state if states is None else drafter.absorb(draft_state, Seen(states, verdict.path, verdict.choices)),
            stats.record(tree, depths, draft.chances, verdict, costs, draft.seconds),
        )


def step(model: Model, drafter: Drafter, costs: Costs, state: LoopState) -> tuple[LoopState, Array]:
    """Drafts, verifies and commits once. Also returns whether the draft model must catch up."""
    drafter = drafter.borrowing(model)
    with jax.named_scope("draft"):
        budget = budget_for(model, costs, state)
        draft, draft_state, lags = draft_tree(model, drafter, budget, state.sequences, state)
        tree = draft.tree._replace(live=budget.select(budget.path_chances(draft.chances, draft.tree.ancestry())))
    observe = functools.partial(drafter.observe, draft_state, state.sequences, tree)
    return verify_and_commit(model, drafter, costs, state, draft._replace(tree=tree), observe), lags


def decode(model: Model, drafter: Drafter, costs: Costs, state: LoopState, max_steps: Array | int) -> LoopState:
    """Steps until every row has ended, or `max_steps` times."""

    def unfinished(carry: _Carry) -> Array:
        return (carry.taken < max_steps) & carry.state.sequences.running.any()

    def advance(carry: _Carry) -> _Carry:
        return _Carry(carry.taken + 1, *step(model, drafter, costs, carry.state))

    def advance_and_catch_up(carry: _Carry) -> _Carry:
        taken, state, lags = jax.lax.while_loop(lambda carry: unfinished(carry) & ~carry.lags, advance, carry)
        return _Carry(taken, state._replace(draft=catch_up_draft_model(drafter, state, lags)), jnp.bool(False))

    start = _Carry(jnp.int32(0), state, jnp.bool(False))
    body = advance_and_catch_up if catches_up_between_steps(model, drafter) else advance
    return jax.lax.while_loop(unfinished, body, start).state


class _Carry(NamedTuple):
    taken: Array
    state: LoopState
    lags: Array


def catches_up_between_steps(model: Model, drafter: Drafter) -> bool:
    """Whether a lagging draft model catches up between steps, rather than in `propose`; see `Proposal.lags`."""
    return model.route.traits.branches_wait_for_host and drafter.small_model() is not None and not drafter.taps


def catch_up_draft_model(drafter: Drafter, state: LoopState, wanted: Array) -> DraftState:
    """If `wanted`, prefills the draft model until its cache is as long as the target's."""
    sequences = state.sequences
    chunk = catch_up_chunk(len(state.sequences.lengths))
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
    return jax.jit(program, donate_argnames=donated, keep_unused=True, compiler_options=dict(options) or None)
