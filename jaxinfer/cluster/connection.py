"""Joins a Ray cluster, or starts one that only this machine can reach."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

from jaxinfer.errors import JaxinferError, first_line, needing_extra

LOCAL = "local"

# Even with reporting off, a Ray that starts asks for the cloud's metadata, over HTTP. With a proxy that has no host,
# that request fails before it opens a socket.
_NO_HTTP = {"http_proxy": "http://", "no_proxy": "", "grpc_proxy": ""}  # gRPC would complain of that proxy


@contextlib.contextmanager
def connected_to(address: str) -> Iterator[None]:
    """`address` is the head's HOST:PORT, "auto" for the cluster that runs on this machine, or `LOCAL`."""
    if address.startswith("ray://"):
        raise JaxinferError("Ray Data cannot run through ray://; run the command on a node, with --ray auto")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == LOCAL:  # on any system, this is what binds Ray to loopback; Ray reads it as it is imported
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with needing_extra("ray", "--ray"):
        import ray

    try:
        with contextlib.ExitStack() as stack:
            options = stack.enter_context(_starting_options()) if address == LOCAL else {}
            ray.init(address, logging_level=logging.WARNING, log_to_driver=False, **options)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise JaxinferError(f"cannot join Ray at {address}: {first_line(error)}") from error
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _starting_options() -> Iterator[dict[str, Any]]:
    """Yields the arguments of `ray.init`. Ray's own processes inherit `_NO_HTTP`, and its workers do not."""
    usual = {name: os.environ.get(name, os.environ.get(name.upper(), "")) for name in _NO_HTTP}
    os.environ.update(_NO_HTTP)
    try:
        yield {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "runtime_env": {"env_vars": usual}}
    finally:
        os.environ.update(usual)
