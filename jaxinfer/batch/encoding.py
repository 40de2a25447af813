"""Embeds a row, or scores it against a query, with an encoder."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxinfer.batch.cells import as_float32
from jaxinfer.batch.row_reader import RowReader
from jaxinfer.batch.rows import Result, Row
from jaxinfer.batch.settings import BatchSettings
from jaxinfer.batch.template import Template
from jaxinfer.engine.encoder_runner import EncoderRunner, check_finite
from jaxinfer.errors import GenerationError, RequestError
from jaxinfer.inputs.tables import column_key
from jaxinfer.text.encoder_tokenizer import EncoderInput

_ROWS_AT_ONCE = 256


class RowInputs(NamedTuple):
    inputs: Sequence[EncoderInput]
    finish: Callable[[np.ndarray], Result]  # takes [inputs, dimensions]


class EncoderTask(Protocol):
    """Work for which a row needs an encoder."""

    def start(self, row: Row) -> RowInputs: ...

    def failure(self, row: Row, error: RequestError | GenerationError) -> Result: ...


def encode_rows(runner: EncoderRunner, task: EncoderTask, rows: Iterable[Row]) -> Iterator[tuple[int, Result]]:
    """Yields each row's number and result."""
    remaining = iter(rows)
    while group := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
        started = []
        for row in group:
            try:
                started.append((row, task.start(row)))
            except RequestError as error:
                yield row.number, task.failure(row, error)
        results = runner.run([encoded for _, (inputs, _) in started for encoded in inputs])
        for row, (inputs, finish) in started:
            own_results, results = np.split(results, [len(inputs)])
            try:
                check_finite(own_results)
            except GenerationError as error:
                yield row.number, task.failure(row, error)
            else:
                yield row.number, finish(own_results)


class _TableTask:
    def __init__(self, runner: EncoderRunner, settings: BatchSettings) -> None:
        self._runner = runner
        self._settings = settings
        self._reader = RowReader(settings)
        self._tokenizer = runner.encoder.tokenizer
        self._truncate_to = self._tokenizer.max_length if settings.truncate else None

    def failure(self, row: Row, error: RequestError | GenerationError) -> Result:
        return {"error": str(error)}


class Embedding(_TableTask):
    def __init__(self, runner: EncoderRunner, settings: BatchSettings) -> None:
        super().__init__(runner, settings)
        runner.check_dimensions(settings.dimensions)
        self._prefix = self._tokenizer.choose_prompt(None, settings.prompt_name)

    def start(self, row: Row) -> RowInputs:
        return RowInputs(
            [self._tokenizer.encode(self._reader.text(row), self._prefix, self._truncate_to)], self._finish
        )

    def _finish(self, vectors: np.ndarray) -> Result:
        return {"embedding": as_float32(self._runner.shortened(vectors, self._settings.dimensions)[0])}


class Reranking(_TableTask):
    def __init__(self, runner: EncoderRunner, settings: BatchSettings) -> None:
        super().__init__(runner, settings)
        self._query = Template("{query}" if settings.query is None else settings.query)

    def start(self, row: Row) -> RowInputs:
        query = self._query.fill(row.cells)
        if self._settings.template is None:  # "query" is also a usual name for a row's text
            query_keys = set(map(column_key, self._query.columns))
            row = row._replace(
                cells={key: cell for key, cell in row.cells.items() if column_key(key) not in query_keys}
            )
        pairs = self._tokenizer.encode_pairs(query, [self._reader.text(row)], self._truncate_to)
        return RowInputs(pairs, lambda scores: {"score": as_float32(scores[0])[0]})
