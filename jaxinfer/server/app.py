"""The server's HTTP routes."""

import asyncio
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from jaxinfer.engine.async_engine import AsyncEngine
from jaxinfer.engine.input_processor import TOKENIZING, InputProcessor
from jaxinfer.errors import ContextError, JaxinferError
from jaxinfer.llm import LLM
from jaxinfer.server.access import Access
from jaxinfer.server.chat import ChatResponseBuilder
from jaxinfer.server.chat_body import ChatBody
from jaxinfer.server.completions import CompletionBody, CompletionResponseBuilder
from jaxinfer.server.deadlines import Deadlines
from jaxinfer.server.errors import API_PREFIX, ApiError, context_error, json_response
from jaxinfer.server.fields import Json
from jaxinfer.server.generation import CLIENT_LEFT, GenerationResponse, ResponseBuilder
from jaxinfer.server.limits import ServerLimits, read_json
from jaxinfer.server.messages import MessagesResponseBuilder, count_tokens
from jaxinfer.server.messages_body import CountTokensBody, MessagesBody
from jaxinfer.server.metrics import Metrics
from jaxinfer.server.request_log import RequestLog
from jaxinfer.server.response_store import ResponseStore
from jaxinfer.server.responses import ResponsesBuilder
from jaxinfer.server.responses_body import ResponsesBody
from jaxinfer.server.schema import Body, GenerationBody
from jaxinfer.server.tokenize import DetokenizeBody, TokenizeBody, detokenize, tokenize
from jaxinfer.text.tokenizer import Tokenizer

ERROR_DELIVERY_S = 3  # for clients to take their errors, once the time to drain is over

_SHUTTING_DOWN = "the server is shutting down"

B = TypeVar("B", bound=Body)
G = TypeVar("G", bound=GenerationBody)
T = TypeVar("T")


