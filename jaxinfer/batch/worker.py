"""Chooses the work that a job's settings and its model call for, and runs rows through it."""

import functools
from collections.abc import Callable, Iterable, Iterator

from jaxinfer.batch.encoding import Embedding, Reranking, encode_rows
from jaxinfer.batch.generation import Answering, Scoring
from jaxinfer.batch.rows import Result, Row
from jaxinfer.batch.scheduling import run_rows
from jaxinfer.batch.settings import BatchSettings
from jaxinfer.errors import ModelError, needing_extra
from jaxinfer.llm import LLM

Worker = Callable[[Iterable[Row]], Iterator[tuple[int, Result]]]  # gives each row's number and result, in any order


def make_worker(llm: LLM, settings: BatchSettings, openai_name: str | None = None) -> Worker:
    """With `openai_name`, the rows are lines of OpenAI's batch format, which call the model by that name."""
    settings.check_fits(llm.task, is_openai=openai_name is not None)
    if llm.task == "generate" and (len(llm.engines) > 1 or llm.engine.placement.spans_hosts):
        raise ModelError("a batch job's model must be one replica on one host; Ray runs several")
    if openai_name is not None:
        return _openai_worker(llm, settings, openai_name)
    if llm.task == "generate":
        task = (Scoring if settings.score else Answering)(llm.engine.inputs, settings)
        return functools.partial(run_rows, llm.engine, task)
    runner = llm.runner_to(llm.task)
    return functools.partial(encode_rows, runner, (Embedding if llm.task == "embed" else Reranking)(runner, settings))


def describe_model(llm: LLM) -> str:
    """What can change a result, and follows from the machine rather than from the job's settings."""
    model = llm.model if llm.task == "generate" else llm.encoder
    return f"{model.precision}, route {model.route.arithmetic}, {llm.context_length} tokens of context"


def _openai_worker(llm: LLM, settings: BatchSettings, name: str) -> Worker:
    with needing_extra("serve", "OpenAI's batch format"):
        from jaxinfer.batch.openai_lines import EmbeddingLines, GenerationLines

    if llm.task == "generate":
        return functools.partial(run_rows, llm.engine, GenerationLines(llm, settings, name))
    return functools.partial(encode_rows, llm.runner_to("embed"), EmbeddingLines(llm, settings, name))
