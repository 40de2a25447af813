"""The engine's jitted programs: prefill, the decoding loop, a constrained step's halves, and copies of pages."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.route import Route
from jaxinfer.decode import constrained, loop
from jaxinfer.decode.budget import Costs
from jaxinfer.decode.constrained import Proposed
from jaxinfer.decode.drafter import Drafter, DraftState, models_of
from jaxinfer.decode.mixed import mixed_pass
from jaxinfer.decode.sequences import Status, TopLogprobs
from jaxinfer.engine.batch import MAX_STATES_PER_RUN, MAX_TOKENS_PER_RUN, Batch, RunOutput
from jaxinfer.engine.program_key import ProgramKey
from jaxinfer.engine.request import RowState
from jaxinfer.kv_cache.cache import Cache, CacheLayout, Pools
from jaxinfer.kv_cache.pool import Unit
from jaxinfer.models.hooks import state_width
from jaxinfer.models.model import Model
from jaxinfer.sharding import REPLICATED, Placement

T = TypeVar("T")


class DeviceState(NamedTuple):
    """The KV cache's pools and the drafter's shared state, which stay on the device and are donated to each run."""

    pools: list[Any]  # the target's pools, then a draft model's
    draft: Any  # `DraftState.shared`


# Under jit, each leaf gets a buffer of its own, which can then be donated. For `kind`, see `Drafter`.
@functools.partial(jax.jit, static_argnames=["kind", "pages", "slots"])
def new_device_state(kind: type[Drafter], model: Model, drafter: Drafter, pages: int, slots: int) -> DeviceState:
    def allocate(model: Model, drafter: Drafter) -> DeviceState:
        pools = [owner.cache_layout.allocate(owner.route, pages, slots) for owner in models_of(model, drafter)]
        return DeviceState(pools, kind.new_shared(drafter, model))

    return model.on_each_device(allocate, REPLICATED, outputs=_partition_specs(model, drafter))(drafter)


def jitted_program(key: ProgramKey, model: Model, drafter: Drafter) -> tuple[Any, dict[str, int]]:
    """Returns the function for a key, and its static arguments. Its inputs' shapes settle the rest of the key."""
    if key.kind == "decode":
        return decode_program(model, drafter), {}
    if key.kind in ("prefill", "mixed"):
        return prefill_program if key.kind == "prefill" else mixed_program, {"chunk": key.tokens}
    return propose_program if key.kind == "propose" else verify_program, {}


@functools.partial(jax.jit, static_argnames="chunk", donate_argnames="device_state", keep_unused=True)
def prefill_program(
    model: Model, drafter: Drafter, device_state: DeviceState, batch: Batch, chunk: int
) -> tuple[DeviceState, RunOutput]:
    def work(model: Model, drafter: Drafter, state: loop.LoopState, masks: Array, pictures: Any) -> Any:
        return loop.prefill(model, drafter, state, chunk, masks, pictures), None

    return _run(work, model, drafter, device_state, batch, batch.first_masks, batch.pictures, window=chunk)[:2]


@functools.partial(jax.jit, static_argnames="chunk", donate_argnames="device_state", keep_unused=True)
def mixed_program(
    model: Model, drafter: Drafter, device_state: DeviceState, prompts: Batch, decoding: Batch, chunk: int
) -> tuple[DeviceState, RunOutput, RunOutput]:
    def work(model: Model, drafter: Drafter, state: loop.LoopState, decoding: Batch, masks: Array) -> Any:
        decoding_state = _loop_state(model, drafter, _device_state(state), decoding, window=1)
        state, decoding_state = mixed_pass(model, drafter, state, decoding_state, chunk, masks)
        return state, _output(decoding_state, decoding)

    return _run(work, model, drafter, device_state, prompts, decoding, prompts.first_masks, window=chunk)


@functools.partial(jax.jit, donate_argnames="device_state", keep_unused=True)
def propose_program(
    model: Model, drafter: Drafter, device_state: DeviceState, batch: Batch, *rest: Any
) -> tuple[DeviceState, RunOutput, Proposed]:
    return _run(constrained.propose, model, drafter, device_state, batch, *rest)


@functools.partial(jax.jit, donate_argnames="device_state", keep_unused=True)
def verify_program(
    model: Model, drafter: Drafter, device_state: DeviceState, batch: Batch, *rest: Any
) -> tuple[DeviceState, RunOutput]:
    return _run(constrained.verify, model, drafter, device_state, batch, *rest)[:2]


def decode_program(model: Model, drafter: Drafter) -> Any:
    return loop.jit_loop(_decode, model, drafter, donated="device_state")


def _decode(
    model: Model, drafter: Drafter, device_state: DeviceState, batch: Batch, costs: Costs, steps: Array
) -> tuple[DeviceState, RunOutput]:
    def work(model: Model, drafter: Drafter, state: loop.LoopState, costs: Costs, steps: Array) -> Any:
        return loop.decode(model, drafter, costs, state, steps), None

    return _run(work, model, drafter, device_state, batch, costs, steps)[:2]


