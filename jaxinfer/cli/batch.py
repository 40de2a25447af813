"""`jaxinfer batch`."""

import contextlib
import functools
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxinfer.batch.settings import EXTRAS, BatchSettings
from jaxinfer.cli.options import (
    ENCODER_OPTIONS,
    INPUT_FILE,
    SectionedCommand,
    base_name,
    fields_option,
    lora_arguments,
    named_lora_options,
    read_fields,
    read_schema,
    refuse_unused,
    sampling_options,
    single_option,
    was_given,
)
from jaxinfer.cli.startup import collect_garbage_promptly, configure_process, load_encoder_llm, load_llm, note
from jaxinfer.digests import file_digest
from jaxinfer.host import keep_freed_memory
from jaxinfer.hub import Source, content_id, full_name, open_source
from jaxinfer.inputs.tables import column_key
from jaxinfer.progress import Progress
from jaxinfer.tasks import Task, choose_task

if TYPE_CHECKING:
    from jaxinfer.batch.job import Job

# The other options of the model change the speed, and no answer.
_OPTIONS_THAT_CHANGE_ANSWERS = ("quant", "dtype", "kv_dtype", "max_model_len", "chat_template", "max_picture_tokens")
_SECONDS_PER_LINE = 30
_SECONDS_PER_REFRESH = 0.25


@click.command(cls=SectionedCommand)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@single_option("-o", "--output", required=True, metavar="FILE", help="A .jsonl, .csv or .parquet file to write.")
@single_option("--template", metavar="TEXT", help='Build the prompt from columns, as in "{title}: {review}".')
@fields_option
@single_option("--system", metavar="TEXT", help="A system prompt, for each row that has none of its own.")
@click.option("--raw", is_flag=True, help="Continue the text as it is, with no chat template.")
@single_option(
    "--json-schema", "schema_file", type=INPUT_FILE, help="Answer in this schema, with a column for each field."
)
@single_option("--regex", metavar="PATTERN", help="Answer with text that matches this regular expression.")
@click.option("--include", type=click.Choice(EXTRAS), multiple=True, help="A further column. May be repeated.")
@click.option("--score", is_flag=True, help="Give the log-probability of each row's reply or text.")
@click.option("--embed", is_flag=True, help="Embed with a generative model. An embedding model needs no flag.")
@single_option("--prompt-name", metavar="NAME", help="For an embedding model: a prompt in its files, such as query.")
@click.option("--dimensions", type=int, help="For an embedding model: keep only this many dimensions.")
@single_option("--query", metavar="TEXT", help="For a reranker: a template for the query.  [default: {query}]")
@click.option("--truncate", is_flag=True, help="For an embedding model or a reranker: cut a text that is too long.")
@click.option("--name", help="The model's name in OpenAI's batch format; by default that of -m.")
@click.option("--overwrite", is_flag=True, help="Replace this output's job if it differs, or has failed rows.")
@single_option("--ray", "ray_address", metavar="ADDRESS", help="Run on a Ray cluster: HOST:PORT, auto, or local.")
@click.option("--cpus-per-worker", type=click.IntRange(min=1), help="With --ray. By default, the smallest node's.")
@sampling_options()
@named_lora_options
def batch(
    inputs: tuple[str, ...],
    output: str,
    fields: tuple[str, ...],
    schema_file: Path | None,
    regex: str | None,
    include: tuple[str, ...],
    embed: bool,
    loras: dict[str, str],
    name: str | None,
    overwrite: bool,
    ray_address: str | None,
    cpus_per_worker: int | None,
    sampling: dict[str, Any],
    model: dict[str, Any],
    **row_settings: Any,
) -> None:
    """Answer, embed or score every row of each INPUT: a file, a folder or a pattern.

    If the job is stopped, the same command goes on with it.
    """
    sampling = {key: value for key, value in sampling.items() if was_given(key)}
    if schema_file:
        sampling["json_schema"] = read_schema(schema_file)
    if regex is not None:
        sampling["regex"] = regex
    settings = BatchSettings(**row_settings, fields=read_fields(fields), sampling=sampling, include=sorted({*include}))
    if settings.raw:
        refuse_unused("system", when="with --raw")
    if ray_address is None:
        refuse_unused("cpus_per_worker", when="without --ray")
    else:
        refuse_unused("tensor_parallel", "cache_dir", "cache_dir_gb", when="with --ray")
    source = open_source(model["model"])
    task = choose_task(source, "embed" if embed else None)
    if task != "generate":
        refuse_unused(*model.keys() - {"model", *ENCODER_OPTIONS}, "loras", when="without a generative model")

    configure_process()
    from jaxinfer.batch.job import open_job

    started = time.perf_counter()
    with open_job(inputs, output, settings, task) as job:
        if not job.survey.is_openai:
            refuse_unused("name", when="on rows that are not in OpenAI's batch format")
            settings = _with_adapter(settings, loras, job.survey.columns)
        openai_name = base_name(name, model["model"], loras) if job.survey.is_openai else None
        described = _describe_settings(settings, model, loras) | {"the model": content_id(source), "the task": task}
        if counts := job.begin(described | ({"--name": openai_name} if openai_name else {}), overwrite=overwrite):
            note(f"This job has finished before{'; --overwrite runs it again' if counts.failed else ''}")
        else:
            if job.rows_done:
                note(f"Going on after {job.rows_done} of {job.survey.rows} rows")
            if job.rows_left:
                options = model | lora_arguments(loras) | {"throughput": True}
                options = options if task == "generate" else {key: model[key] for key in ENCODER_OPTIONS}
                _run(job, source, task, options, settings, openai_name, ray_address, cpus_per_worker)
            counts = job.finish()
    seconds = time.perf_counter() - started
    note(f"{counts.rows} rows: {counts.rows - counts.failed} succeeded and {counts.failed} failed, in {seconds:.1f} s")
    if counts.failed:
        sys.exit(1)


