"""`jaxinfer cache`."""

from collections import Counter

import click

from jaxinfer.cache_files import CAP_VARIABLE, cached_files, cap_bytes
from jaxinfer.host import cache_folder, format_bytes

_KINDS = {
    "kernels": "CPU kernels",
    "lowered": "GPU kernels",
    "programs": "prefill and the loop",
    "xla": "other compiled programs",
    "costs": "timings of steps",
}


@click.command()
@click.option("--clear", is_flag=True, help="Delete it all. The next run compiles and times what it needs.")
def cache(clear: bool) -> None:
    """Show the compiled code and the timings that are kept between runs. Models and snapshots are not among them."""
    folder = cache_folder()
    files = cached_files()
    sizes = Counter[str]()
    for file in files:
        kind = "trials of GPU kernels" if file.path.parent == folder else _KINDS.get(file.path.parent.name, "other")
        sizes[kind] += file.size
    if clear:
        for file in files:
            file.path.unlink(missing_ok=True)
        click.echo(f"Deleted {format_bytes(sizes.total())} in {folder}")
        return
    for kind, size in sizes.most_common():
        click.echo(f"{format_bytes(size):>10}  {kind}")
    click.echo(
        f"{format_bytes(sizes.total()):>10}  in {folder}, of at most {format_bytes(cap_bytes())} ({CAP_VARIABLE})"
    )
