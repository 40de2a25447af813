"""What the routes that generate have in common: building a response from the engine's outputs, and sending it."""

import asyncio
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from jaxinfer.engine.async_engine import AsyncEngine
from jaxinfer.engine.output_processor import RequestOutput
from jaxinfer.engine.request import Request
from jaxinfer.errors import GenerationError
from jaxinfer.kv_cache.paged import PAGE_SIZE
from jaxinfer.server.errors import ApiError, json_response
from jaxinfer.server.metrics import Metrics
from jaxinfer.server.schema import RequestBody

Json = dict[str, Any]

CLIENT_LEFT = 499  # as nginx logs it

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class ResponseBuilder(ABC):
    """Formats the engine's outputs for one API route. A whole response is its streamed pieces joined."""

    id_prefix: str
    kind: str
    chunk_kind: str

    def __init__(self, body: RequestBody, requests: Sequence[Request], model: str) -> None:
        self.body, self.requests = body, requests
        self._envelope = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    @abstractmethod
    def piece(self, index: int, output: RequestOutput) -> Json | None:
        """A streamed choice, unless the output adds nothing that can be shown yet."""

    @abstractmethod
    def joined(self, pieces: Sequence[Json]) -> Json:
        """A whole choice."""

    def openings(self) -> list[Json]:
        """Pieces that a stream sends before any token."""
        return []

    def generated(self, request: Request) -> int:
        return request.generated

    def event(self, piece: Json | None) -> Json:
        """Builds a streamed chunk. None gives the last one, which holds the usage."""
        usage = {"usage": None if piece else self._usage()} if self.body.stream_options.include_usage else {}
        return {**self._envelope, "object": self.chunk_kind, "choices": [piece] if piece else [], **usage}

    def whole(self, pieces: Sequence[Json]) -> Json:
        by_choice: list[list[Json]] = [[] for _ in self.requests]
        for piece in pieces:
            by_choice[piece["index"]].append(piece)
        choices = [self.joined(some) for some in by_choice]
        return {**self._envelope, "object": self.kind, "choices": choices, "usage": self._usage()}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        n = self.body.n
        groups = [self.requests[start : start + n] for start in range(0, len(self.requests), n)]
        prompt, generated = sum(group[0].prompt_length for group in groups), sum(map(self.generated, self.requests))
        cached = sum(_cached(group) for group in groups)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def _cached(choices: Sequence[Request]) -> int:
    """The choices take turns at computing their prompt. What any of them computed was not cached."""
    shareable = (choices[0].prompt_length - 1) // PAGE_SIZE * PAGE_SIZE
    return max(shareable - sum(shareable - one.cached_tokens for one in choices), 0)


class GenerationResponse(Response):
    """Sends a builder's response, streamed or whole, and aborts its requests as soon as the client disconnects.

    Starlette's own responses notice a disconnect only when they write, which a queued request never does.
    """

    def __init__(self, builder: ResponseBuilder, engine: AsyncEngine, metrics: Metrics) -> None:
        super().__init__()
        self._builder, self._metrics, self._group = builder, metrics, engine.submit(builder.requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._group.abort(ApiError(CLIENT_LEFT, "the client has left"))

        watcher = asyncio.create_task(watch())
        try:
            status = await (self._stream(send) if self._builder.body.stream else self._whole(scope, receive, send))
            self._metrics.answered(status)
        finally:
            self._group.abort()
            watcher.cancel()

    async def _pieces(self) -> AsyncIterator[Json]:
        try:
            async for index, output in self._group.outputs():
                if output.completion:
                    self._metrics.finished(output.completion)
                if piece := self._builder.piece(index, output):
                    yield piece
        except GenerationError as error:
            raise ApiError(500, str(error)) from error

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> int:
        try:
            response = json_response(self._builder.whole([piece async for piece in self._pieces()]))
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
            for piece in self._builder.openings():
                await emit(self._builder.event(piece))
            async for piece in self._pieces():
                await emit(self._builder.event(piece))
            if self._builder.body.stream_options.include_usage:
                await emit(self._builder.event(None))
        except ApiError as error:
            status = error.status
            await emit(error.body)
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
        return status
