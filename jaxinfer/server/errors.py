"""The server's error responses."""

import json
from typing import Any

from fastapi import Response

ANTHROPIC_PATH = "/v1/messages"

_KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_KINDS = _KINDS | {403: "permission_error", 404: "not_found_error", 413: "request_too_large"}
_ANTHROPIC_KINDS |= {500: "api_error", 503: "api_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """A refusal or a failure, with its HTTP status."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self, path: str) -> dict[str, Any]:
        """The error's JSON body, in the shape of the API that `path` belongs to."""
        is_anthropic = path.startswith(ANTHROPIC_PATH)
        kind = (_ANTHROPIC_KINDS if is_anthropic else _KINDS).get(self.status, "invalid_request_error")
        if is_anthropic:
            return {
                "type": "error",
                "error": {"type": kind, "message": str(self), "details": {"error_code": self.code}},
            }
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self, path: str) -> Response:
        return json_response(self.body(path), self.status, _HEADERS.get(self.status))


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # As ASCII: a message may quote half a surrogate pair, which UTF-8 cannot hold.
    return Response(json.dumps(body), status, headers, "application/json")