def _with_adapter(settings: BatchSettings, loras: Mapping[str, str], columns: Iterable[str]) -> BatchSettings:
    """Gives the one adapter to every row, unless the rows choose theirs."""
    if loras.keys() <= {""} or (
        settings.template is None and {"lora", "sampling_params"} & set(map(column_key, columns))
    ):
        return settings
    if len(loras) > 1:
        raise click.UsageError("several adapters need a column `lora` that chooses one, and no --template")
    return replace(settings, sampling={**settings.sampling, "lora": next(iter(loras))})


def _describe_settings(settings: BatchSettings, model: Mapping[str, Any], loras: Mapping[str, str]) -> dict[str, Any]:
    """The settings that are given and can change an answer, by their options' names."""
    values = {key: value for key, value in vars(settings).items() if value and key != "sampling"}
    values |= settings.sampling
    values |= {key: model[key] for key in _OPTIONS_THAT_CHANGE_ANSWERS if model[key] is not None}
    if model["mmproj"]:
        values["mmproj"] = file_digest(model["mmproj"])
    if loras:
        values["loras"] = {name: content_id(open_source(loras[name], "adapter_config.json")) for name in sorted(loras)}
    return {"--field" if key == "fields" else f"--{key.replace('_', '-')}": value for key, value in values.items()}


def _run(
    job: "Job",
    source: Source,
    task: Task,
    options: dict[str, Any],
    settings: BatchSettings,
    openai_name: str | None,
    ray_address: str | None,
    cpus_per_worker: int | None,
) -> None:
    from jaxinfer.batch.worker import describe_model, make_worker
    from jaxinfer.cluster.connection import connected_to
    from jaxinfer.llm import LLM

    worker_for = functools.partial(make_worker, settings=settings, openai_name=openai_name)
    if ray_address is None:
        llm = load_llm(options, source) if task == "generate" else load_encoder_llm(source, task, options)
        worker = worker_for(llm)
        job.note_model(describe_model(llm))
        collect_garbage_promptly()
        keep_freed_memory()
        with _progress_bar(job.rows_done) as job.progress:
            for number, result in worker(job.pending_rows()):
                job.add(number, result)
        return
    with connected_to(ray_address), _progress_bar(job.rows_done) as job.progress:
        from jaxinfer.cluster.data import run_on_ray

        load = functools.partial(LLM, full_name(source), task=task, **_for_other_nodes(options))
        run_on_ray(job, load, worker_for, cpus_per_worker)


def _for_other_nodes(options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `LLM`, with absolute paths, as a worker starts in another folder."""

    def absolute(name: Any) -> Any:
        return str(Path(name).absolute()) if name and Path(name).exists() else name

    arguments = {key: value for key, value in options.items() if key not in ("model", "tensor_parallel")}
    arguments |= {key: absolute(options[key]) for key in ("draft", "mmproj", "lora") if key in options}
    if "loras" in options:
        arguments["loras"] = {name: absolute(folder) for name, folder in options["loras"].items()}
    return arguments


@contextlib.contextmanager
def _progress_bar(done_before: int) -> Iterator[Progress]:
    """Shows the rows that are done, their rate and the time left. Without a terminal, it writes a line now and then."""
    import rich.progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = rich.progress.BarColumn(), rich.progress.TextColumn("{task.description}")
    bar = rich.progress.Progress(*columns, console=console, auto_refresh=False, disable=not console.is_terminal)
    task = bar.add_task("")
    started_at = shown_at = time.monotonic()

    def show(done: int, total: int) -> None:
        nonlocal shown_at
        now = time.monotonic()
        is_due = now > shown_at + (_SECONDS_PER_LINE if bar.disable else _SECONDS_PER_REFRESH)
        if not (is_due or done == total):
            return
        shown_at = now
        rate = (done - done_before) / (now - started_at)
        line = f"{done} of {total} rows, {rate:.1f} a second, {timedelta(seconds=round((total - done) / rate))} left"
        bar.update(task, completed=done, total=total, description=line, refresh=True)
        if bar.disable:
            note(line)

    if not bar.disable:
        bar.start()
    try:
        yield show
    finally:
        bar.live.stop()