def _run(
    work: Callable[..., tuple[loop.LoopState, T]],
    model: Model,
    drafter: Drafter,
    device_state: DeviceState,
    batch: Batch,
    *rest: Any,
    window: int | None = None,
) -> tuple[DeviceState, RunOutput, T]:
    """Calls `work(model, drafter, state, *rest)` on each device. `work` returns the new state and one other result."""
    run_window = window or (MAX_STATES_PER_RUN if batch.read_layers else MAX_TOKENS_PER_RUN)

    def program(
        model: Model, drafter: Drafter, device_state: DeviceState, batch: Batch, rest: Any
    ) -> tuple[DeviceState, RunOutput, T]:
        indices: Any = batch.sequences.settings.adapter_indices
        model = model.with_adapters(batch.adapters).with_adapter_indices(indices)
        state, result = work(model, drafter, _loop_state(model, drafter, device_state, batch, run_window), *rest)
        return _device_state(state), _output(state, batch), result

    state_specs = _partition_specs(model, drafter)
    outputs = state_specs, REPLICATED, REPLICATED
    mapped = model.on_each_device(program, REPLICATED, state_specs, REPLICATED, REPLICATED, outputs=outputs)
    return mapped(drafter, device_state, batch, rest)


def _loop_state(model: Model, drafter: Drafter, device_state: DeviceState, batch: Batch, window: int) -> loop.LoopState:
    """Builds the loop's state from a batch and the device's state. A row may gain at most `window` tokens.

    A row that an earlier run stopped at the end of its pages runs again if it now has more pages.
    """
    given = batch.sequences
    rows = len(given.tokens)
    limits = jnp.minimum(given.limits, given.lengths + window)
    resumes = (given.status == Status.AT_LIMIT.value) & (given.lengths < limits)
    top_shape = rows, window, TopLogprobs.count(model.config.vocab_size)
    hidden_states = {
        layer: jnp.zeros((rows, window, state_width(model.config, layer)), jnp.float32)
        for layer in batch.read_layers or ()
    }
    sequences = given._replace(
        logprobs=jnp.zeros(given.tokens.shape, jnp.float32),
        sources=jnp.zeros(given.tokens.shape, jnp.int8),
        limits=limits,
        status=jnp.where(resumes, Status.RUNNING.value, given.status),
        steps=jnp.zeros(rows, jnp.int32),
        top_logprobs=TopLogprobs(jnp.zeros(top_shape, jnp.int32), jnp.zeros(top_shape, jnp.float32)),
        hidden_states=hidden_states or None,
    )
    tables = (batch.sequences.page_table, batch.slots)
    draft_model = drafter.small_model()
    cache = Cache(model.cache_layout, device_state.pools[0], *tables, batch.cached)
    draft_cache = (
        Cache(draft_model.cache_layout, device_state.pools[1], *tables, batch.draft_cached) if draft_model else None
    )
    draft = DraftState(device_state.draft, batch.row_state.draft, cache=draft_cache)
    return loop.LoopState(sequences, cache, draft, batch.row_state.stats)


def _device_state(state: loop.LoopState) -> DeviceState:
    return DeviceState([cache.pools for cache in (state.cache, state.draft.cache) if cache], state.draft.shared)


def _output(state: loop.LoopState, batch: Batch) -> RunOutput:
    sequences = state.sequences
    first = batch.cached[:, None] + 1  # a run's first token follows the first token that it caches
    assert sequences.top_logprobs
    window = sequences.top_logprobs.tokens.shape[1]
    positions = first + (jnp.arange(window) - first) % window

    def recent(buffer: Array) -> Array:
        return jnp.take_along_axis(buffer, positions, axis=1, mode="clip")

    return RunOutput(
        tokens=sequences.tokens,
        recent=(recent(sequences.tokens), recent(sequences.logprobs), recent(sequences.sources)),
        top_logprobs=sequences.top_logprobs,
        lengths=sequences.lengths,
        status=sequences.status,
        steps=sequences.steps,
        cached=state.cache.lengths,
        draft_cached=(state.draft.cache or state.cache).lengths,
        row_state=RowState(state.draft.rows, state.stats),
        hidden_states=sequences.hidden_states,
    )


def _partition_specs(model: Model, drafter: Drafter) -> DeviceState:
    return DeviceState([owner.placement.sharded for owner in models_of(model, drafter)], REPLICATED)


class CacheSpec(NamedTuple):
    """The route, layout and placement of a model's cache: all that copying a page depends on."""

    route: Route
    layout: CacheLayout
    placement: Placement

    @classmethod
    def of(cls, model: Model) -> "CacheSpec":
        return cls(model.route, model.cache_layout, model.placement)


@functools.partial(jax.jit, static_argnames=["spec", "unit"])
def copy_out(spec: CacheSpec, unit: Unit, pools: Pools, place: Array) -> Pools:
    program = functools.partial(spec.layout.copy_out, spec.route, unit)
    split = spec.placement.sharded
    return spec.placement.shard_map(program, (split, REPLICATED), split)(pools, place)


@functools.partial(jax.jit, static_argnames=["spec", "unit"], donate_argnames="pools")
def copy_in(spec: CacheSpec, unit: Unit, pools: Pools, place: Array, content: Pools) -> Pools:
    program = functools.partial(spec.layout.copy_in, spec.route, unit)
    split = spec.placement.sharded
    return spec.placement.shard_map(program, (split, REPLICATED, split), split)(pools, place, content)
