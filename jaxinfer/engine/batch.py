"""Packs requests into the arrays of one run, and unpacks the results. Every batch is padded to one of a few shapes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxinfer.backends.reference.sampling import RunPlan
from jaxinfer.decode.processors import Chain, Processors
from jaxinfer.decode.sequences import Sequences, Status
from jaxinfer.engine.pictures import Encoding, PictureSpan
from jaxinfer.engine.program_key import UserHooks
from jaxinfer.engine.request import Prediction, Request, RowState, Token
from jaxinfer.kv_cache.paged import PAGE_SIZE, pages_for
from jaxinfer.models.lora import Adapters
from jaxinfer.models.model import Model
from jaxinfer.models.pictures import PictureRows
from jaxinfer.sampling_params import SamplingParams

MAX_TOKENS_PER_RUN = 160  # of a row, when decoding
MAX_STATES_PER_RUN = 32  # the same, if the run returns hidden states, which take far more room
MAX_PROMPTS_PER_PASS = 4  # attention pads each prompt to a whole chunk

_SMALLEST_WIDTH = 8192
_WIDTH_FACTOR = 4
_TOKENS_PER_PREDICTION = 8


class Prefill(NamedTuple):
    """The work of computing the next `tokens` of one request's prompt."""

    requests: list[Request]
    tokens: int
    draft_only: bool = False  # the request has finished, and the draft model has yet to fill its pages

    @property
    def pictures(self) -> list[PictureSpan]:
        requests = [] if self.draft_only else self.requests
        return [span for request in requests for span in request.pictures_in_next(self.tokens)]


class Mixed(NamedTuple):
    """The work of one pass that several prompts share, and in which requests that are decoding gain a token."""

    prompts: dict[Request, int]  # each request, and how many of its tokens this pass computes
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

    @property
    def is_constrained(self) -> bool:
        return any(request.constraint for request in self.requests)


class Encode(NamedTuple):
    """The work of taking a picture one step further through the vision tower."""

    encoding: Encoding


Work = Prefill | Mixed | Decode  # for the language model


class Batch(NamedTuple):
    """The arrays that go to the device for a run."""

    sequences: Sequences  # with None for the fields that a run starts as zeros
    cached: Array
    draft_cached: Array
    slots: Array
    row_state: RowState
    first_masks: Any = None  # for prefill, uint32 [rows, 1, words]: the tokens that a row's output may begin with
    adapters: Adapters | None = None  # only if a row has an adapter, so that other batches pay nothing
    pictures: PictureRows | None = None  # only for a chunk of prefill that has pictures
    read_layers: dict[int, None] | None = None  # the keys, which are static, are `UserHooks.read_layers`

    def after(self, output: "RunOutput") -> "Batch":
        """Returns this batch, with its rows as the run that gave `output` left them on the device."""
        sequences = self.sequences._replace(tokens=output.tokens, lengths=output.lengths, status=output.status)
        rest = {name: getattr(output, name) for name in ("cached", "draft_cached", "row_state")}
        return self._replace(sequences=sequences, **rest)


class RunOutput(NamedTuple):
    """What a run returns. The host fetches only what it reads, which does not grow with the context."""

    tokens: Any  # [rows, width]
    recent: tuple[Array, Array, Array]  # ids, log-probabilities and sources, [rows, window]: position p at p % window
    top_logprobs: Any
    lengths: Array
    status: Array
    steps: Array
    cached: Array
    draft_cached: Array
    row_state: RowState
    hidden_states: dict[int, Array] | None = None  # as in `Sequences`


class BatchShape(NamedTuple):
    """The padded sizes of a batch. Each shape is compiled once."""

    rows: int
    width: int  # of the token buffer
    window: int  # the positions that a run can fill


