"""What the routes that generate have in common: building a response from the engine's outputs, and sending it."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Sequence

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from jaxinfer.engine.async_engine import AsyncReplicas
from jaxinfer.engine.output_processor import RequestOutput
from jaxinfer.engine.request import Request
from jaxinfer.errors import GenerationError
from jaxinfer.server.deadlines import Deadlines
from jaxinfer.server.errors import ApiError, json_response
from jaxinfer.server.fields import Json
from jaxinfer.server.metrics import Metrics
from jaxinfer.server.schema import GenerationBody

CLIENT_LEFT = 499  # as nginx logs it

STALL_S = 300  # a client that reads nothing for this long has left
KEEP_ALIVE_S = 10  # of silence in a stream; clients give up on a silent stream, and send the request again

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class ResponseBuilder(ABC):
    """Turns one protocol's request into engine requests, and their outputs into that protocol's response or stream."""

    body: GenerationBody
    requests: Sequence[Request]
    last_line = ""  # of a stream

    @abstractmethod
    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        """The response that is not streamed, from all the output of each request."""

    @abstractmethod
    def opening(self) -> Iterable[Json]:
        """The events that a stream sends before any token."""

    @abstractmethod
    def events(self, index: int, output: RequestOutput) -> Iterable[Json]:
        """The events for more output of the request with that index."""

    @abstractmethod
    def keep_alive(self) -> Json:
        """An event that adds nothing to the reply. A comment would not do, as some clients count only events."""

    def closing(self) -> Iterable[Json]:
        return ()

    def failure(self, error: ApiError, path: str) -> Json:
        """The last event of a stream that fails."""
        return error.body(path)

    def frame(self, event: Json) -> str:
        """As a server-sent event, which is named if it has a type."""
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {json.dumps(event)}\n\n"


class GenerationResponse(Response):
    """Sends a builder's response, streamed or whole, and aborts its requests as soon as the client disconnects.

    Starlette's own responses notice a disconnect only when they write, which a queued request never does.
    """

    def __init__(self, builder: ResponseBuilder, engine: AsyncReplicas, metrics: Metrics, sending: Deadlines) -> None:
        super().__init__()
        self._sending = sending
        self._builder = builder
        self._metrics = metrics
        self._group = engine.submit(builder.requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            await wait_for_disconnect(receive)
            self._group.abort(ApiError(CLIENT_LEFT, "the client has left"))

        async def send_in_time(message: Message) -> None:
            async with self._sending.within(STALL_S):
                await send(message)

        watcher = asyncio.create_task(watch())
        answer = self._stream if self._builder.body.stream else self._whole
        try:
            try:
                status = await answer(scope, receive, send_in_time)
            except TimeoutError:
                status = CLIENT_LEFT
            self._metrics.answered(status)
            scope["state"].update(status=status, requests=self._builder.requests)  # for `RequestLog`
        finally:
            self._group.abort()
            watcher.cancel()

    async def _outputs(self, idle_s: float | None = None) -> AsyncIterator[tuple[int, RequestOutput]]:
        try:
            async for index, output in self._group.outputs(idle_s):
                if output.completion:
                    self._metrics.finished(output.completion)
                yield index, output
        except GenerationError as error:
            raise ApiError(500, str(error)) from error

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> int:
        full_outputs = [RequestOutput([]) for _ in self._builder.requests]
        try:
            async for index, output in self._outputs():
                full_outputs[index].tokens.extend(output.tokens)
                full_outputs[index] = full_outputs[index]._replace(result=output.result)
            # Many choices with their log-probabilities take seconds to format.
            response = await asyncio.to_thread(lambda: json_response(self._builder.whole(full_outputs)))
        except ApiError as error:
            response = error.response(scope)
        await response(scope, receive, send)
        return response.status_code

    async def _stream(self, scope: Scope, receive: Receive, send: Send) -> int:
        builder = self._builder
        status = 200
        sent_at = time.monotonic()

        async def emit(events: Iterable[Json]) -> None:
            nonlocal sent_at
            if text := "".join(map(builder.frame, events)):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
                sent_at = time.monotonic()

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            await emit(builder.opening())
            async for index, output in self._outputs(KEEP_ALIVE_S):
                if output.tokens or output.result:
                    await emit(builder.events(index, output))
                if time.monotonic() - sent_at >= KEEP_ALIVE_S:
                    await emit([builder.keep_alive()])
            await emit(builder.closing())
        except ApiError as error:
            status = error.status
            await emit([builder.failure(error, scope["path"])])
        await send({"type": "http.response.body", "body": builder.last_line.encode()})
        return status
