"""From --tensor-parallel and the options for several hosts to a mesh."""

import contextlib
import os
import re
import sys
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from jax.sharding import Mesh


def join_hosts(devices: int, coordinator: str | None, hosts: int | None, host_index: int | None) -> None:
    """Waits for the others, if there are any. It must come before JAX looks at its devices."""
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
    import jax

    click.secho(f"Waiting for {hosts} hosts at {coordinator}", err=True, dim=True)
    # The CPU's collectives announce themselves on descriptor 1, so Python's output moves to a copy of it.
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
    os.dup2(2, 1)
    jax.distributed.initialize(coordinator, hosts, host_index, coordinator_bind_address=_bound(coordinator))
    _split_the_cpu(devices // hosts)


def make_mesh(devices: int, option: str = "--tensor-parallel") -> "Mesh | None":
    """Of as many devices from each host."""
    if devices == 1:
        return None
    import jax
    from jax.sharding import Mesh

    from jaxinfer.backends.device import default_backend
    from jaxinfer.ops.placement import AXIS

    if not jax.distributed.is_initialized():
        _split_the_cpu(devices)
    backend, hosts = default_backend(), range(jax.process_count())
    chosen = [device for host in hosts for device in jax.local_devices(host)[: devices // len(hosts)]]
    if len(chosen) < devices:
        raise click.UsageError(f"{option} is {devices}, and JAX has {len(chosen)} {backend} devices")
    return Mesh(chosen, [AXIS])


def _bound(coordinator: str) -> str | None:
    """JAX would listen on every interface, even for a coordinator on loopback."""
    return coordinator if coordinator.startswith(("127.", "localhost:", "[::1]")) else None


def _split_the_cpu(devices: int) -> None:
    import jax

    with contextlib.suppress(RuntimeError):  # it is settled once JAX has started
        jax.config.update("jax_num_cpu_devices", devices)
