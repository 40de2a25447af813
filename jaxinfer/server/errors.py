"""The server's error responses."""

import json
from typing import Any

from fastapi import Response
from starlette.types import Scope

from jaxinfer.errors import ContextError

API_PREFIX = "/v1"

_KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_KINDS = _KINDS | {403: "permission_error", 404: "not_found_error", 413: "request_too_large"}
_ANTHROPIC_KINDS |= {500: "api_error", 503: "api_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """A refusal or a failure, with its HTTP status."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None, quote: str = ""
    ) -> None:
        """`quote` is a part of the message that may be a user's text, and so must stay out of the log."""
        super().__init__(message)
        self._quote = quote
        self.status = status
        self.param = param
        self.code = code

    def body(self, path: str) -> dict[str, Any]:
        """The error's JSON body, in the shape of the API that `path` belongs to."""
        is_anthropic = _is_anthropic(path)
        kind = (_ANTHROPIC_KINDS if is_anthropic else _KINDS).get(self.status, "invalid_request_error")
        if is_anthropic:
            return {
                "type": "error",
                "error": {"type": kind, "message": str(self), "details": {"error_code": self.code}},
            }
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self, scope: Scope) -> Response:
        """The response to the request of that ASGI scope. The cause of a refusal is left there, for `RequestLog`."""
        if self.status < 500:
            cause = str(self).replace(self._quote, "...", 1) if self._quote else str(self)
            scope.setdefault("state", {})["refusal"] = cause
        return json_response(self.body(scope["path"]), self.status, _HEADERS.get(self.status))


def context_error(error: ContextError, path: str) -> ApiError:
    """The refusal of a prompt that is too long. A client compacts its conversation only if it knows the wording."""
    message = str(error)
    if _is_anthropic(path):
        message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum ({message})"
    return ApiError(400, message, code="context_length_exceeded")


def _is_anthropic(path: str) -> bool:
    return path.removeprefix(API_PREFIX).startswith("/messages")


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # As ASCII: a message may quote half a surrogate pair, which UTF-8 cannot hold.
    return Response(json.dumps(body), status, headers, "application/json")
