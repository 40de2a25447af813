"""The server's HTTP routes."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from jaxinfer.engine.async_encoder import AsyncEncoder
from jaxinfer.engine.async_engine import AsyncReplicas
from jaxinfer.engine.encoder_runner import EncoderRunner
from jaxinfer.engine.input_processor import TOKENIZING, InputProcessor
from jaxinfer.errors import ContextError, JaxinferError
from jaxinfer.llm import LLM
from jaxinfer.loading.tower import TowerError
from jaxinfer.server.access import Access
from jaxinfer.server.chat import ChatResponseBuilder
from jaxinfer.server.chat_body import ChatBody
from jaxinfer.server.completions import CompletionBody, CompletionResponseBuilder
from jaxinfer.server.deadlines import Deadlines
from jaxinfer.server.encoding import EmbeddingsBody, EncoderBody, RerankBody, results_while_connected
from jaxinfer.server.errors import API_PREFIX, ApiError, context_error, json_response
from jaxinfer.server.fields import Json
from jaxinfer.server.generation import CLIENT_LEFT, GenerationResponse, ResponseBuilder
from jaxinfer.server.limits import ServerLimits, read_json
from jaxinfer.server.lora_routes import LoadLoraBody, LoraFolder, UnloadLoraBody
from jaxinfer.server.messages import MessagesResponseBuilder, count_tokens
from jaxinfer.server.messages_body import CountTokensBody, MessagesBody
from jaxinfer.server.metrics import Metrics
from jaxinfer.server.picture_access import PictureAccess
from jaxinfer.server.request_log import RequestLog
from jaxinfer.server.response_store import ResponseStore
from jaxinfer.server.responses import ResponsesBuilder
from jaxinfer.server.responses_body import ResponsesBody
from jaxinfer.server.schema import Body, GenerationBody
from jaxinfer.server.served_models import ServedModels
from jaxinfer.server.tokenize import DetokenizeBody, TokenizeBody, detokenize, tokenize
from jaxinfer.tasks import Task
from jaxinfer.text.encoder_tokenizer import EncoderInput
from jaxinfer.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

ERROR_DELIVERY_S = 3  # for clients to take their errors, once the time to drain is over

_SHUTTING_DOWN = "the server is shutting down"

B = TypeVar("B", bound=Body)
E = TypeVar("E", bound=EncoderBody)
G = TypeVar("G", bound=GenerationBody)
T = TypeVar("T")


class Service:
    """The handlers of the HTTP routes."""

    def __init__(
        self,
        models: Mapping[str, LLM],
        limits: ServerLimits,
        sampling_defaults: Mapping[str, Any],
        pictures: PictureAccess | None = None,
        response_id_prefix: str = "",
        lora_folder: LoraFolder | None = None,
    ) -> None:
        """`models` are by the names that requests give them; see `ServedModels`."""
        self._models = ServedModels(models)
        self._limits = limits
        self._lora_folder = lora_folder
        self._sampling_defaults = sampling_defaults
        generative = self._models.generative
        reads_pictures = generative and generative.reads_pictures
        self._pictures = (pictures or PictureAccess()) if reads_pictures else None
        engines = generative.engines if generative else []
        self._engine = AsyncReplicas(engines) if engines else None
        self._encoders = {llm: AsyncEncoder(EncoderRunner(llm.encoder)) for llm in self._models.encoders}
        self._metrics = Metrics([engine.scheduler for engine in engines], self._encoders.values())
        self._store = ResponseStore(limits.stored_bytes, response_id_prefix)
        self._created = int(time.time())
        # A thread for every request that may be preparing, so that none waits while another's grammar compiles.
        self._threads = ThreadPoolExecutor(limits.sequences * (1 + len(self._encoders)), "jaxinfer-inputs")
        self._preparing: Counter[LLM] = Counter()  # how many sequences are being prepared for each model
        self._receiving = Deadlines()
        self._sending = Deadlines()

    @property
    def is_alive(self) -> bool:
        return self._engine is None or self._engine.is_alive

    def stop(self) -> None:
        self._metrics.stop()
        if self._engine:
            self._engine.stop()

    def fail_open_requests(self) -> None:
        """Fails every request that is still open with a 503, at the end of a shutdown."""
        for engine in filter(None, (self._engine, *self._encoders.values())):
            engine.fail(ApiError(503, _SHUTTING_DOWN))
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

    async def embed(self, request: Request) -> Response:
        return await self._encode(request, EmbeddingsBody, "embed")

    async def rerank(self, request: Request) -> Response:
        return await self._encode(request, RerankBody, "rerank")

    async def load_lora(self, request: Request) -> Response:
        return await self._change_loras(request, LoadLoraBody, LoraFolder.load)

    async def unload_lora(self, request: Request) -> Response:
        return await self._change_loras(request, UnloadLoraBody, LoraFolder.unload)

    async def models(self) -> Response:
        return json_response({"object": "list", "data": list(map(self._model_card, self._models.names))})

    async def model(self, name: str) -> Response:
        return json_response(self._model_card(name))

    async def health(self) -> Response:
        if not self.is_alive:
            raise ApiError(503, "the engine has stopped")
        return json_response({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _generate(
        self, request: Request, kind: type[G], start: Callable[[G, InputProcessor, str], ResponseBuilder]
    ) -> Response:
        def prepare(body: G, name: str, llm: LLM) -> ResponseBuilder:
            body = body.with_defaults(self._sampling_defaults).scoped_to(request.state.api_key)
            return start(body.with_lora(name if self._models.is_adapter(name) else None), llm.engine.inputs, name)

        with self._counting_refusals():
            builder = await self._prepare(request, kind, "generate", prepare)
            assert self._engine is not None
            return GenerationResponse(builder, self._engine, self._metrics, self._sending)

    async def _encode(self, request: Request, kind: type[E], task: Task) -> Response:
        def prepare(body: E, name: str, llm: LLM) -> tuple[E, str, AsyncEncoder, list[EncoderInput]]:
            encoder = self._encoders[llm]
            with TOKENIZING:
                return body, name, encoder, body.inputs(encoder.runner)

        with self._counting_refusals():
            body, name, encoder, inputs = await self._prepare(request, kind, task, prepare)
            results = await results_while_connected(encoder.submit(inputs), request)
        tokens = sum(map(len, inputs))
        self._metrics.encoded(tokens)
        self._metrics.answered(200)
        return await asyncio.to_thread(body.response, encoder.runner, results, name, tokens)

    async def _convert(self, request: Request, kind: type[B], convert: Callable[[B, InputProcessor], Json]) -> Response:
        """Answers a route that needs only the tokenizer."""

        def answer(body: B, name: str, llm: LLM) -> Response:
            return json_response(convert(body, llm.engine.inputs))

        return await self._prepare(request, kind, "generate", answer)

    async def _change_loras(self, request: Request, kind: type[B], change: Callable[[LoraFolder, B], str]) -> Response:
        if (folder := self._lora_folder) is None:
            raise ApiError(404, "this server's adapters are fixed; start it with --lora-dir to change them")
        text = await self._prepare(request, kind, "generate", lambda body, *_: change(folder, body))
        return Response(text, media_type="text/plain")

    async def _prepare(self, request: Request, kind: type[B], task: Task, work: Callable[[B, str, LLM], T]) -> T:
        """Reads and checks the body, and has a thread do the slow work with the model and its name."""
        try:
            async with self._receiving.within(math.inf):
                body = kind.parse(await read_json(request, self._limits.body_bytes)).with_pictures(self._pictures)
                name = self._models.choose(body.model, task)
                llm = self._models.find(name)
                self._check_queue_capacity(llm, body.sequences)
                self._preparing[llm] += body.sequences
                try:
                    return await asyncio.get_running_loop().run_in_executor(self._threads, work, body, name, llm)
                finally:
                    self._preparing[llm] -= body.sequences
        except TimeoutError:
            raise ApiError(503, _SHUTTING_DOWN) from None
        except ContextError as error:
            raise context_error(error, request.scope["path"]) from None
        except TowerError as error:  # its text may name a path
            logger.error("%s", error)
            raise ApiError(500, "the model's vision tower cannot be loaded; see the server's log") from None
        except JaxinferError as error:
            raise ApiError(400, str(error)) from None
        except ClientDisconnect:
            raise ApiError(CLIENT_LEFT, "the client has left") from None

    @contextlib.contextmanager
    def _counting_refusals(self) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            self._metrics.answered(error.status)
            raise

    def _check_queue_capacity(self, llm: LLM, sequences: int) -> None:
        """Each model has its own queue. In an encoder's, a request counts once, however many texts it has."""
        engine = self._encoders.get(llm) or self._engine
        assert engine is not None
        most = self._limits.sequences
        if sequences > most:
            raise ApiError(400, f"n and the prompts make {sequences} choices, and the limit is {most}", param="n")
        if engine.unfinished + self._preparing[llm] + sequences > most:
            raise ApiError(429, f"the queue of {self._limits.queue} is full; try again soon", code="queue_full")

    def _model_card(self, name: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "jaxinfer"}
        return card | self._models.describe(name) | {"limits": dataclasses.asdict(self._limits)}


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
    guarded.post("/embeddings")(service.embed)
    guarded.post("/rerank")(service.rerank)
    guarded.post("/tokenize")(service.tokenize)
    guarded.post("/detokenize")(service.detokenize)
    guarded.post("/load_lora_adapter")(service.load_lora)
    guarded.post("/unload_lora_adapter")(service.unload_lora)
    guarded.get("/models")(service.models)
    guarded.get("/models/{name:path}")(service.model)
    guarded.get("/metrics")(service.metrics)

    handlers: dict[Any, Any] = dict.fromkeys((ApiError, HTTPException, Exception), _as_error_body)
    app = FastAPI(openapi_url=None, exception_handlers=handlers)
    for prefix in (API_PREFIX, ""):  # users leave it out of a base URL, and llama.cpp's server allows that
        app.include_router(guarded, prefix=prefix)
        app.get(f"{prefix}/health")(service.health)
    app.post("/v2/rerank", dependencies=[Depends(guard)])(service.rerank)  # where Cohere's newer client sends it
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