class RowResult(NamedTuple):
    """What one run did for one request."""

    tokens: list[Token]  # newly generated
    scored: list[Token]  # of the prompt, newly scored
    steps: int
    status: Status
    cached: int  # the tokens that are in the cache now
    draft_cached: int
    row_state: RowState
    predictions: Sequence[Prediction] = ()  # for each of `tokens`, if the request keeps them
    hidden_states: Sequence[np.ndarray] = ()  # each [layers, width], from the request's `next_to_read` on


def rows_for(count: int) -> int:
    """The padded batch size for `count` requests: the next power of two."""
    return 1 << (count - 1).bit_length()


def widths_up_to(tokens: int, context_length: int) -> list[int]:
    """Lists the token buffer's padded widths, rising, up to the narrowest width that holds `tokens`."""
    widths = [_SMALLEST_WIDTH]
    while widths[-1] < min(tokens, context_length):
        widths.append(widths[-1] * _WIDTH_FACTOR)
    return [min(width, context_length) for width in widths]


def run_limit(request: Request) -> int:
    """The length at which a run must stop the request: its token limit, or the end of its pages.

    The request may be one token longer than its pages, as the last token is never cached.
    """
    return min(request.limit, max(len(request.blocks.pages) * PAGE_SIZE, len(request.tokens)) + 1)


def plan_for(settings: Sequence[SamplingParams], *, keeps_predictions: bool = False) -> RunPlan:
    sampled = [params for params in settings if params.temperature > 0]
    return RunPlan(
        sampled=bool(sampled),
        top_k=any(params.top_k > 0 for params in sampled),
        top_p=any(params.top_p < 1 for params in sampled),
        penalties=any(
            params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty for params in settings
        )
        or any(params.logit_bias or params.min_tokens for params in settings),
        top_logprobs=keeps_predictions or any(params.top_logprobs for params in settings),
    )


def padding_request(model: Model, draft_row: Any) -> Request:
    """Makes the dummy request that fills a batch's unused rows. `draft_row` comes from `Drafter.new_row`."""
    request = Request([0], SamplingParams(seed=0, speculative=False), 1, model.end_tokens)
    request.row_state = request.row_state._replace(draft=draft_row)
    return request


def hooks_of(requests: Sequence[Request]) -> UserHooks:
    """All that any of the requests asks for, in an order that does not depend on the rows' order."""
    chains = {tuple(request.params.logits_processors or ()) for request in requests}
    functions = {intervention.function for request in requests for intervention in request.interventions}
    layers = {layer for request in requests for layer in request.read_layers}
    return UserHooks(tuple(sorted(chains - {()}, key=hash)), tuple(sorted(functions)), tuple(sorted(layers)))


def pack(
    requests: Sequence[Request],
    shape: BatchShape,
    padding: Request,
    plan: RunPlan | None = None,
    chains: tuple[Chain, ...] = (),
    tokens: Array | None = None,
) -> Batch:
    """Packs the requests into a batch of that shape, and fills the unused rows with `padding`.

    `chains` must include the requests' logits processors. `tokens` is the requests' token buffer, if that buffer is on
    the device already.
    """
    rows = [*requests, *[padding] * (shape.rows - len(requests))]

    # NumPy arrays stand in for JAX's, hence Any: the compiled call moves them all to the device at once.
    def column(value: Callable[[Request], float], dtype: type = np.int32) -> Any:
        return np.array([value(request) for request in rows], dtype)

    def stacked(value: Callable[[Request], Any]) -> Any:
        return jax.tree.map(lambda *leaves: np.array(leaves), *map(value, rows))

    def row_state(request: Request) -> RowState:
        state = request.row_state
        return state._replace(draft=padding.row_state.draft) if state.draft is None else state

    def scores_prompt(request: Request) -> bool:
        return request.is_scoring and request.blocks.cached + shape.window >= request.next_to_score

    def chain_number(request: Request) -> int:
        chain = tuple(request.params.logits_processors or ())
        return chains.index(chain) + 1 if chain else 0

    blank: Any = None
    sequences = Sequences(
        tokens=_pad_to_matrix([request.tokens for request in requests], shape.rows, shape.width)
        if tokens is None
        else tokens,
        logprobs=blank,
        sources=blank,
        page_table=_page_table(requests, shape.rows, pages_for(shape.width)),
        lengths=column(lambda request: len(request.tokens)),
        prompt_lengths=column(lambda request: request.prompt_length),
        limits=column(run_limit),
        status=column(lambda request: Status.AT_LIMIT if request is padding else Status.RUNNING),
        steps=blank,
        settings=stacked(lambda request: request.settings),
        scores_prompt=column(scores_prompt, bool),
        plan=plan,
        processors=Processors(chains, column(chain_number)) if chains else None,
        position_offsets=column(lambda request: request.position_offset_at(request.blocks.cached)),
    )
    return Batch(
        sequences,
        cached=column(lambda request: request.blocks.cached),
        draft_cached=column(lambda request: request.blocks.draft_cached or 0),
        slots=column(lambda request: request.blocks.slot),
        row_state=stacked(row_state),
    )


