"""Requests as the arrays of one run, and back. Every batch is padded to one of a few shapes."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxinfer.cache.paged import PAGE_SIZE, pages_for
from jaxinfer.decode.alternatives import Alternatives
from jaxinfer.decode.sequences import Bias, Penalties, Sequences, Status
from jaxinfer.defaults import MAX_BIASED_TOKENS
from jaxinfer.engine.params import SamplingParams
from jaxinfer.engine.request import Notes, Request, Token
from jaxinfer.ops.sampling import RunPlan, SamplingRule

MAX_TOKENS_PER_RUN = 160  # of a row, when decoding

_SMALLEST_WIDTH, _WIDTH_FACTOR = 8192, 4


class Batch(NamedTuple):
    """What travels between the host and the device at each run."""

    sequences: Sequences
    cached: Array
    draft_cached: Array
    slots: Array
    notes: Notes


class Shape(NamedTuple):
    rows: int
    width: int  # of the token buffer
    window: int  # the positions that a run can fill
    vocab_size: int


def rows_for(count: int) -> int:
    return 1 << (count - 1).bit_length()


def widths_up_to(tokens: int, context_length: int) -> list[int]:
    """The last is the narrowest that holds that many."""
    widths = [_SMALLEST_WIDTH]
    while widths[-1] < min(tokens, context_length):
        widths.append(widths[-1] * _WIDTH_FACTOR)
    return [min(width, context_length) for width in widths]


def run_limit(request: Request) -> int:
    """The length at which a run leaves the request: its end, or its pages'. The last token is never cached."""
    room = max(len(request.lease.pages) * PAGE_SIZE, len(request.tokens)) + 1
    return min(request.limit, room, len(request.tokens) + MAX_TOKENS_PER_RUN)


def plan_for(each: Sequence[SamplingParams]) -> RunPlan:
    sampled = [one for one in each if one.temperature > 0]
    return RunPlan(
        sampled=bool(sampled),
        top_k=any(one.top_k > 0 for one in sampled),
        top_p=any(one.top_p < 1 for one in sampled),
        penalties=any(
            one.repetition_penalty != 1 or one.frequency_penalty or one.presence_penalty or one.logit_bias
            for one in each
        ),
        top_logprobs=any(one.top_logprobs for one in each),
    )


def pack(requests: Sequence[Request], shape: Shape, blank: Notes, plan: RunPlan | None = None) -> Batch:
    rows, width = shape.rows, shape.width

    # NumPy arrays stand in for JAX's, hence Any: the jitted call moves them all to the device at once.
    def zeros(*shape: int, dtype: type = np.int32) -> Any:
        return np.zeros((rows, *shape), dtype)

    def column(value: Callable[[Request], float], dtype: type = np.int32, padding: float = 0) -> Any:
        return np.array([value(one) for one in requests] + [padding] * (rows - len(requests)), dtype)

    def param(name: str, dtype: type = np.float32, padding: float = 0) -> Any:
        return column(lambda one: getattr(one.params, name), dtype, padding)

    tokens, page_table = zeros(width), zeros(pages_for(width))
    seeds, scopes = zeros(2, dtype=np.uint32), zeros(2, dtype=np.uint32)
    biased_ids, biases = zeros(MAX_BIASED_TOKENS), zeros(MAX_BIASED_TOKENS, dtype=np.float32)
    for row, request in enumerate(requests):
        pages = request.lease.pages[: page_table.shape[1]]
        tokens[row, : len(request.tokens)], page_table[row, : len(pages)] = request.tokens, pages
        seeds[row] = divmod(request.seed, 1 << 32)
        scopes[row] = divmod(int.from_bytes(request.scope[:8]), 1 << 32)
        if biased := request.params.logit_bias:
            biased_ids[row, : len(biased)], biases[row, : len(biased)] = list(biased), list(biased.values())

    ranked = shape.window, Alternatives.count(shape.vocab_size)
    sequences = Sequences(
        tokens=tokens,
        logprobs=zeros(width, dtype=np.float32),
        sources=zeros(width, dtype=np.int8),
        page_table=page_table,
        lengths=column(lambda one: len(one.tokens), padding=1),
        prompt_lengths=column(lambda one: one.prompt_length),
        limits=column(run_limit),
        status=column(lambda _: Status.RUNNING, padding=Status.AT_LIMIT),
        steps=zeros(),
        rule=SamplingRule(param("temperature"), param("top_k", np.int32), param("top_p"), param("min_p"), seeds),
        penalties=Penalties(
            param("repetition_penalty", padding=1), param("frequency_penalty"), param("presence_penalty")
        ),
        scopes=scopes,
        bias=Bias(biased_ids, biases),
        speculative=param("speculative", bool),
        alternatives=Alternatives(param("top_logprobs", bool), zeros(*ranked), zeros(*ranked, dtype=np.float32)),
        scores_prompt=column(lambda one: one.is_scoring and one.lease.cached + shape.window >= one.next_to_score, bool),
        pauses=column(lambda one: one.lease.pause or width),
        plan=plan,
    )
    notes = [blank._replace(ledger=one.notes.ledger) if one.notes.draft is None else one.notes for one in requests]
    stacked = jax.tree.map(lambda *row: np.stack(row), *notes, *[blank] * (rows - len(requests)))
    cached = column(lambda one: one.lease.cached), column(lambda one: one.lease.draft_cached or 0)
    return Batch(sequences, *cached, column(lambda one: one.lease.slot), stacked)


def unpack(requests: Sequence[Request], batch: Batch, source_names: Sequence[str]) -> None:
    """Hands each request what the run added to it."""
    batch = jax.device_get(batch)
    for row, request in enumerate(requests):
        sequence, cached, draft_cached, _, request.notes = jax.tree.map(operator.itemgetter(row), batch)
        if request.is_scoring:
            scored = range(request.next_to_score, min(cached + 1, request.prompt_length))
            request.scored += _tokens(sequence, scored, request.params.top_logprobs, source_names)
        if request.outcome is None:
            new = range(len(request.tokens), sequence.lengths)
            tokens = _tokens(sequence, new, request.params.top_logprobs, source_names)
            request.extend(tokens, int(sequence.steps), Status(sequence.status))
        # The device knows no stop strings, and may have cached tokens that were cut.
        lease = request.lease
        lease.cached = min(int(cached), len(request.tokens) - 1)
        if lease.draft_cached is not None:
            lease.draft_cached = min(int(draft_cached), lease.cached)


def _tokens(sequence: Any, positions: range, top: int, source_names: Sequence[str]) -> list[Token]:
    def alternatives(position: int) -> dict[int, float]:
        _, ids, logprobs = sequence.alternatives
        at = position % len(ids), slice(top)
        return dict(zip(ids[at].tolist(), logprobs[at].tolist(), strict=True)) if top else {}

    return [
        Token(
            int(sequence.tokens[at]), float(sequence.logprobs[at]), source_names[sequence.sources[at]], alternatives(at)
        )
        for at in positions
    ]
