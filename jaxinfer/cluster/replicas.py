"""The two deployments on Ray Serve. Its proxy routes a request before its body arrives, so an ingress reads that."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

from ray import serve
from ray.exceptions import RayError
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Scope

from jaxinfer.cluster.affinity import Affinity, affinity_of
from jaxinfer.cluster.resources import take_assigned_share
from jaxinfer.server.errors import ApiError
from jaxinfer.server.limits import read_body
from jaxinfer.server.options import ServerOptions

_SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "root_path", "query_string", "headers", "server")


class Ingress:
    def __init__(self, replicas: Any, options: ServerOptions) -> None:
        self._replicas = replicas.options(stream=True)
        # The replicas know whether their model reads pictures, and apply the lower limit if it does not.
        self._body_bytes = options.body_bytes(reads_pictures=True)

    async def __call__(self, request: Request) -> Response:
        try:
            body = bytes(await read_body(request, self._body_bytes))
        except ApiError as error:
            return error.response(request.scope)
        scope = {key: request.scope.get(key) for key in _SCOPE_KEYS}
        messages = self._replicas.answer.remote(scope, body, affinity=affinity_of(request.scope["path"], body))
        try:
            start = await anext(messages)
        except RayError:
            return ApiError(503, "the request's replica has stopped; send it again").response(request.scope)
        except asyncio.CancelledError:
            messages.cancel()
            raise

        async def pieces() -> AsyncIterator[bytes]:
            try:
                async for message in messages:
                    yield message.get("body", b"")
            finally:
                messages.cancel()

        response = StreamingResponse(pieces(), start["status"])
        response.raw_headers = list(start["headers"])
        return response


class Replica:
    """The server's whole app, with its own models, prefix cache and stored responses."""

    def __init__(self, load_models: Callable[[], Any], options: ServerOptions) -> None:
        take_assigned_share()
        from jaxinfer.server.builder import Application  # an ingress has no use for JAX

        replica_id = serve.get_replica_context().replica_id.unique_id
        self._application = Application(load_models(), options, response_id_prefix=replica_id)

    async def answer(self, scope: Scope, body: bytes, *, affinity: Affinity) -> AsyncIterator[Message]:
        """Yields the ASGI messages of the app's response. `affinity` is for the router."""
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        outgoing: asyncio.Queue[Message | Exception | None] = asyncio.Queue(1)

        async def run() -> None:
            try:
                await self._application.app(scope, incoming.get, outgoing.put)
            except Exception as error:
                await outgoing.put(error)
            else:
                await outgoing.put(None)

        running = asyncio.create_task(run())
        try:
            while (message := await outgoing.get()) is not None:
                if isinstance(message, Exception):
                    raise message
                yield message
        finally:
            running.cancel()  # which aborts its requests, if the client has left

    def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if not self._application.service.is_alive:
            raise RuntimeError("the engine has stopped")
