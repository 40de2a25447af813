"""Packs requests into the arrays of one run, and unpacks the results. Every batch is padded to one of a few shapes."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxinfer.backends.reference.sampling import RunPlan
from jaxinfer.decode.sequences import Sequences, Status, TopLogprobs
from jaxinfer.engine.request import Request, RowState, Token
from jaxinfer.kv_cache.paged import PAGE_SIZE, pages_for
from jaxinfer.models.model import Model
from jaxinfer.sampling_params import SamplingParams

MAX_TOKENS_PER_RUN = 160  # of a row, when decoding
MAX_PROMPTS_PER_PASS = 4  # attention has a whole chunk's room for each

_SMALLEST_WIDTH, _WIDTH_FACTOR = 8192, 4


class Prefill(NamedTuple):
    """The work of computing the next `tokens` of one request's prompt."""

    requests: list[Request]
    tokens: int
    draft_only: bool = False  # the request has finished, and the draft model has yet to fill its pages


class Mixed(NamedTuple):
    """The work of one pass that several prompts share, and in which requests that are decoding gain a token."""

    prompts: dict[Request, int]  # and the tokens of each
    decoding: list[Request]

    @property
    def requests(self) -> list[Request]:
        return [*self.prompts, *self.decoding]

    @property
    def tokens(self) -> int:
        return sum(self.prompts.values()) + len(self.decoding)


class Decode(NamedTuple):
    """The work of running the decoding loop on a batch, for up to `steps` steps."""

    requests: list[Request]
    steps: int


Work = Prefill | Mixed | Decode


class Batch(NamedTuple):
    """The arrays that go to the device for a run, and come back from it."""

    sequences: Sequences
    cached: Array
    draft_cached: Array
    slots: Array
    row_state: RowState
    first_masks: Any = None  # for prefill, uint32 [rows, 1, words]: the tokens that a row's output may begin with


class BatchShape(NamedTuple):
    """The padded sizes of a batch. Each shape is compiled once."""

    rows: int
    width: int  # of the token buffer
    window: int  # the positions that a run can fill
    vocab_size: int


class RowResult(NamedTuple):
    """What one run did for one request."""

    tokens: list[Token]  # newly generated
    scored: list[Token]  # of the prompt, newly scored
    steps: int
    status: Status
    cached: int  # the tokens that are in the cache now
    draft_cached: int
    row_state: RowState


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
    room = max(len(request.blocks.pages) * PAGE_SIZE, len(request.tokens)) + 1
    return min(request.limit, room, len(request.tokens) + MAX_TOKENS_PER_RUN)


def plan_for(each: Sequence[SamplingParams]) -> RunPlan:
    sampled = [one for one in each if one.temperature > 0]
    return RunPlan(
        sampled=bool(sampled),
        top_k=any(one.top_k > 0 for one in sampled),
        top_p=any(one.top_p < 1 for one in sampled),
        penalties=any(one.repetition_penalty != 1 or one.frequency_penalty or one.presence_penalty for one in each)
        or any(one.logit_bias or one.min_tokens for one in each),
        top_logprobs=any(one.top_logprobs for one in each),
    )


def padding_request(model: Model, draft_row: Any) -> Request:
    """What fills a batch's unused rows. `draft_row` is a new request's, from `Drafter.new_row`."""
    request = Request([0], SamplingParams(seed=0, speculative=False), 1, model.end_tokens)
    request.row_state = request.row_state._replace(draft=draft_row)
    return request


def pack(requests: Sequence[Request], shape: BatchShape, padding: Request, plan: RunPlan | None = None) -> Batch:
    rows, width = [*requests, *[padding] * (shape.rows - len(requests))], shape.width

    # NumPy arrays stand in for JAX's, hence Any: the jitted call moves them all to the device at once.
    def zeros(*size: int, dtype: type = np.int32) -> Any:
        return np.zeros((len(rows), *size), dtype)

    def column(value: Callable[[Request], float], dtype: type = np.int32) -> Any:
        return np.array([value(one) for one in rows], dtype)

    def stacked(value: Callable[[Request], Any]) -> Any:
        return jax.tree.map(lambda *each: np.array(each), *map(value, rows))

    def row_state(request: Request) -> RowState:
        own = request.row_state
        return own._replace(draft=padding.row_state.draft) if own.draft is None else own

    tokens, page_table = zeros(width), zeros(pages_for(width))
    for row, request in enumerate(requests):
        pages = request.blocks.pages[: page_table.shape[1]]
        tokens[row, : len(request.tokens)], page_table[row, : len(pages)] = request.tokens, pages

    top_shape = shape.window, TopLogprobs.count(shape.vocab_size)
    sequences = Sequences(
        tokens=tokens,
        logprobs=zeros(width, dtype=np.float32),
        sources=zeros(width, dtype=np.int8),
        page_table=page_table,
        lengths=column(lambda one: len(one.tokens)),
        prompt_lengths=column(lambda one: one.prompt_length),
        limits=column(run_limit),
        status=column(lambda one: Status.AT_LIMIT if one is padding else Status.RUNNING),
        steps=zeros(),
        settings=stacked(lambda one: one.settings),
        top_logprobs=TopLogprobs(zeros(*top_shape), zeros(*top_shape, dtype=np.float32)),
        scores_prompt=column(
            lambda one: one.is_scoring and one.blocks.cached + shape.window >= one.next_to_score, bool
        ),
        pauses=column(lambda one: width),
        plan=plan,
    )
    cached = column(lambda one: one.blocks.cached), column(lambda one: one.blocks.draft_cached or 0)
    return Batch(sequences, *cached, column(lambda one: one.blocks.slot), stacked(row_state))


def unpack(requests: Sequence[Request], batch: Batch, source_names: Sequence[str]) -> list[RowResult]:
    batch = jax.device_get(batch)
    rows = (jax.tree.map(operator.itemgetter(row), batch) for row in range(len(requests)))
    return [_row_result(request, row, source_names) for request, row in zip(requests, rows, strict=True)]


def _row_result(request: Request, row: Any, source_names: Sequence[str]) -> RowResult:
    sequence, top_count = row.sequences, request.params.top_logprobs

    def token_at(position: int) -> Token:
        ids, logprobs = sequence.top_logprobs
        at = position % len(ids), slice(top_count)
        top = dict(zip(ids[at].tolist(), logprobs[at].tolist(), strict=True)) if top_count else {}
        source = source_names[sequence.sources[position]]
        return Token(int(sequence.tokens[position]), float(sequence.logprobs[position]), source, top)

    scored = range(request.next_to_score, min(row.cached + 1, request.prompt_length)) if request.is_scoring else ()
    return RowResult(
        tokens=list(map(token_at, range(len(request.tokens), sequence.lengths))),
        scored=list(map(token_at, scored)),
        steps=int(sequence.steps),
        status=Status(sequence.status),
        cached=int(row.cached),
        draft_cached=int(row.draft_cached),
        row_state=row.row_state,
    )
