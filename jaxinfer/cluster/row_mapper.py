"""The class for Ray Data's `map_batches`. Importing this needs neither Ray nor Arrow."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxinfer.batch.columns import output_names, result_columns
from jaxinfer.batch.rows import Row
from jaxinfer.batch.settings import BatchSettings
from jaxinfer.batch.worker import make_worker
from jaxinfer.cluster.resources import take_assigned_share
from jaxinfer.errors import needing_extra
from jaxinfer.inputs.parquet import arrow_rows, with_empty_as_none
from jaxinfer.llm import LLM


class RowMapper:
    """Adds the columns of `jaxinfer batch` to an Arrow table, with the same values.

    Args:
        load_llm: a function that returns the `LLM`. It is called in the worker.
        settings: what to do to each row.
    """

    def __init__(self, load_llm: Callable[[], LLM], settings: BatchSettings | None = None) -> None:
        take_assigned_share()
        self._settings = settings or BatchSettings()
        llm = load_llm()
        self._task = llm.task
        self._worker = make_worker(llm, self._settings)

    def __call__(self, batch: Any) -> Any:
        """Takes a `pyarrow.Table`, or what `pyarrow.table` takes, such as a dict of columns. Returns a table."""
        with needing_extra("parquet", "RowMapper"):
            import pyarrow

            from jaxinfer.batch.arrow_tables import result_array, without_unfit

        table = batch if isinstance(batch, pyarrow.Table) else pyarrow.table(batch)
        self._settings.check_columns(table.column_names, "the table")
        rows = (Row(number, with_empty_as_none(cells), Path()) for number, cells in enumerate(arrow_rows(table)))
        columns = result_columns(self._settings, self._task, table.column_names)
        results = [without_unfit(result, columns) for _, result in sorted(self._worker(rows))]
        for key, name in output_names(columns, table.column_names).items():
            table = table.append_column(name, result_array([result.get(key) for result in results], columns[key]))
        return table
