"""Who may use the server: API keys, and the hosts and origins that keep web pages out of a keyless server."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from fastapi import FastAPI, Request
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.types import Receive, Scope, Send

from jaxinfer.server.errors import ApiError
from jaxinfer.server.options import ServerOptions

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")


@dataclass(frozen=True)
class Access:
    """The API keys, host names and web origins that the server accepts."""

    keys: Sequence[str] = ()
    hosts: Sequence[str] = ("*",)  # the names that the Host header may have
    origins: Sequence[str] = ()  # of the web pages that may call it

    @classmethod
    def of(cls, options: ServerOptions) -> "Access":
        """A web page can point its own host name at loopback (DNS rebinding), so a keyless server checks the name."""
        checks_hosts = options.allow_hosts or not options.api_keys
        hosts = list(dict.fromkeys([*LOOPBACK_NAMES, *options.allow_hosts])) if checks_hosts else ["*"]
        return cls(options.api_keys, hosts, [origin.lower() for origin in options.allow_origins])

    def authenticate(self, request: Request) -> str | None:
        """Returns the API key that the request sent, or None if the server has no keys. Raises 401 on a bad key."""
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        # Anthropic's clients send the key in x-api-key.
        given = [bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        matches = [
            key
            for offered in given
            for key in self.keys
            if secrets.compare_digest(offered.encode("latin-1"), key.encode())
        ]
        if self.keys and not matches:
            message = "the API key is missing or wrong; send the header 'Authorization: Bearer KEY'"
            raise ApiError(401, message, code="invalid_api_key")
        return matches[0] if matches else None

    def protect(self, app: FastAPI) -> None:
        cors = CORSMiddleware if self.keys else _StrictCORSMiddleware
        methods = "GET", "POST", "DELETE"
        app.add_middleware(cors, allow_origins=self.origins, allow_methods=methods, allow_headers=["*"])
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=self.hosts, www_redirect=False)


class _StrictCORSMiddleware(CORSMiddleware):
    """Refuses every request from a foreign origin.

    Starlette's middleware refuses only the preflight. It answers other requests, and leaves the browser to hide the
    answer.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin") if scope["type"] == "http" else None
        if origin is None or self.is_allowed_origin(origin):
            await super().__call__(scope, receive, send)
        else:
            refusal = ApiError(403, f"the origin {origin!r:.80} is not allowed; see --allow-origin")
            await refusal.response(scope)(scope, receive, send)
