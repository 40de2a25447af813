"""What a command does before its first token, with progress on stderr."""

import logging
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from jaxinfer.host import cache_folder

if TYPE_CHECKING:
    from jaxinfer.engine.llm import LLM


def note(message: str) -> None:
    click.secho(message, err=True, dim=True)


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def own_the_process() -> None:
    """Makes the settings that the library leaves to its caller."""
    import jax

    logger = logging.getLogger("jaxinfer")
    logger.handlers, logger.propagate = [_NoteHandler()], False
    logger.setLevel(logging.INFO)
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def load_llm(options: Mapping[str, Any]) -> "LLM":
    from rich.console import Console
    from rich.progress import Progress

    from jaxinfer.engine.llm import LLM

    own_the_process()
    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("Loading weights")

    def show(done: int, total: int) -> None:
        bar.start()  # no sooner, as a download draws a bar of its own
        bar.update(task, completed=done, total=total)

    try:
        llm = LLM(**options, progress=show)
    finally:
        bar.live.stop()
    note(f"{options['model']}: {llm.model.quant or llm.model.dtype}, route {llm.model.route.name}, draft {llm.draft}")
    if llm.context_length < (longest := llm.model.config.context_length):
        note(f"The cache holds {llm.cache_tokens} of the model's {longest} tokens of context; see --cache-tokens")
    return llm


def warm_up(llm: "LLM", batch: int = 1) -> float:
    """Compiles, times steps if it has not before, and returns the seconds that it took."""
    from rich.console import Console

    started = time.perf_counter()
    with Console(stderr=True).status("Compiling, and timing steps"):
        llm.warm_up(batch)
    return time.perf_counter() - started
