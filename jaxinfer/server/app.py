"""The server's HTTP routes."""

import asyncio
import dataclasses
import time
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from jaxinfer.engine.async_engine import AsyncEngine
from jaxinfer.engine.input_processor import InputProcessor
from jaxinfer.errors import ContextError, JaxinferError
from jaxinfer.llm import LLM
from jaxinfer.server.access import Access
from jaxinfer.server.chat import ChatResponseBuilder
from jaxinfer.server.completions import CompletionResponseBuilder
from jaxinfer.server.errors import ApiError, json_response
from jaxinfer.server.generation import CLIENT_LEFT, GenerationResponse, ResponseBuilder
from jaxinfer.server.limits import ServerLimits, read_json
from jaxinfer.server.metrics import Metrics
from jaxinfer.server.schema import ChatBody, CompletionBody, RequestBody

B = TypeVar("B", bound=RequestBody)


class Service:
    """The handlers of the HTTP routes, for one model."""

    def __init__(self, llm: LLM, name: str, limits: ServerLimits) -> None:
        self._llm, self._name, self._limits = llm, name, limits
        self.engine, self._metrics = AsyncEngine(llm.engine), Metrics(llm.engine.scheduler)
        self._created = int(time.time())
        self._sampling_defaults = llm.sampling_defaults
        self._tokenizing = 0  # sequences

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, ChatBody, ChatResponseBuilder)

    async def complete(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody, CompletionResponseBuilder)

    async def models(self) -> Response:
        return json_response({"object": "list", "data": [self._card()]})

    async def model(self, name: str) -> Response:
        self._check_name(name)
        return json_response(self._card())

    async def health(self) -> Response:
        if not self.engine.is_alive:
            raise ApiError(503, "the engine has stopped")
        return json_response({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _generate(
        self, request: Request, kind: type[B], start: Callable[[B, InputProcessor, str], ResponseBuilder]
    ) -> Response:
        try:
            body = kind.parse(await read_json(request, self._limits.body_bytes))
            body = body.with_defaults(self._sampling_defaults).scoped_to(request.state.api_key)
            self._check_name(body.model or self._name)
            self._check_room(body.sequences)
            self._tokenizing += body.sequences
            try:
                builder = await asyncio.to_thread(start, body, self._llm.engine.inputs, self._name)
            finally:
                self._tokenizing -= body.sequences
            return GenerationResponse(builder, self.engine, self._metrics)
        except ApiError as error:
            refusal = error
        except JaxinferError as error:
            code = "context_length_exceeded" if isinstance(error, ContextError) else None
            refusal = ApiError(400, str(error), code=code)
        except ClientDisconnect:
            refusal = ApiError(CLIENT_LEFT, "the client has left")
        self._metrics.answered(refusal.status)
        return refusal.response()

    def _check_name(self, name: str) -> None:
        if name != self._name:
            message = f"there is no model {name!r:.80} here; this server has {self._name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    def _check_room(self, sequences: int) -> None:
        most = self._limits.sequences
        if sequences > most:
            raise ApiError(400, f"n and the prompts make {sequences} choices, and the limit is {most}", param="n")
        if self.engine.unfinished + self._tokenizing + sequences > most:
            raise ApiError(429, f"the queue of {self._limits.queue} is full; try again soon", code="queue_full")

    def _card(self) -> dict[str, Any]:
        model = self._llm.model
        card = {"id": self._name, "object": "model", "created": self._created, "owned_by": "jaxinfer"}
        running = {"precision": model.precision, "route": model.route.name, "draft": self._llm.draft}
        return card | running | {"limits": dataclasses.asdict(self._limits)}


def create_app(service: Service, access: Access) -> FastAPI:
    async def guard(request: Request) -> None:
        request.state.api_key = access.authenticate(request)

    guarded = APIRouter(dependencies=[Depends(guard)])
    guarded.post("/v1/chat/completions")(service.chat)
    guarded.post("/v1/completions")(service.complete)
    guarded.get("/v1/models")(service.models)
    guarded.get("/v1/models/{name:path}")(service.model)
    guarded.get("/metrics")(service.metrics)

    handlers: dict[Any, Any] = dict.fromkeys((ApiError, HTTPException, Exception), _as_error_body)
    app = FastAPI(openapi_url=None, exception_handlers=handlers)
    app.include_router(guarded)
    app.get("/health")(service.health)
    access.protect(app)
    return app


async def _as_error_body(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{request.method} {request.url.path:.80}: {error.detail}").response()
    return (error if isinstance(error, ApiError) else ApiError(500, "the server failed; see its log")).response()
