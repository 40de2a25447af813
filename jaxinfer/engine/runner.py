"""Runs requests on the device. It owns the state that stays there, and pads each batch to one of a few shapes."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.cache.paged import PagedCache, pages_for
from jaxinfer.decode import loop
from jaxinfer.decode.costs import MAX_NODES, Costs, tree_nodes
from jaxinfer.decode.drafter import Drafter, DraftState
from jaxinfer.decode.ledger import Ledger
from jaxinfer.decode.sequences import Penalties, Sequences, Status
from jaxinfer.draft.none import NoDrafter
from jaxinfer.engine.allowance import Allowance
from jaxinfer.engine.request import Notes, Request, Token
from jaxinfer.engine.timing import measured_costs, measured_plain_step
from jaxinfer.models.decoder import Model
from jaxinfer.ops.attention import Stored
from jaxinfer.ops.sampling import SamplingRule

MAX_STEPS_PER_RUN = 32
_MAX_TOKENS_PER_RUN = MAX_NODES * MAX_STEPS_PER_RUN
_SMALLEST_WIDTH = 8192


class Resident(NamedTuple):
    """What stays on the device between runs. Each run takes it over, and hands it back."""

    pool: Stored
    draft: Any  # `DraftState.shared`


class Batch(NamedTuple):
    """What travels between the host and the device at each run."""

    sequences: Sequences
    cached: Array
    notes: Notes


class _Plan(NamedTuple):
    """How batches of one size are run."""

    costs: Costs
    allowance: Allowance | None  # if the route needs one


def _join(resident: Resident, batch: Batch) -> loop.State:
    cache = PagedCache(resident.pool, batch.sequences.page_table, batch.cached)
    return loop.State(batch.sequences, cache, DraftState(resident.draft, batch.notes.draft), batch.notes.ledger)


def _split(state: loop.State) -> tuple[Resident, Batch]:
    notes = Notes(state.draft.rows, state.ledger)
    return Resident(state.cache.pool, state.draft.shared), Batch(state.sequences, state.cache.lengths, notes)


@functools.partial(jax.jit, static_argnames="chunk", donate_argnames="resident")
def run_prefill(model: Model, drafter: Drafter, resident: Resident, batch: Batch, chunk: int) -> tuple[Resident, Batch]:
    return _split(loop.prefill(model, drafter, _join(resident, batch), chunk))


@functools.partial(jax.jit, donate_argnames="resident")
def run_decode(
    model: Model, drafter: Drafter, resident: Resident, batch: Batch, costs: Costs, steps: Array
) -> tuple[Resident, Batch]:
    return _split(loop.decode(model, drafter, costs, _join(resident, batch), steps))


class Runner:
    def __init__(self, model: Model, drafter: Drafter, pages: int, context_length: int) -> None:
        self.model, self.drafter = model, drafter
        self._pages, self._context_length = pages, context_length
        self._resident = self._allocate()
        self._blank_notes = Notes(jax.device_get(jax.tree.map(jnp.asarray, drafter.new_row())), Ledger.new_row())
        self._plans: dict[int, _Plan] = {}

    def prefill(self, request: Request) -> None:
        """Takes in the next chunk of the request's prompt."""
        if request.cached == 0:
            request.notes = request.notes._replace(draft=self._blank_notes.draft)
        chunks, missing = self.model.route.prefill_chunks, len(request.tokens) - request.cached
        self._prefill([request], next((size for size in chunks if size >= missing), chunks[-1]))

    def decode(self, requests: Sequence[Request], steps: int) -> None:
        rows = _bucket(len(requests))
        costs, allowance = self._plan(rows)
        if allowance is None:
            self._decode(requests, rows, costs, steps)
            return
        before = _progress(requests)
        costs = costs if allowance.may_draft else Costs.plain(rows, allowance.plain_step_s)
        self._decode(requests, rows, costs, steps)
        allowance.book(*_progress(requests) - before)

    def warm_up(self, batch: int) -> None:
        """Compiles for up to `batch` requests at once, by running batches of padding."""
        for chunk in self.model.route.prefill_chunks:
            self._prefill([], chunk)
        for rows in sorted({_bucket(count) for count in range(1, batch + 1)}):
            costs, allowance = self._plan(rows)
            for one in (costs, Costs.plain(rows)) if allowance else (costs,):
                self._decode([], rows, one, 0)

    def recover(self) -> None:
        """Replaces the state that an interrupted run was given and never handed back."""
        for leaf in jax.tree.leaves(self._resident):
            leaf.delete()
        self._resident = self._allocate()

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
        # Under jit, each leaf gets a buffer of its own, which a run can then take over.
        shared = jax.jit(lambda drafter, model: drafter.new_shared(model, self._pages))(self.drafter, self.model)
        return Resident(self.model.pool_layout.allocate(self._pages), shared)

    def _prefill(self, requests: Sequence[Request], chunk: int) -> None:
        self._resident, batch = run_prefill(self.model, self.drafter, self._resident, self._pack(requests, 1), chunk)
        self._unpack(requests, batch)

    def _decode(self, requests: Sequence[Request], rows: int, costs: Costs, steps: int) -> None:
        batch = self._pack(requests, rows)
        self._resident, batch = run_decode(self.model, self.drafter, self._resident, batch, costs, np.int32(steps))
        self._unpack(requests, batch)

    def _pack(self, requests: Sequence[Request], rows: int) -> Batch:
        reach = max((min(one.limit, len(one.tokens) + _MAX_TOKENS_PER_RUN) for one in requests), default=1)
        width = min(self._context_length, max(_SMALLEST_WIDTH, _bucket(reach)))

        # NumPy arrays stand in for JAX's, hence Any: the jitted call moves them all to the device at once.
        def zeros(*shape: int, dtype: type = np.int32) -> Any:
            return np.zeros((rows, *shape), dtype)

        def column(value: Callable[[Request], float], dtype: type = np.int32, padding: float = 0) -> Any:
            return np.array([value(one) for one in requests] + [padding] * (rows - len(requests)), dtype)

        def param(name: str, dtype: type = np.float32, padding: float = 0) -> Any:
            return column(lambda one: getattr(one.params, name), dtype, padding)

        tokens, page_table, seeds = zeros(width), zeros(pages_for(width)), zeros(2, dtype=np.uint32)
        for row, request in enumerate(requests):
            pages = request.pages[: page_table.shape[1]]
            tokens[row, : len(request.tokens)], page_table[row, : len(pages)] = request.tokens, pages
            seeds[row] = divmod(request.seed, 1 << 32)

        sequences = Sequences(
            tokens=tokens,
            logprobs=zeros(width, dtype=np.float32),
            sources=zeros(width, dtype=np.int8),
            page_table=page_table,
            lengths=column(lambda one: len(one.tokens), padding=1),
            prompt_lengths=column(lambda one: one.prompt_length),
            limits=column(lambda one: one.limit),
            status=column(lambda _: Status.RUNNING, padding=Status.AT_LIMIT),
            steps=zeros(),
            rule=SamplingRule(param("temperature"), param("top_k", np.int32), param("top_p"), param("min_p"), seeds),
            penalties=Penalties(
                param("repetition_penalty", padding=1), param("frequency_penalty"), param("presence_penalty")
            ),
        )
        notes = [one.notes for one in requests] + [self._blank_notes] * (rows - len(requests))
        return Batch(sequences, column(lambda one: one.cached), jax.tree.map(lambda *row: np.stack(row), *notes))

    def _unpack(self, requests: Sequence[Request], batch: Batch) -> None:
        batch, names = jax.device_get(batch), ("target", *self.drafter.sources)
        for row, request in enumerate(requests):
            sequence, cached, request.notes = jax.tree.map(operator.itemgetter(row), batch)
            new = slice(len(request.tokens), sequence.lengths)
            sources = (names[source] for source in sequence.sources[new])
            tokens = list(map(Token, sequence.tokens[new].tolist(), sequence.logprobs[new].tolist(), sources))
            request.cached = int(cached)
            request.extend(tokens, int(sequence.steps), Status(sequence.status))


def _progress(requests: Sequence[Request]) -> np.ndarray:
    """The average request's tokens, and its seconds of decoding."""
    each = [(len(one.tokens), float(one.notes.ledger.draft_s + one.notes.ledger.verify_s)) for one in requests]
    return np.mean(each, axis=0)


def _bucket(count: int) -> int:
    return 1 << (count - 1).bit_length()
