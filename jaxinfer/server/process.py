"""The server's socket, and its graceful shutdown."""

import asyncio
import ipaddress
import math
import os
import signal
import socket
from dataclasses import replace

import uvicorn
from fastapi import FastAPI

from jaxinfer.errors import JaxinferError
from jaxinfer.server.access import LOOPBACK_NAMES
from jaxinfer.server.app import ERROR_DELIVERY_S, Service
from jaxinfer.server.options import ServerOptions


def bind(host: str, port: int) -> socket.socket:
    """Binds a socket. Connections are refused until `listen`.

    It is called early, so that a port in use is found before the model loads.
    """
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        if os.name == "posix":
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        raise JaxinferError(f"cannot listen on {host} port {port}: {error}; see --host and --port") from error
    return bound


def is_loopback(bound: socket.socket) -> bool:
    return ipaddress.ip_address(bound.getsockname()[0]).is_loopback


def with_own_names(options: ServerOptions, bound: socket.socket, host: str) -> ServerOptions:
    """Allows the socket's own names as hosts and origins. Off loopback, it allows any host unless some are named."""
    address, port = bound.getsockname()[:2]
    names = [*LOOPBACK_NAMES, _in_url(host.lower()), _in_url(address)]
    checks_hosts = options.allow_hosts or (is_loopback(bound) and not options.api_keys)
    hosts = [*names, *options.allow_hosts] if checks_hosts else ["*"]
    origins = [*(f"http://{name}:{port}" for name in names), *options.allow_origins]
    return replace(options, allow_hosts=hosts, allow_origins=origins)


def listen(bound: socket.socket) -> str:
    """Starts listening, and returns the base URL."""
    host, port = bound.getsockname()[:2]
    try:
        bound.listen()
    except OSError as error:
        raise JaxinferError(f"cannot listen on {host} port {port}: {error}; see --port") from error
    return f"http://{_in_url(host)}:{port}/v1"


def _in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host


class Server(uvicorn.Server):
    """The uvicorn server. On SIGTERM or Ctrl-C it takes no more requests, finishes those that it has, and returns."""

    def __init__(self, app: FastAPI, service: Service, drain_s: float) -> None:
        timeout_s = math.ceil(drain_s) + ERROR_DELIVERY_S + 2
        super().__init__(uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=timeout_s))
        self._service = service
        self._drain_s = drain_s
        # Handle signals from now on, and not only while uvicorn runs. After its shutdown, uvicorn raises the signal
        # again, which then reaches this harmless handler.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            super().run(sockets)
        finally:
            self._service.stop()

    async def on_tick(self, counter: int) -> bool:
        """Whether to exit. The server also exits if the engine has stopped, so that a supervisor can restart it."""
        return await super().on_tick(counter) or not self._service.is_alive

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(
            self._drain_s if self._service.is_alive else 0, self._service.fail_open_requests
        )
        await super().shutdown(sockets)
