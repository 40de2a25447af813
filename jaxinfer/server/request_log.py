"""Logs one line for each HTTP request."""

import logging
import time
from collections.abc import Sequence
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxinfer.engine.request import Request
from jaxinfer.server.errors import API_PREFIX
from jaxinfer.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_POLLED = ("/health", "/metrics")  # these get a line only if they fail


class RequestLog:
    """Middleware that logs a request's route, status and time, and its tokens or the cause of its refusal.

    Given a tokenizer, it logs the prompts too.
    """

    def __init__(self, app: ASGIApp, tokenizer: Tokenizer | None) -> None:
        self._app = app
        self._tokenizer = tokenizer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = time.perf_counter()
        state = scope.setdefault("state", {})

        async def send_and_note_status(message: Message) -> None:
            if message["type"] == "http.response.start":
                state["status"] = message["status"]
            elif 400 <= state["status"] < 500:  # Starlette's middleware gives its cause only as the body
                state.setdefault("refusal", message.get("body", b"").decode(errors="replace"))
            await send(message)

        try:
            await self._app(scope, receive, send_and_note_status)
        finally:
            status = state.get("status", 500)
            path = scope["path"]
            if status != 200 or path.removeprefix(API_PREFIX) not in _POLLED:
                seconds = time.perf_counter() - started
                # By repr, as a cause may quote the request.
                outcome = f": {state['refusal']!r:.500}" if "refusal" in state else ""
                outcome += self._describe(state.get("requests", ()))
                logger.info("%s %.200s %d in %.2f s%s", scope["method"], quote(path), status, seconds, outcome)

    def _describe(self, requests: Sequence[Request]) -> str:
        if not requests:
            return ""
        counts = (
            sum(getattr(request, name) for request in requests)
            for name in ("prompt_length", "cached_tokens", "generated")
        )
        line = ": {} prompt tokens, {} cached, {} generated".format(*counts)
        if self._tokenizer is None:
            return line
        prompts = dict.fromkeys(tuple(request.tokens[: request.prompt_length]) for request in requests)
        # By repr, so that a prompt can forge no line and send a terminal no command.
        return line + "".join(f"; {self._tokenizer.decode(ids, skip_special_tokens=False)!r}" for ids in prompts)
