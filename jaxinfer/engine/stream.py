"""Streams, by which the library's callers wait for their requests and step the engine meanwhile."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from jaxinfer.engine.engine import Engine
from jaxinfer.engine.output_processor import RequestOutput
from jaxinfer.engine.request import Request, Token
from jaxinfer.errors import GenerationError
from jaxinfer.outputs import Completion


class Stream(Iterator[str]):
    """An iterator over a request's text as it is generated. Closing or dropping it aborts the request."""

    def __init__(self, engine: Engine, request: Request) -> None:
        self._engine = engine
        self._request = request
        self._outputs: deque[RequestOutput] = deque()  # filled by whichever thread steps the engine
        self._tokens: deque[Token] = deque()
        self._result: Completion | GenerationError | None = None
        self._source: str | None = None
        self._closed = False
        engine.add_request(request, self._outputs.append)

    def __next__(self) -> str:
        while not self._closed:
            if self._tokens:
                if (token := self._tokens.popleft()).text:
                    self._source = token.source
                    return token.text
            elif self._outputs:
                tokens, self._result = self._outputs.popleft()
                self._tokens += tokens
            elif isinstance(self._result, GenerationError):
                raise self._result
            elif self._result and not self._request.blocks.pages:  # pages are held until they are published
                break
            else:
                self._engine.step()
        raise StopIteration

    @property
    def source(self) -> str | None:
        """What guessed the token that ended the latest chunk; see `Completion.token_sources`."""
        return self._source

    @property
    def completion(self) -> Completion | None:
        """The whole result, once the request has finished without an error."""
        result = self._outputs[-1].result if self._outputs else self._result
        return result if isinstance(result, Completion) else None

    def close(self) -> None:
        self._closed = True
        self._engine.abort(self._request)

    def __del__(self) -> None:
        self.close()


def least_busy(engines: Sequence[Engine]) -> Engine:
    return min(engines, key=lambda engine: len(engine.scheduler.running) + len(engine.scheduler.waiting))


def complete_all(engines: Sequence[Engine], groups: Sequence[Sequence[Request]]) -> list[Completion]:
    """Runs every request to its end. Each group, the requests of one prompt, goes to the least busy engine.

    If some requests fail, the other requests finish before this raises `GenerationError`.
    """
    streams: list[tuple[int, Stream]] = []
    by_engine: dict[Engine, list[Stream]] = {}
    errors: dict[Stream, GenerationError] = {}

    def drain(of_engine: Sequence[Stream]) -> None:
        for stream in of_engine:
            try:
                "".join(stream)
            except GenerationError as error:
                errors[stream] = error

    with ThreadPoolExecutor(len(engines), "jaxinfer-replica") as threads:
        try:
            for index, group in enumerate(groups):
                engine = least_busy(engines)
                for request in group:
                    streams.append((index, Stream(engine, request)))
                    by_engine.setdefault(engine, []).append(streams[-1][1])
            list((threads.map if len(by_engine) > 1 else map)(drain, by_engine.values()))
        finally:
            for _, stream in streams:
                stream.close()
    results = [(index, errors.get(stream) or stream.completion) for index, stream in streams]
    return completions_or_raise(results, len(groups))


def completions_or_raise(
    results: Sequence[tuple[int, Completion | GenerationError | None]], prompts: int
) -> list[Completion]:
    """Takes each request's result with its prompt's index. Raises one `GenerationError` for all that failed."""
    completions = [result if isinstance(result, Completion) else None for _, result in results]
    if failures := [(index, result) for index, result in results if isinstance(result, GenerationError)]:
        index, error = failures[0]
        place = f"prompt {index}: " if prompts > 1 else ""
        more = f" (and {len(failures) - 1} more failed)" if len(failures) > 1 else ""
        raise GenerationError(f"{place}{error}{more}", completions)
    return list(filter(None, completions))
