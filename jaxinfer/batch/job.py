"""A job from its start to its output, through any number of interruptions."""

import contextlib
import itertools
import json
import logging
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxinfer.batch.columns import OPENAI_COLUMNS, Table, output_names, result_columns
from jaxinfer.batch.job_inputs import JobInputs
from jaxinfer.batch.journal import Journal, open_journal
from jaxinfer.batch.rows import Result, Row
from jaxinfer.batch.settings import BatchSettings
from jaxinfer.batch.storage import is_url, store, stored_digest, without_secrets
from jaxinfer.batch.writers import writer_for
from jaxinfer.digests import digest, file_digest
from jaxinfer.errors import JaxinferError, RequestError
from jaxinfer.filesystem import make_private
from jaxinfer.progress import Progress
from jaxinfer.tasks import Task

logger = logging.getLogger(__name__)

_SECONDS_PER_COMMIT = 1.0
_ERRORS_TO_LOG = 10


class Counts(NamedTuple):
    rows: int
    failed: int


class Job:
    """The journal has each row's result, by the row's number. The output is written from it once all are there.

    The journal's facts:
        settings, inputs: what the job is.
        models: each way in which the model has run; see `describe_model`.
        outputs: the digests of the files that jaxinfer has written as this output, and so may replace.
        counts: only once the output is in place.
    """

    def __init__(
        self, journal: Journal, scratch: Path, names: Sequence[str], output: str, settings: BatchSettings, task: Task
    ) -> None:
        self._scratch = scratch  # an empty folder, which lasts as long as this run
        self._journal = journal
        self._output = output
        self._noted: set[str] = set()
        self.rows_done = 0
        self.progress: Progress = lambda *_: None
        self._uncommitted: list[tuple[int, Result]] = []
        self._committed_at = time.monotonic()
        self._errors = 0
        self._inputs = JobInputs(names, settings, output, scratch / "inputs")
        self._digests = self._inputs.digests()
        self.survey = self._inputs.survey()
        settings.check_fits(task, is_openai=self.survey.is_openai)
        self._columns = OPENAI_COLUMNS if self.survey.is_openai else result_columns(settings, task, self.survey.columns)

    def begin(self, described: Mapping[str, Any], *, overwrite: bool) -> Counts | None:
        """Checks that this is the journal's job, or makes it so. Returns the counts if the job has finished before.

        `described` has each setting that can change a result, by the name that users know it by.
        """
        journal = self._journal
        present = self._own_output()
        described = json.loads(json.dumps(described))
        counts = journal.fact("counts")
        has_work_to_keep = present is not None if counts else not journal.is_empty
        if has_work_to_keep:
            change = _changed_setting(journal.fact("settings"), described)
            change = change or _changed_input(journal.fact("inputs"), self._digests)
            if not (change or counts):
                self.rows_done = journal.counts()[0]
                return None
            if not change and not (overwrite and Counts(*counts).failed):
                return Counts(*counts)
            if not overwrite:
                advice = "give the same as before to go on, or --overwrite to replace that job"
                raise RequestError(f"{without_secrets(self._output)} belongs to another job: {change}; {advice}")
        journal.record(settings=described, inputs=self._digests, models=[], counts=None, drops_results=True)
        return None

    @property
    def rows_left(self) -> int:
        return self.survey.rows - self.rows_done

    def note_model(self, description: str) -> None:
        """Logs how the model runs, the first time that it runs so."""
        if description in self._noted:
            return
        self._noted.add(description)
        logger.info("Rows run with %s", description)
        known = self._journal.fact("models")
        if description not in known:
            if known:
                logger.warning("Other rows of this job ran with %s, which may give other answers", known[-1])
            self._journal.record(models=[*known, description])

    def pending_rows(self) -> Iterator[Row]:
        """Yields the rows that have no result. A row that cannot be read gets its error here."""
        self.commit()
        finished = self._journal.numbers()
        next_finished = next(finished, None)
        for number, row in enumerate(self._inputs.rows()):
            while next_finished is not None and next_finished < number:  # it finished during this run
                next_finished = next(finished, None)
            if number == next_finished:
                continue
            if isinstance(row, Row):
                yield row
            elif self.survey.is_openai:
                self.add(number, {"error": {"code": "invalid_json_line", "message": str(row)}})
            else:
                self.add(number, {"error": str(row)})

    def add(self, number: int, result: Result) -> None:
        """Takes a row's result, and commits if it has not for a second. It logs the first errors."""
        self._uncommitted.append((number, result))
        self.rows_done += 1
        self.progress(self.rows_done, self.survey.rows)
        if error := result.get("error"):
            self._errors += 1
            if self._errors <= _ERRORS_TO_LOG:  # by repr, as an error may quote the row
                logger.warning("Row %d: %.300r", number + 1, error["message"] if isinstance(error, dict) else error)
        if time.monotonic() > self._committed_at + _SECONDS_PER_COMMIT:
            self.commit()

    def commit(self) -> None:
        self._journal.add(self._uncommitted)
        self._uncommitted = []
        self._committed_at = time.monotonic()

    def finish(self) -> Counts:
        """Writes the output, and empties the journal of its results."""
        journal = self._journal
        self.commit()
        counts = Counts(*journal.counts())
        if missing := self.survey.rows - counts.rows:
            raise JaxinferError(f"{missing} rows did not come back; the same command goes on with them")
        written = self._scratch / "output"
        writer_for(without_secrets(self._output))(self._table(), written)
        journal.record(outputs=[self._own_output(), file_digest(written)])
        store(written, self._output)
        journal.record(counts=counts, drops_results=True)
        return counts

    def _own_output(self) -> str | None:
        """The digest of the output, if there is one. Raises if that file is not the journal's own."""
        present = stored_digest(self._output)
        if present is not None and present not in (self._journal.fact("outputs") or ()):
            cause = "and this job did not write it, or it was changed since"
            raise RequestError(f"{without_secrets(self._output)} exists, {cause}; move it, or give another --output")
        return present

    def _table(self) -> Table:
        input_columns = [] if self.survey.is_openai else self.survey.columns
        names = output_names(self._columns, input_columns)

        def rows() -> Iterator[dict[str, Any]]:
            stored = self._inputs.stored_cells() if input_columns else itertools.repeat({})
            for result, cells in zip(self._journal.results(), stored, strict=False):
                yield cells | {name: result.get(key) for key, name in names.items()}

        columns = dict.fromkeys(input_columns) | {names[key]: kind for key, kind in self._columns.items()}
        return Table(rows, columns, [file.path for file in self._inputs.files.values() if file.is_parquet])


