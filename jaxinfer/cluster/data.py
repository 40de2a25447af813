"""Runs a batch job's rows through Ray Data. The journal and the output stay with the process that calls this."""

import itertools
import logging
import pickle
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet
import ray

from jaxinfer.batch.job import Job
from jaxinfer.batch.rows import Result, Row
from jaxinfer.batch.worker import Worker, describe_model
from jaxinfer.cluster.resources import take_assigned_share
from jaxinfer.errors import JaxinferError
from jaxinfer.host import keep_freed_memory
from jaxinfer.llm import LLM

logger = logging.getLogger(__name__)

_FEWEST_ROWS_PER_TASK = 64
_MOST_ROWS_PER_TASK = 1024  # a lost worker loses its tasks' rows, and a batch runs empty at the end of each task
_TASKS_PER_WORKER = 8
_SPOOL_SCHEMA = pa.schema({"row": pa.binary()})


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
) -> Iterator[tuple[int, Result]]:
    """Yields the number and the result of each row that the job has left."""
    pool = plan_pool(cpus_per_worker)
    logger.info("Ray workers: %d, each with %s", pool.workers, "a GPU" if pool.gpus else f"{pool.cpus} CPUs")
    rows_per_task = job.rows_left // (pool.workers * _TASKS_PER_WORKER)
    rows_per_task = min(max(rows_per_task, _FEWEST_ROWS_PER_TASK), _MOST_ROWS_PER_TASK)
    spool = job.scratch.absolute() / "rows.parquet"
    if not _write_spool(job.pending_rows(), spool):
        return

    ray.data.DataContext.get_current().enable_progress_bars = False
    # The scheme makes Ray read on this node, so the nodes need share no disk. The workers hold all of the CPUs.
    rows = ray.data.read_parquet(f"local://{spool}", num_cpus=0)
    outcomes = rows.repartition(target_num_rows_per_block=rows_per_task).map_batches(
        _Actor,
        fn_constructor_args=[load_llm, make_worker],
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=pool.workers),
        num_cpus=pool.cpus,
        num_gpus=pool.gpus,
    )
    for block in outcomes.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for outcome in map(pickle.loads, block["outcome"].to_pylist()):
            if isinstance(outcome, JaxinferError):
                raise outcome
            model, results = outcome
            job.note_model(model)
            yield from results


def _write_spool(rows: Iterable[Row], path: Path) -> int:
    """Returns the number of rows."""
    count = 0
    pickled = map(pickle.dumps, rows)
    with pyarrow.parquet.ParquetWriter(path, _SPOOL_SCHEMA) as writer:
        while chunk := list(itertools.islice(pickled, _MOST_ROWS_PER_TASK)):
            writer.write_table(pa.table([chunk], _SPOOL_SCHEMA.names).cast(_SPOOL_SCHEMA))
            count += len(chunk)
    return count