def with_new_pages(batch: Batch, requests: Sequence[Request]) -> Batch:
    """The batch of an earlier run, with the pages that its requests hold now."""
    rows, width = batch.sequences.tokens.shape
    sequences = batch.sequences
    limits: Any = np.array(sequences.limits)
    limits[: len(requests)] = [run_limit(request) for request in requests]
    return batch._replace(
        sequences=sequences._replace(page_table=_page_table(requests, rows, pages_for(width)), limits=limits)
    )


def _page_table(requests: Sequence[Request], rows: int, pages: int) -> Any:
    return _pad_to_matrix([request.blocks.pages[:pages] for request in requests], rows, pages)


def _pad_to_matrix(lists: Sequence[Sequence[int]], rows: int, width: int) -> Any:
    matrix = np.zeros((rows, width), np.int32)
    for row, values in zip(matrix, lists, strict=False):
        row[: len(values)] = values
    return matrix


def unpack(requests: Sequence[Request], output: RunOutput, source_names: Sequence[str]) -> list[RowResult]:
    wants_top = any(request.wants_top_logprobs for request in requests)
    output = jax.device_get(output._replace(tokens=None, top_logprobs=output.top_logprobs if wants_top else None))
    leaves, tree = jax.tree.flatten(output)
    rows = (jax.tree.unflatten(tree, row) for row in zip(*leaves, strict=True))
    return [_row_result(request, row, source_names) for request, row in zip(requests, rows, strict=False)]


def _row_result(request: Request, row: Any, source_names: Sequence[str]) -> RowResult:
    ids, logprobs, sources = row.recent
    top_count = request.params.top_logprobs

    def token_at(position: int) -> Token:
        index = position % len(ids)
        top = (
            dict(zip(*(part[index, :top_count].tolist() for part in row.top_logprobs), strict=True))
            if top_count
            else {}
        )
        return Token(int(ids[index]), float(logprobs[index]), source_names[sources[index]], top)

    def prediction_at(position: int) -> Prediction:
        return Prediction(*(part[position % len(ids), :_TOKENS_PER_PREDICTION].copy() for part in row.top_logprobs))

    def states_at(position: int) -> np.ndarray:
        buffers = [row.hidden_states[layer] for layer in request.read_layers]
        return np.stack([buffer[position % len(buffer)] for buffer in buffers])

    generated = range(len(request.tokens), row.lengths)
    read = range(request.next_to_read, row.cached) if request.read_layers else ()
    scored = range(request.next_to_score, min(row.cached + 1, request.prompt_length)) if request.is_scoring else ()
    return RowResult(
        tokens=list(map(token_at, generated)),
        scored=list(map(token_at, scored)),
        steps=int(row.steps),
        status=Status(row.status),
        cached=int(row.cached),
        draft_cached=int(row.draft_cached),
        row_state=row.row_state,
        predictions=() if request.predictions is None else list(map(prediction_at, generated)),
        hidden_states=list(map(states_at, read)),
    )
