"""Runs an answer's requests for as long as the client is there, and sends the result."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from jaxinfer.server.answer import Answer, Json
from jaxinfer.server.errors import ApiError, json_response
from jaxinfer.server.metrics import Metrics
from jaxinfer.server.pump import Job, Pump

CLIENT_LEFT = 499  # as nginx logs it

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Delivery(Response):
    """Starlette's own responses notice a client's going only when they write, which a queued request never does."""

    def __init__(self, answer: Answer, pump: Pump, metrics: Metrics) -> None:
        super().__init__()
        self._answer, self._metrics, self._job = answer, metrics, Job(answer.requests)
        pump.submit(self._job)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._job.abandoned = True
            self._job.updates.put_nowait(ApiError(CLIENT_LEFT, "the client has left"))

        watcher = asyncio.create_task(watch())
        try:
            status = await (self._stream(send) if self._answer.body.stream else self._whole(scope, receive, send))
            self._metrics.answered(status)
        finally:
            self._job.abandoned = True
            watcher.cancel()

    async def _pieces(self) -> AsyncIterator[Json]:
        unfinished = len(self._answer.requests)
        while unfinished:
            update = await self._job.updates.get()
            if isinstance(update, ApiError):
                raise update
            if update.completion:
                unfinished -= 1
                self._metrics.finished(update.completion)
            if piece := self._answer.piece(update):
                yield piece

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> int:
        try:
            response = json_response(self._answer.whole([piece async for piece in self._pieces()]))
        except ApiError as error:
            response = error.response()
        await response(scope, receive, send)
        return response.status_code

    async def _stream(self, send: Send) -> int:
        async def emit(data: Any) -> None:
            await send(
                {"type": "http.response.body", "body": f"data: {json.dumps(data)}\n\n".encode(), "more_body": True}
            )

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        status = 200
        try:
            for piece in self._answer.openings():
                await emit(self._answer.event(piece))
            async for piece in self._pieces():
                await emit(self._answer.event(piece))
            if self._answer.body.stream_options.include_usage:
                await emit(self._answer.event(None))
        except ApiError as error:
            status = error.status
            await emit(error.body)
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
        return status
