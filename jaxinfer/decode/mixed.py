"""One pass for several prompts' chunks, in which the rows that are decoding gain a token too."""

from dataclasses import replace
from typing import cast

import jax.numpy as jnp
from jax import Array

from jaxinfer.decode.drafter import Drafter
from jaxinfer.decode.loop import LoopState, PrefillChunk, after_prefill, prefill_hook, tokens_to_prefill
from jaxinfer.kv_cache.packed import PackedCache
from jaxinfer.models.decoder import forward_tapped
from jaxinfer.models.layer import Nodes
from jaxinfer.models.model import Model


def mixed_pass(
    model: Model, drafter: Drafter, prompts: LoopState, decoding: LoopState, chunk: int, masks: Array
) -> tuple[LoopState, LoopState]:
    """Runs one forward pass over the prompts' next chunks and the decoding rows' last tokens. Returns both states.

    Both batches have the same pools and the same shared drafter state, and so do the results. The pass has `chunk`
    tokens, and the prompts' pauses must be set so that all tokens fit. `masks` are the grammar masks for the prompts'
    first output tokens.
    """
    counts = tokens_to_prefill(prompts)
    running = decoding.sequences.running
    offsets = jnp.arange(chunk, dtype=jnp.int32)
    live = [offsets < counts[:, None], running[:, None]]
    packed = PackedCache.of([prompts.cache, decoding.cache], live, chunk)
    input_tokens = (
        prompts.sequences.tokens_at(prompts.cache.lengths[:, None] + offsets),
        decoding.sequences.last_tokens[:, None],
    )
    flat_model = decoding_model = model
    if model.adapters:
        adapters_by_row = [cast(Array, state.sequences.settings.adapter_indices) for state in (prompts, decoding)]
        decoding_model = model.with_adapter_indices(adapters_by_row[1])
        indices = [
            jnp.broadcast_to(row_indices, is_live.shape)
            for row_indices, is_live in zip(adapters_by_row, live, strict=True)
        ]
        flat_model = model.with_adapter_indices(packed.flat(indices))
    positions = [
        state.sequences.rope_positions(state.cache.lengths)[:, None] + offsets[: is_live.shape[1]]
        for state, is_live in zip((prompts, decoding), live, strict=True)
    ]
    nodes = Nodes(packed.flat(positions), packed.live[None])
    hooks = prefill_hook(model, prompts, live[0]), prefill_hook(model, decoding, live[1])

    def hook(layer: int, x: Array) -> Array:
        pairs = zip(hooks, packed.groups, strict=True)
        by_group = [group_hook(layer, group.rows_of(x[None])) for group_hook, group in pairs]
        return packed.flat(by_group)[0] if prompts.sequences.interventions else x

    tokens = packed.flat(input_tokens) * packed.live
    hidden, entries, states = forward_tapped(flat_model, tokens, nodes, packed, drafter.taps, hook=hook)
    chunk_results = [
        PrefillChunk(cache, *group.rows_of((hidden, states)))
        for cache, group in zip(packed.commit(model.route, entries), packed.groups, strict=True)
    ]

    prompts = after_prefill(model, drafter, prompts, counts, chunk_results[0], hooks[0], masks)
    stepped = decoding.sequences._replace(steps=decoding.sequences.steps + running, scores_prompt=None)
    decoding = _with_shared_draft(decoding._replace(sequences=stepped), prompts)
    missing = running.astype(jnp.int32)
    decoding = after_prefill(decoding_model, drafter, decoding, missing, chunk_results[1], hooks[1], None)
    return _with_shared_draft(prompts, decoding), decoding


def _with_shared_draft(state: LoopState, newer: LoopState) -> LoopState:
    """Returns `state` with the drafter's shared state and cache pools taken from `newer`."""
    cache = state.draft.cache and replace(state.draft.cache, pools=newer.draft.own_cache.pools)
    return state._replace(draft=state.draft._replace(shared=newer.draft.shared, cache=cache))