@contextlib.contextmanager
def open_job(names: Sequence[str], output: str, settings: BatchSettings, task: Task) -> Iterator[Job]:
    """Takes the job's folder for this process. It is beside the output, or for a URL, in the current folder."""
    from filelock import FileLock, Timeout

    label = without_secrets(output)
    writer_for(label)
    name = Path(label).name
    folder = Path(f".{name}.{digest(label, 8)}.job") if is_url(output) else Path(output).with_name(f".{name}.job")
    folder.parent.mkdir(parents=True, exist_ok=True)
    make_private(folder)
    try:
        lock = FileLock(folder / "lock").acquire(blocking=False)
    except Timeout:
        raise JaxinferError(f"another process is running the job of {label}") from None
    scratch = folder / "scratch"
    with lock:
        shutil.rmtree(scratch, ignore_errors=True)  # first, as it may be what fills the disk
        scratch.mkdir()
        has_nothing_to_keep = False
        try:
            with open_journal(folder / "journal.sqlite") as journal:
                job = None
                try:
                    yield (job := Job(journal, scratch, names, output, settings, task))
                finally:
                    if job:
                        job.commit()  # also on Ctrl-C
                    has_nothing_to_keep = journal.is_empty and not journal.fact("outputs")
        finally:
            shutil.rmtree(folder if has_nothing_to_keep else scratch, ignore_errors=True)


def _changed_setting(before: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    for name in {**before, **now}:
        if json.dumps(before.get(name)) != json.dumps(now.get(name)):  # the order of a schema's keys counts
            was, is_now = (f"{side[name]!r:.200}" if name in side else "not given" for side in (before, now))
            return f"{name} was {was}, and is {is_now}" if was != is_now else f"{name} has changed"
    return None


def _changed_input(before: Sequence[Sequence[str]], now: Sequence[Sequence[str]]) -> str | None:
    """Compares files' names and digests. A file may move, or get another name."""
    if [content for _, content in before] == [content for _, content in now]:
        return None
    contents_before = {content for _, content in before}
    contents_now = {content for _, content in now}
    for label, content in now:
        if content not in contents_before:
            return f"the input {label} {'has changed' if any(label == known for known, _ in before) else 'is new'}"
    missing = [label for label, content in before if content not in contents_now]
    return f"the input {missing[0]} is missing" if missing else "the inputs are in another order or number"
