"""From --tensor-parallel and the options for several hosts to a mesh."""

import contextlib
import functools
import os
import re
import socket
import sys
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from jax.sharding import Mesh


def join_hosts(devices: int, coordinator: str | None, hosts: int | None, host_index: int | None) -> None:
    """Starts `jax.distributed` and waits for the other hosts, if any. Must run before JAX looks at its devices."""
    if coordinator is None and hosts is None and host_index is None:
        return
    if coordinator is None or hosts is None or host_index is None:
        raise click.UsageError("--coordinator, --hosts and --host-index go together")
    if not re.fullmatch(r".+:\d+", coordinator):
        raise click.UsageError(f"--coordinator must be HOST:PORT, not {coordinator!r}")
    if host_index >= hosts:
        raise click.UsageError(f"--host-index must be below --hosts, {hosts}, and is {host_index}")
    if devices % hosts:
        raise click.UsageError(f"--tensor-parallel counts the devices of all {hosts} hosts, so it cannot be {devices}")
    bind_address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", coordinator)
    address = _own_address(coordinator, must_listen=host_index == 0 and bind_address == coordinator)
    import jax

    click.secho(f"Waiting for {hosts} hosts at {coordinator}", err=True, dim=True)
    # The CPU's collectives log to descriptor 1, so that goes to stderr, and `sys.stdout` to a copy of the original.
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
    os.dup2(2, 1)
    # JAX would listen on every interface.
    jax.distributed.initialize(coordinator, hosts, host_index, coordinator_bind_address=bind_address)
    _bind_cpu_collectives(address)
    _set_cpu_device_count(devices // hosts)


def make_mesh(devices: int, option: str = "--tensor-parallel") -> "Mesh | None":
    """Builds a mesh with the same number of devices from each host."""
    if devices == 1:
        return None
    import jax
    from jax.sharding import Mesh

    from jaxinfer.backends.select import default_backend
    from jaxinfer.sharding import AXIS

    if not jax.distributed.is_initialized():
        _set_cpu_device_count(devices)
    backend = default_backend()
    hosts = range(jax.process_count())
    chosen = [device for host in hosts for device in jax.local_devices(host)[: devices // len(hosts)]]
    if len(chosen) < devices:
        raise click.UsageError(f"{option} is {devices}, and JAX has {len(chosen)} {backend} devices")
    return Mesh(chosen, [AXIS])


def _own_address(coordinator: str, *, must_listen: bool) -> str | None:
    """The address of the interface by which this host reaches the coordinator, or None if it cannot be found."""
    host, _, port = coordinator.rpartition(":")
    try:
        family, kind, _, _, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            if must_listen:
                probe.bind(address)
            probe.connect(address)  # a datagram socket only chooses its route, and sends nothing
            return probe.getsockname()[0]
    except (OSError, UnicodeError) as error:
        if must_listen:
            raise click.UsageError(f"--coordinator must be an address of host 0, and {host} is not: {error}") from error
        return None


def _bind_cpu_collectives(address: str | None) -> None:
    """Makes Gloo listen on `address`, and not wherever the hostname points. JAX has no public setting for this."""
    import jax.extend.backend
    from jax._src import distributed, xla_bridge
    from jaxlib import _jax

    if jax.config.jax_cpu_collectives_implementation == "gloo":  # type: ignore[attr-defined]
        assert distributed.global_state.client is not None
        collectives = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=address)
        make_client = functools.partial(xla_bridge.make_cpu_client, collectives)
        jax.extend.backend.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def _set_cpu_device_count(devices: int) -> None:
    import jax

    with contextlib.suppress(RuntimeError):  # the count cannot change once JAX has started
        jax.config.update("jax_num_cpu_devices", devices)
