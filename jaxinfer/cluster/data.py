"""Runs a batch job's rows through Ray Data. The journal and the output stay with the process that calls this."""

import itertools
import logging
import pickle
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import ray

from jaxinfer.batch.job import Job
from jaxinfer.batch.rows import Row
from jaxinfer.batch.worker import Worker, describe_model
from jaxinfer.cluster.resources import take_assigned_share
from jaxinfer.errors import JaxinferError
from jaxinfer.host import keep_freed_memory
from jaxinfer.llm import LLM

logger = logging.getLogger(__name__)

_FEWEST_ROWS_PER_TASK = 64
_MOST_ROWS_PER_TASK = 1024  # a lost worker loses its tasks' rows, and a batch runs empty at the end of each task
_FEWEST_TASKS_PER_WORKER = 8
_MOST_TASKS_PER_WORKER = 256  # in a round, which loads the model again
_MOST_FAILURES = 3


class Pool(NamedTuple):
    workers: int
    cpus: float  # of each worker
    gpus: int


def plan_pool(cpus_per_worker: int | None) -> Pool:
    """A worker for each GPU. Without GPUs, a worker has as many cores as the smallest node, unless that is given."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if gpus := sum(int(node.get("GPU", 0)) for node in nodes):
        return Pool(gpus, cpus_per_worker or 0, 1)
    sizes = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    cpus = cpus_per_worker or min(sizes, default=1)
    if not (workers := sum(size // cpus for size in sizes)):
        raise JaxinferError(f"no node of the Ray cluster has {cpus} CPUs")
    return Pool(workers, cpus, 0)


class _Actor:
    """Takes pickled rows, as their cells need have no common type. Gives their pickled results."""

    def __init__(self, load_llm: Callable[[], LLM], make_worker: Callable[[LLM], Worker]) -> None:
        take_assigned_share()
        self._error = None
        try:
            llm = load_llm()
            self._worker = make_worker(llm)
            self._model = describe_model(llm)
            keep_freed_memory()
        except JaxinferError as error:  # Ray would bury its message in a traceback
            self._error = str(error)

    def __call__(self, batch: Any) -> Any:
        if self._error:
            return pa.table({"outcome": [pickle.dumps(JaxinferError(self._error))]})
        results = list(self._worker(map(pickle.loads, batch["row"].to_pylist())))
        return pa.table({"outcome": [pickle.dumps((self._model, results))]})


def run_on_ray(
    job: Job, load_llm: Callable[[], LLM], make_worker: Callable[[LLM], Worker], cpus_per_worker: int | None
) -> None:
    """Gives the job the results of the rows that it has left.

    The rows go to Ray in rounds, so that its object store never holds them all. Each round uses the nodes that are
    alive then, and a lost worker ends its round: Ray itself would wait for a new node, for ever if none comes.
    """
    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # `max_restarts`; hence the bound on Ray
    rows = job.pending_rows()
    failures = 0
    while True:
        pool = plan_pool(cpus_per_worker)
        if not (blocks := _put_blocks(rows, job.rows_left, pool.workers)):
            return
        logger.info("Ray workers: %d, each with %s", pool.workers, "a GPU" if pool.gpus else f"{pool.cpus} CPUs")
        done_before = job.rows_done
        try:
            _run_round(job, blocks, pool, [load_llm, make_worker])
        except ray.exceptions.RayError as error:
            failures = 1 if job.rows_done > done_before else failures + 1
            cause = str(error).strip().splitlines()[-1]
            if failures == _MOST_FAILURES:
                raise JaxinferError(f"Ray's workers failed {failures} times in a row: {cause:.300}") from error
            logger.warning("A worker failed, and its rows run again: %.300s", cause)
            rows = job.pending_rows()


def _put_blocks(rows: Iterator[Row], rows_left: int, workers: int) -> list[Any]:
    """Puts a round's rows in Ray's object store, with a block for each task."""
    rows_per_task = rows_left // (workers * _FEWEST_TASKS_PER_WORKER)
    rows_per_task = min(max(rows_per_task, _FEWEST_ROWS_PER_TASK), _MOST_ROWS_PER_TASK)
    pickled = map(pickle.dumps, rows)
    blocks: list[Any] = []
    while len(blocks) < workers * _MOST_TASKS_PER_WORKER and (chunk := list(itertools.islice(pickled, rows_per_task))):
        blocks.append(ray.put(pa.table({"row": pa.array(chunk, pa.large_binary())})))
    return blocks


def _run_round(job: Job, blocks: list[Any], pool: Pool, actor_arguments: list[Any]) -> None:
    outcomes = ray.data.from_arrow_refs(blocks).map_batches(
        _Actor,
        fn_constructor_args=actor_arguments,
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=pool.workers, max_size=pool.workers),
        num_cpus=pool.cpus,
        num_gpus=pool.gpus,
        max_restarts=0,
    )
    for block in outcomes.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for outcome in map(pickle.loads, block["outcome"].to_pylist()):
            if isinstance(outcome, JaxinferError):
                raise outcome
            model, results = outcome
            job.note_model(model)
            for number, result in results:
                job.add(number, result)
        job.commit()
