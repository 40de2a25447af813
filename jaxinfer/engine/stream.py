"""A request as its caller sees it. Whoever waits for text runs the engine."""

from collections.abc import Iterator, Sequence

from jaxinfer.engine.completion import Completion
from jaxinfer.engine.request import Request
from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.errors import GenerationError


class Stream(Iterator[str]):
    """Text as it is generated. Closing or dropping it ends the request."""

    def __init__(self, scheduler: Scheduler, request: Request) -> None:
        self._scheduler, self._request = scheduler, request
        self._sent, self._closed = 0, False
        scheduler.submit(request)

    def __next__(self) -> str:
        request = self._request
        while not self._closed:
            outcome = request.outcome  # read first: another thread may finish the request meanwhile
            if self._sent < len(request.chunks):
                self._sent += 1
                return request.chunks[self._sent - 1].text
            if isinstance(outcome, GenerationError):
                raise outcome
            if outcome is not None and not request.lease.pages:  # it holds them until they are in the prefix cache
                break
            self._scheduler.advance()
        raise StopIteration

    @property
    def source(self) -> str | None:
        """Where the token that ended the latest chunk came from; see `Completion.token_sources`."""
        return self._request.chunks[self._sent - 1].source if self._sent else None

    @property
    def completion(self) -> Completion | None:
        """The whole result, once the request has ended well."""
        return self._request.outcome if isinstance(self._request.outcome, Completion) else None

    def close(self) -> None:
        self._closed = True
        self._scheduler.cancel(self._request)

    def __del__(self) -> None:
        self.close()


def complete_all(scheduler: Scheduler, requests: Sequence[Request]) -> list[Completion]:
    """If some fail, the others finish first."""
    streams, failures = [Stream(scheduler, request) for request in requests], []
    try:
        for index, stream in enumerate(streams):
            try:
                "".join(stream)
            except GenerationError as error:
                failures.append(f"prompt {index}: {error}" if len(requests) > 1 else str(error))
    finally:
        for stream in streams:
            stream.close()
    if failures:
        more = f" (and {len(failures) - 1} more failed)" if len(failures) > 1 else ""
        raise GenerationError(failures[0] + more, [stream.completion for stream in streams])
    return [stream.completion for stream in streams if stream.completion]
