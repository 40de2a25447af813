"""Runs requests on the device. It owns the pool and the drafter, and pads each batch to one of a few shapes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxinfer.cache.paged import PagedCache, pages_for
from jaxinfer.decode import loop
from jaxinfer.decode.sequences import Penalties, Sequences, Status
from jaxinfer.draft import make_drafter
from jaxinfer.engine.request import Request
from jaxinfer.models.decoder import Model
from jaxinfer.ops.sampling import SamplingRule

MAX_STEPS_PER_RUN = 32
_MAX_TOKENS_PER_RUN = 64 * MAX_STEPS_PER_RUN  # no tree is deeper than 64
_SMALLEST_WIDTH = 8192


@functools.partial(jax.jit, static_argnames="chunk", donate_argnames="pool")
def run_prefill(
    model: Model, sequences: Sequences, pool: Array, page_table: Array, cached: Array, chunk: int
) -> tuple[Sequences, PagedCache]:
    return loop.prefill(model, sequences, PagedCache(pool, page_table, cached), chunk)


@functools.partial(jax.jit, donate_argnames=["pool", "drafter"])
def run_decode(
    model: Model,
    sequences: Sequences,
    pool: Array,
    page_table: Array,
    cached: Array,
    drafter: loop.Drafter,
    steps: Array,
) -> loop.State:
    return loop.decode(model, loop.State(sequences, PagedCache(pool, page_table, cached), drafter), steps)


class Runner:
    def __init__(self, model: Model, draft: str, pages: int, context_length: int) -> None:
        self.model = model
        self._draft, self._pages, self._context_length = draft, pages, context_length
        self._pool = model.pool_layout.allocate(pages)
        self._drafter = make_drafter(draft, model)

    def prefill(self, request: Request) -> None:
        """Takes in the next chunk of the request's prompt."""
        chunks, missing = self.model.route.prefill_chunks, len(request.tokens) - request.cached
        self._prefill([request], next((size for size in chunks if size >= missing), chunks[-1]))

    def decode(self, requests: Sequence[Request], steps: int) -> None:
        self._decode(requests, _bucket(len(requests)), steps)

    def warm_up(self, batch: int) -> None:
        """Compiles for up to `batch` requests at once, by running batches of padding."""
        for chunk in self.model.route.prefill_chunks:
            self._prefill([], chunk)
        for rows in sorted({_bucket(count) for count in range(1, batch + 1)}):
            self._decode([], rows, 0)

    def recover(self) -> None:
        """Replaces the state that an interrupted run was given and never handed back."""
        self._pool.delete()
        self._pool = self.model.pool_layout.allocate(self._pages)
        self._drafter = make_drafter(self._draft, self.model)

    def _prefill(self, requests: Sequence[Request], chunk: int) -> None:
        sequences, page_table, cached = self._pack(requests, rows=1)
        self._unpack(requests, *run_prefill(self.model, sequences, self._pool, page_table, cached, chunk))

    def _decode(self, requests: Sequence[Request], rows: int, steps: int) -> None:
        sequences, page_table, cached = self._pack(requests, rows)
        state = run_decode(self.model, sequences, self._pool, page_table, cached, self._drafter, np.int32(steps))
        self._drafter = state.drafter
        self._unpack(requests, state.sequences, state.cache)

    def _pack(self, requests: Sequence[Request], rows: int) -> tuple[Sequences, np.ndarray, np.ndarray]:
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
        return sequences, page_table, column(lambda one: one.cached)

    def _unpack(self, requests: Sequence[Request], sequences: Sequences, cache: PagedCache) -> None:
        self._pool = cache.pool
        wanted = (
            sequences.tokens,
            sequences.logprobs,
            sequences.lengths,
            sequences.steps,
            sequences.status,
            cache.lengths,
        )
        for request, tokens, logprobs, length, steps, status, cached in zip(
            requests, *jax.device_get(wanted), strict=False
        ):
            new = slice(len(request.tokens), length)
            request.cached = int(cached)
            request.extend(tokens[new].tolist(), logprobs[new].tolist(), int(steps), Status(status))


def _bucket(count: int) -> int:
    return 1 << (count - 1).bit_length()
