"""What a command does before its first token, with progress on stderr."""

import contextlib
import functools
import gc
import glob
import logging
import re
import signal
import time
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sized
from typing import TYPE_CHECKING, Any

import click

from jaxinfer.cache_files import trim_cache
from jaxinfer.cgroups import cpu_quota
from jaxinfer.cli.devices import make_mesh
from jaxinfer.cli.options import refuse_unused
from jaxinfer.errors import prefix_errors_with
from jaxinfer.hardware import interleave_memory
from jaxinfer.host import cache_folder, limit_thread_pools
from jaxinfer.inputs.layouts import DataRow
from jaxinfer.progress import Progress
from jaxinfer.sampling_params import SamplingParams

if TYPE_CHECKING:
    from jaxinfer.hub import Source
    from jaxinfer.llm import LLM
    from jaxinfer.tasks import Task

_SECONDS_PER_LINE = 30
_OBJECTS_PER_COLLECTION = 100_000
_OBJECTS_PER_COLLECTION_WHILE_SERVING = 2000


def note(message: str) -> None:
    click.secho(message, err=True, dim=True)


class _NoteHandler(logging.Handler):
    """Writes the library's log messages to stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def collect_garbage_promptly() -> None:
    """A finished request can be part of a reference cycle, which keeps its prompt and pictures until a collection."""
    gc.freeze()  # so that a collection skips the many objects from starting
    gc.collect()  # which also makes the collector forget how many there were
    gc.set_threshold(_OBJECTS_PER_COLLECTION_WHILE_SERVING)


def configure_process() -> None:
    """Sets up logging and the caches of compiled code, which the library leaves to its caller."""
    gc.set_threshold(_OBJECTS_PER_COLLECTION)  # importing and tracing make many objects, and keep most of them
    if cpu_quota():
        limit_thread_pools()
    trim_cache()
    import jax

    from jaxinfer.engine.executable_cache import executable_cache

    if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    logger = logging.getLogger("jaxinfer")
    logger.handlers = [_NoteHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    interleave_memory()  # before JAX starts its threads
    executable_cache.runs_only_our_code = True
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        warnings.showwarning = functools.partial(_repair_cache_or_warn, warnings.showwarning)


def _repair_cache_or_warn(show: Callable[..., None], message: Warning | str, *rest: Any, **options: Any) -> None:
    """Stands in for `warnings.showwarning`, and deletes a compilation cache entry that JAX warns is damaged.

    JAX compiles such a program again, but writes the entry only where there is no file.
    """
    if damaged := re.match(r"Error reading persistent compilation cache entry for '(.*?)'", str(message)):
        note(f"The compiled program {damaged[1]} is damaged, so it is made again")
        for path in (cache_folder() / "xla").glob(f"{glob.escape(damaged[1])}-*"):
            path.unlink(missing_ok=True)
    else:
        show(message, *rest, **options)


@contextlib.contextmanager
def stages(*, in_logs: bool = True, self_logging: Container[str] = ()) -> Iterator[Callable[[str], Progress]]:
    """Yields a function from a stage's name to the `Progress` callback that draws that stage's bar.

    Without a terminal, a line is written now and then instead, unless `in_logs` is false or the stage is in
    `self_logging`.
    """
    import rich.progress
    from rich.console import Console

    console = Console(stderr=True)
    # No auto-refresh, as its thread would take a core from the model.
    bar = rich.progress.Progress(console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)
    task = bar.add_task("")
    last_line_at = time.monotonic()

    def show(name: str, done: int, total: int) -> None:
        nonlocal last_line_at
        bar.start()  # no sooner, as a download draws a bar of its own
        if name != bar.tasks[0].description:
            bar.reset(task, description=name)
        bar.update(task, completed=done, total=total, refresh=True)
        is_due = done == total or time.monotonic() > last_line_at + _SECONDS_PER_LINE
        if in_logs and bar.disable and is_due and name not in self_logging:
            last_line_at = time.monotonic()
            note(f"{name}: {done} of {total}")

    try:
        yield lambda name: functools.partial(show, name)
    finally:
        bar.live.stop()


def describe(llm: "LLM", options: Mapping[str, Any]) -> str:
    devices = f" on {shards} devices" if (shards := llm.model.placement.shards) > 1 else ""
    name = f"{options['model']} with {options['lora']}" if options.get("lora") else options["model"]
    return f"{name}: {llm.model.precision}, route {llm.model.route.description}{devices}, draft {llm.draft}"


def load_llm(options: Mapping[str, Any], source: "Source | None" = None) -> "LLM":
    """Loads a generative model. `source` is the model of `options`, if the caller has opened it already."""
    if options["cache_dir"] is None:
        refuse_unused("cache_dir_gb", when="without --cache-dir")
    configure_process()
    from jaxinfer.llm import LLM

    gc.collect()  # frees any earlier model, before this model's needs are checked against free memory
    arguments = {**options, "model": source or options["model"]}
    mesh = make_mesh(arguments.pop("tensor_parallel"))
    with stages(in_logs=False) as stage:
        llm = LLM(**arguments, task="generate", mesh=mesh, progress=stage("Loading weights"))
    note(describe(llm, options))
    if llm.context_length < (context := llm.model.config.context_length):
        note(f"The cache holds {llm.cache_tokens} of the model's {context} tokens of context; see --cache-tokens")
    elif (longest := llm.model.config.longest_context) and options["max_model_len"] is None:
        note(
            f"The context is the {context} tokens that LongRoPE's short factors serve; --max-model-len allows {longest}"
        )
    return llm


def load_encoder_llm(source: "Source", task: "Task", options: Mapping[str, Any]) -> "LLM":
    """Loads an embedding model or a reranker, and compiles it. `options` are those of `LLM`."""
    configure_process()
    from jaxinfer.llm import LLM

    llm = LLM(source, task=task, **options)
    llm.warm_up()
    encoder = llm.encoder
    result = f"{' and '.join(encoder.head.pooling)} pooling to {encoder.dimensions} dimensions"
    facts = f"{result if task == 'embed' else 'reranker'}, up to {llm.context_length} tokens"
    note(f"{source.name}: {encoder.precision}, route {encoder.route.description}, {facts}")
    return llm


def note_ignored_columns(columns: Iterable[str], place: str, noted: set[str]) -> None:
    """Names the columns of the row at `place` that are not in `noted` yet, and adds them to it."""
    if new_columns := sorted(set(columns) - noted):
        noted.update(new_columns)
        note(f"Ignoring {', '.join(f'{column!a:.80}' for column in new_columns)} in {place.rpartition(', ')[0]}")


def check_reads_pictures(llm: "LLM", images: Sized) -> None:
    if images and not llm.reads_pictures:
        raise click.UsageError(
            "--image needs a model that reads pictures, and this one does not; for GGUF, see --mmproj"
        )


def check_prompts(llm: "LLM", prompts: Iterable[DataRow], *, raw: bool = False) -> None:
    """Fails on any bad prompt before a long job starts."""
    for prompt in prompts:
        with prefix_errors_with(prompt.place):
            llm.stream(prompt.for_model(raw=raw), **prompt.options).close()


def warm_up(llm: "LLM", batch: int = 1, tokens: int = 1, params: SamplingParams | None = None) -> float:
    """Compiles for `params`, or for any settings if None, and times steps if not yet timed. Returns the seconds."""
    from rich.console import Console

    from jaxinfer.engine import warm_up as engine_warm_up

    started = time.perf_counter()
    with Console(stderr=True).status("Compiling, and timing steps"):
        engine_warm_up.warm_up(llm.engine, batch, tokens, [params or SamplingParams()], any_settings=params is None)
    return time.perf_counter() - started
