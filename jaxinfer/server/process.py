"""The server's socket, and its graceful shutdown."""

import asyncio
import ipaddress
import math
import os
import signal
import socket
from collections.abc import Sequence

import uvicorn
from fastapi import FastAPI

from jaxinfer.errors import JaxinferError
from jaxinfer.server.access import Access
from jaxinfer.server.app import ERROR_DELIVERY_S, Service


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


def access_to(
    bound: socket.socket, host: str, keys: Sequence[str], hosts: Sequence[str], origins: Sequence[str]
) -> Access:
    """Returns the keys, host names and origins that a server on this socket accepts.

    A web page can point its own host name at loopback (DNS rebinding), so a keyless server on loopback checks the Host
    header.
    """
    address, port = bound.getsockname()[:2]
    local_names = [_in_url(name.lower()) for name in ("localhost", "127.0.0.1", "::1", host, address)]
    checks_hosts = hosts or (is_loopback(bound) and not keys)
    return Access(
        keys,
        [*local_names, *hosts] if checks_hosts else ["*"],
        [*(f"http://{local_name}:{port}" for local_name in local_names), *origins],
    )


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
