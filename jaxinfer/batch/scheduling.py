"""Keeps an engine's batch full of rows."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from jaxinfer.batch.cells import as_json
from jaxinfer.batch.rows import Result, Row
from jaxinfer.engine.engine import Engine
from jaxinfer.engine.output_processor import RequestOutput
from jaxinfer.engine.request import Request
from jaxinfer.errors import GenerationError, RequestError

_WINDOW_ROWS = 4096
_WINDOW_CHARACTERS = 2**25
_OPEN_ROWS_PER_PLACE = 2  # in the batch; a row waits behind each, so that no place is ever empty for a step


class RowRequests(NamedTuple):
    requests: Sequence[Request]
    finish: Callable[[Sequence[RequestOutput]], Result]  # takes all the output of each request


class EngineTask(Protocol):
    """Work for which a row needs the engine."""

    def content(self, row: Row) -> object:
        """The row's prompt before it is tokenized, by which rows are sorted."""

    def start(self, row: Row) -> RowRequests: ...

    def failure(self, row: Row, error: RequestError | GenerationError) -> Result: ...


class _OpenRow:
    def __init__(self, row: Row, started: RowRequests) -> None:
        self.row = row
        self.started = started
        self.outputs = [RequestOutput([]) for _ in started.requests]
        self.unfinished = len(started.requests)


def run_rows(engine: Engine, task: EngineTask, rows: Iterable[Row]) -> Iterator[tuple[int, Result]]:
    """Yields each row's number and result, in the order in which the rows finish."""
    waiting = _sorted_in_windows(task, rows)
    open_rows: set[_OpenRow] = set()
    finished: deque[_OpenRow] = deque()

    def on_output(open_row: _OpenRow, index: int, output: RequestOutput) -> None:
        tokens = open_row.outputs[index].tokens
        tokens += output.tokens
        open_row.outputs[index] = RequestOutput(tokens, output.result)
        open_row.unfinished -= output.result is not None
        if not open_row.unfinished:
            finished.append(open_row)

    try:
        while True:
            while len(open_rows) < _OPEN_ROWS_PER_PLACE * engine.scheduler.max_batch and (row := next(waiting, None)):
                try:
                    open_rows.add(open_row := _OpenRow(row, task.start(row)))
                except RequestError as error:
                    yield row.number, task.failure(row, error)
                    continue
                for index, request in enumerate(open_row.started.requests):
                    engine.add_request(request, functools.partial(on_output, open_row, index))
            if not open_rows:
                return
            engine.step()
            while finished:
                open_rows.remove(open_row := finished.popleft())
                yield open_row.row.number, _result_of(task, open_row)
    finally:
        for open_row in open_rows:
            for request in open_row.started.requests:
                engine.abort(request)


def _result_of(task: EngineTask, open_row: _OpenRow) -> Result:
    for output in open_row.outputs:
        if isinstance(output.result, GenerationError):
            return task.failure(open_row.row, output.result)
    return open_row.started.finish(open_row.outputs)


def _sorted_in_windows(task: EngineTask, rows: Iterable[Row]) -> Iterator[Row]:
    """Sorts the rows of each window by their prompts, so that a common prefix is used while it is in the cache."""
    window: list[tuple[str, int, Row]] = []
    characters = 0
    for row in rows:
        try:
            prompt = as_json(task.content(row))
        except RequestError:  # `start` reports it
            prompt = ""
        window.append((prompt, row.number, row))
        characters += len(as_json(row.cells))
        if len(window) == _WINDOW_ROWS or characters > _WINDOW_CHARACTERS:
            yield from (row for _, _, row in sorted(window))
            window = []
            characters = 0
    yield from (row for _, _, row in sorted(window))
