"""Runs requests on the device, and owns the state that stays there."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.cache.paged import PagedCache
from jaxinfer.decode import loop
from jaxinfer.decode.costs import Costs, tree_nodes
from jaxinfer.decode.drafter import Drafter, DraftState
from jaxinfer.decode.ledger import Ledger
from jaxinfer.draft.none import NoDrafter
from jaxinfer.engine.allowance import Allowance
from jaxinfer.engine.batch import MAX_TOKENS_PER_RUN, Batch, Shape, pack, rows_for, run_limit, unpack, widths_up_to
from jaxinfer.engine.request import Notes, Request
from jaxinfer.engine.timing import measured_costs, measured_plain_step
from jaxinfer.models.decoder import Model
from jaxinfer.ops.attention import Stored


class Resident(NamedTuple):
    """What stays on the device between runs. Each run takes it over, and hands it back."""

    pools: list[Stored]  # the target's, then a draft model's
    draft: Any  # `DraftState.shared`


class _Plan(NamedTuple):
    """How batches of one size are run."""

    costs: Costs
    allowance: Allowance | None  # if the route needs one


def _join(resident: Resident, batch: Batch) -> loop.State:
    (pool, *draft_pool), page_table = resident.pools, batch.sequences.page_table
    draft_cache = PagedCache(draft_pool[0], page_table, batch.draft_cached) if draft_pool else None
    draft = DraftState(resident.draft, batch.notes.draft, cache=draft_cache)
    return loop.State(batch.sequences, PagedCache(pool, page_table, batch.cached), draft, batch.notes.ledger)


def _split(state: loop.State) -> tuple[Resident, Batch]:
    caches = [cache for cache in (state.cache, state.draft.cache) if cache]
    batch = Batch(state.sequences, caches[0].lengths, caches[-1].lengths, Notes(state.draft.rows, state.ledger))
    return Resident([cache.pool for cache in caches], state.draft.shared), batch


@functools.partial(jax.jit, static_argnames="chunk", donate_argnames="resident")
def run_prefill(model: Model, drafter: Drafter, resident: Resident, batch: Batch, chunk: int) -> tuple[Resident, Batch]:
    return _split(loop.prefill(model, drafter, _join(resident, batch), chunk))


@functools.partial(jax.jit, donate_argnames="resident")
def run_decode(
    model: Model, drafter: Drafter, resident: Resident, batch: Batch, costs: Costs, steps: Array
) -> tuple[Resident, Batch]:
    return _split(loop.decode(model, drafter, costs, _join(resident, batch), steps))


# Under jit, each leaf gets a buffer of its own, which a run can then take over. For `kind`, see `Drafter`.
_new_shared = jax.jit(lambda kind, drafter, model: kind.new_shared(drafter, model), static_argnums=0)


class Runner:
    def __init__(self, model: Model, drafter: Drafter, pages: int, context_length: int) -> None:
        self.model, self.drafter = model, drafter
        self.models = [one for one in (model, drafter.small_model()) if one]  # each has a pool
        self.pages, self._context_length = pages, context_length
        self.chunks = model.route.prefill_chunks
        self.resident = self._allocate()
        self._blank_notes = Notes(jax.device_get(jax.tree.map(jnp.asarray, drafter.new_row())), Ledger.new_row())
        self._plans: dict[int, _Plan] = {}

    def prefill(self, request: Request, tokens: int) -> None:
        """Takes in the next chunk of the request: the smallest that holds that many tokens, or else the largest."""
        self._prefill([request], next((size for size in self.chunks if size >= tokens), self.chunks[-1]))

    def decode(self, requests: Sequence[Request], steps: int) -> None:
        rows = rows_for(len(requests))
        costs, allowance = self._plan(rows)
        if allowance is None:
            self._decode(requests, rows, costs, steps)
        elif not any(one.params.speculative for one in requests):
            self._decode(requests, rows, Costs.plain(rows, allowance.plain_step_s), steps)
        else:
            before = _progress(requests)
            costs = costs if allowance.may_draft else Costs.plain(rows, allowance.plain_step_s)
            self._decode(requests, rows, costs, steps)
            allowance.book(*_progress(requests) - before)

    def warm_up(self, batch: int, tokens: int) -> None:
        """Compiles for up to `batch` requests at once, of up to that many tokens, by running batches of padding."""
        for width in widths_up_to(tokens, self._context_length):
            for chunk in self.chunks:
                self._prefill([], chunk, width)
            for rows in sorted({rows_for(count) for count in range(1, batch + 1)}):
                costs, allowance = self._plan(rows)
                for one in (costs, Costs.plain(rows)) if allowance else (costs,):
                    self._decode([], rows, one, 0, width)

    def recover(self) -> None:
        """Replaces the state that an interrupted run was given and never handed back."""
        for leaf in jax.tree.leaves(self.resident):
            leaf.delete()
        self.resident = self._allocate()

    def _plan(self, rows: int) -> _Plan:
        """Measured on first use, unless there is no tree to size."""
        if rows not in self._plans:
            if isinstance(self.drafter, NoDrafter) or tree_nodes(rows) == 1:
                self._plans[rows] = _Plan(Costs.plain(rows), None)
            else:
                costs = measured_costs(self.model, self.drafter.small_model(), rows)
                flat = not self.model.route.skips_dead_rows
                self._plans[rows] = _Plan(costs, Allowance(measured_plain_step(self.model, rows)) if flat else None)
        return self._plans[rows]

    def _allocate(self) -> Resident:
        pools = [one.pool_layout.allocate(self.pages) for one in self.models]
        return Resident(pools, _new_shared(type(self.drafter), self.drafter, self.model))

    def _prefill(self, requests: Sequence[Request], chunk: int, width: int = 1) -> None:
        batch = self._pack(requests, 1, chunk, width)
        self.resident, batch = run_prefill(self.model, self.drafter, self.resident, batch, chunk)
        unpack(requests, batch, ("target", *self.drafter.sources))

    def _decode(self, requests: Sequence[Request], rows: int, costs: Costs, steps: int, width: int = 1) -> None:
        batch = self._pack(requests, rows, MAX_TOKENS_PER_RUN, width)
        self.resident, batch = run_decode(self.model, self.drafter, self.resident, batch, costs, np.int32(steps))
        unpack(requests, batch, ("target", *self.drafter.sources))

    def _pack(self, requests: Sequence[Request], rows: int, window: int, width: int) -> Batch:
        width = widths_up_to(max(map(run_limit, requests), default=width), self._context_length)[-1]
        return pack(requests, Shape(rows, width, window, self.model.config.vocab_size), self._blank_notes)


def _progress(requests: Sequence[Request]) -> np.ndarray:
    """The average request's tokens, and its seconds of decoding."""
    each = [(len(one.tokens), float(one.notes.ledger.draft_s + one.notes.ledger.verify_s)) for one in requests]
    return np.mean(each, axis=0)
