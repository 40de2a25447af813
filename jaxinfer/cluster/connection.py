"""Joins a Ray cluster, or starts one that only this machine can reach."""

import contextlib
import logging
import os
from collections.abc import Iterator

from jaxinfer.errors import JaxinferError, first_line, needing_extra

LOCAL = "local"


@contextlib.contextmanager
def connected_to(address: str) -> Iterator[None]:
    """`address` is the head's HOST:PORT, "auto" for the cluster that runs on this machine, or `LOCAL`."""
    if address.startswith("ray://"):
        raise JaxinferError("Ray Data cannot run through ray://; run the command on a node, with --ray auto")
    # Ray reads both as it is imported. With reporting off, it does not ask for the cloud's metadata either.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == LOCAL:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this is what binds Ray to loopback
    with needing_extra("ray", "--ray"):
        import ray

    starting = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"} if address == LOCAL else {}
    try:
        ray.init(address, logging_level=logging.WARNING, log_to_driver=False, **starting)
    except (ConnectionError, ValueError) as error:
        raise JaxinferError(f"cannot join Ray at {address}: {first_line(error)}") from error
    try:
        yield
    finally:
        ray.shutdown()
