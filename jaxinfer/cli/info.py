"""`jaxinfer info`."""

import platform

import click

from jaxinfer import __version__
from jaxinfer.cli.options import route_option
from jaxinfer.cli.startup import own_the_process
from jaxinfer.host import cache_folder, format_bytes


@click.command()
@route_option
def info(route: str) -> None:
    """Show the versions, the device, and the route that a model would run on."""
    import jax

    from jaxinfer.ops.device import available_routes, choose_route, device_name
    from jaxinfer.ops.memory import free_memory

    own_the_process()
    facts = {
        "jaxinfer": __version__,
        "python": platform.python_version(),
        "jax": jax.__version__,
        "device": f"{device_name()}, {format_bytes(free_memory())} free",
        "route": choose_route(route).name,
        "all routes": ", ".join(available_routes()),
        "compiled code": cache_folder(),
    }
    for name, value in facts.items():
        click.echo(f"{name:<15}{value}")