class Service:
    """The handlers of the HTTP routes, for one model and its adapters."""

    def __init__(
        self, llm: LLM, names: Sequence[str], limits: ServerLimits, sampling_defaults: Mapping[str, Any]
    ) -> None:
        """`names` are those of the model with no adapter. A request that names no model gets the first."""
        self._llm = llm
        self._base_names = names
        self._limits = limits
        self._sampling_defaults = sampling_defaults
        self.engine = AsyncEngine(llm.engine)
        self._metrics = Metrics(llm.engine.scheduler)
        self._inputs = llm.engine.inputs
        self._store = ResponseStore(limits.stored_bytes)
        self._created = int(time.time())
        # A thread for every request that may be preparing, so that none waits while another's grammar compiles.
        self._threads = ThreadPoolExecutor(limits.sequences, "jaxinfer-inputs")
        self._preparing = 0  # how many sequences are being prepared
        self._receiving = Deadlines()
        self._sending = Deadlines()

    def fail_open_requests(self) -> None:
        """Fails every request that is still open with a 503, at the end of a shutdown."""
        self.engine.fail(ApiError(503, _SHUTTING_DOWN))
        self._receiving.end_all_in(0)
        self._sending.end_all_in(ERROR_DELIVERY_S)

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, ChatBody, ChatResponseBuilder)

    async def complete(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody, CompletionResponseBuilder)

    async def respond(self, request: Request) -> Response:
        builder = functools.partial(ResponsesBuilder, store=self._store, api_key=request.state.api_key)
        return await self._generate(request, ResponsesBody, builder)

    async def stored_response(self, request: Request, response_id: str) -> Response:
        return json_response(self._store.get(request.state.api_key, response_id).response)

    async def delete_response(self, request: Request, response_id: str) -> Response:
        self._store.delete(request.state.api_key, response_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    async def messages(self, request: Request) -> Response:
        return await self._generate(request, MessagesBody, MessagesResponseBuilder)

    async def count_tokens(self, request: Request) -> Response:
        return await self._convert(request, CountTokensBody, count_tokens)

    async def tokenize(self, request: Request) -> Response:
        return await self._convert(request, TokenizeBody, tokenize)

    async def detokenize(self, request: Request) -> Response:
        return await self._convert(request, DetokenizeBody, detokenize)

    async def models(self) -> Response:
        return json_response({"object": "list", "data": list(map(self._model_card, self._names))})

    async def model(self, name: str) -> Response:
        self._check_name(name)
        return json_response(self._model_card(name))

    async def health(self) -> Response:
        if not self.engine.is_alive:
            raise ApiError(503, "the engine has stopped")
        return json_response({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _generate(
        self, request: Request, kind: type[G], start: Callable[[G, InputProcessor, str], ResponseBuilder]
    ) -> Response:
        def prepare(body: G) -> ResponseBuilder:
            body = body.with_defaults(self._sampling_defaults).scoped_to(request.state.api_key)
            name = body.model or self._base_names[0]
            return start(body.with_lora(None if name in self._base_names else name), self._inputs, name)

        try:
            builder = await self._prepare(request, kind, prepare)
            return GenerationResponse(builder, self.engine, self._metrics, self._sending)
        except ApiError as error:
            self._metrics.answered(error.status)
            raise

    async def _convert(self, request: Request, kind: type[B], convert: Callable[[B, InputProcessor], Json]) -> Response:
        """Answers a route that needs only the tokenizer."""

        def answer(body: B) -> Response:
            with TOKENIZING:
                return json_response(convert(body, self._inputs))

        return await self._prepare(request, kind, answer)

    async def _prepare(self, request: Request, kind: type[B], work: Callable[[B], T]) -> T:
        """Reads and checks the body, and has a thread do the work, which may be slow."""
        try:
            async with self._receiving.within(math.inf):
                body = kind.parse(await read_json(request, self._limits.body_bytes))
                self._check_name(body.model or self._base_names[0])
                self._check_queue_capacity(body.sequences)
                self._preparing += body.sequences
                try:
                    return await asyncio.get_running_loop().run_in_executor(self._threads, work, body)
                finally:
                    self._preparing -= body.sequences
        except TimeoutError:
            raise ApiError(503, _SHUTTING_DOWN) from None
        except ContextError as error:
            raise context_error(error, request.scope["path"]) from None
        except JaxinferError as error:
            raise ApiError(400, str(error)) from None
        except ClientDisconnect:
            raise ApiError(CLIENT_LEFT, "the client has left") from None

    @property
    def _names(self) -> list[str]:
        return [*self._base_names, *self._llm.loras]

    def _check_name(self, name: str) -> None:
        if name not in self._names:
            known = ", ".join(map(repr, self._names))
            message = f"there is no model {name!r:.80} here; this server has {known}, and --name adds a name"
            raise ApiError(404, message, param="model", code="model_not_found")

    def _check_queue_capacity(self, sequences: int) -> None:
        most = self._limits.sequences
        if sequences > most:
            raise ApiError(400, f"n and the prompts make {sequences} choices, and the limit is {most}", param="n")
        if self.engine.unfinished + self._preparing + sequences > most:
            raise ApiError(429, f"the queue of {self._limits.queue} is full; try again soon", code="queue_full")

    def _model_card(self, name: str) -> dict[str, Any]:
        model = self._llm.model
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "jaxinfer"}
        card |= {} if name in self._base_names else {"parent": self._base_names[0]}
        run_settings = {"precision": model.precision, "route": model.route.name, "draft": self._llm.draft}
        return card | run_settings | {"limits": dataclasses.asdict(self._limits)}


def create_app(service: Service, access: Access, prompt_tokenizer: Tokenizer | None = None) -> FastAPI:
    """Builds the FastAPI app. With `prompt_tokenizer`, the log has each request's prompt."""

    async def guard(request: Request) -> None:
        request.state.api_key = access.authenticate(request)

    guarded = APIRouter(dependencies=[Depends(guard)])
    guarded.post("/chat/completions")(service.chat)
    guarded.post("/completions")(service.complete)
    guarded.post("/responses")(service.respond)
    guarded.get("/responses/{response_id}")(service.stored_response)
    guarded.delete("/responses/{response_id}")(service.delete_response)
    guarded.post("/messages")(service.messages)
    guarded.post("/messages/count_tokens")(service.count_tokens)
    guarded.post("/tokenize")(service.tokenize)
    guarded.post("/detokenize")(service.detokenize)
    guarded.get("/models")(service.models)
    guarded.get("/models/{name:path}")(service.model)
    guarded.get("/metrics")(service.metrics)

    handlers: dict[Any, Any] = dict.fromkeys((ApiError, HTTPException, Exception), _as_error_body)
    app = FastAPI(openapi_url=None, exception_handlers=handlers)
    for prefix in (API_PREFIX, ""):  # users leave it out of a base URL, and llama.cpp's server allows that
        app.include_router(guarded, prefix=prefix)
        app.get(f"{prefix}/health")(service.health)
    access.protect(app)
    app.add_middleware(RequestLog, tokenizer=prompt_tokenizer)
    return app


async def _as_error_body(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.scope['path']:.80}: {error.detail}"
        error = ApiError(
            error.status_code, f"{message}; {_route_advice(request)}" if error.status_code == 404 else message
        )
    if not isinstance(error, ApiError):
        error = ApiError(500, "the server failed; see its log")
    return error.response(request.scope)


def _route_advice(request: Request) -> str:
    root = str(request.base_url).rstrip("/")
    advice = f"the base URL is {root:.200}{API_PREFIX} for OpenAI's clients, and {root:.200} for Anthropic's"
    if request.scope["path"].removeprefix(API_PREFIX).startswith("/api/"):
        return f"this server does not have Ollama's API, so choose an OpenAI-compatible provider; {advice}"
    return advice
