"""A job that is stopped goes on, and harms no other file."""

import contextlib
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock

from jaxinfer.batch import job
from jaxinfer.batch.generation import Answering
from tests.batch.tables import read_lines, reviews, write_lines
from tests.checkpoints import copy_checkpoint, edit_tensors

OPTIONS = "--template", "{title}: {review}", "--max-tokens", 4, "--temperature", 1
JOB = "in.jsonl", "-o", "out.jsonl", *OPTIONS


@pytest.fixture
def started(monkeypatch):
    """The numbers of the rows that start. The row that would be the seventh of them stops the job instead."""
    numbers = []
    start = Answering.start

    def counted(task, row):
        numbers.append(row.number)
        if len(numbers) == 7:
            raise OSError("stopped")
        return start(task, row)

    monkeypatch.setattr(Answering, "start", counted)
    return numbers


@pytest.fixture
def stopped(batch, started):
    write_lines("in.jsonl", reviews(12))
    assert "stopped" in batch(*JOB).stderr
    assert not Path("out.jsonl").exists()


def test_the_same_command_goes_on_wherever_its_files_are(batch, stopped, started, tiny, tmp_path, monkeypatch):
    moved = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-moved"))
    monkeypatch.chdir(moved)
    result = batch(*JOB, "--draft", "lookup", model=copy_checkpoint(tiny, moved))
    done = 12 - len(started[7:])
    assert done >= 3 and f"Going on after {done} of 12 rows" in result.stderr
    batch("in.jsonl", "-o", "whole.jsonl", *OPTIONS)
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()

    started.clear()
    assert "finished before" in batch(*JOB).stderr and not started


def test_another_job_is_refused_with_the_change(batch, stopped, editable):
    assert "--seed was not given, and is 3" in batch(*JOB, "--seed", 3).stderr
    assert "--max-tokens was 4, and is 5" in batch(*JOB, "--max-tokens", 5).stderr
    assert "--quant was not given, and is 'int8'" in batch(*JOB, "--quant", "int8").stderr
    edit_tensors(editable, lambda tensors: tensors["model.norm.weight"].fill(1))
    assert "the model was" in batch(*JOB, model=editable).stderr
    write_lines("more.jsonl", reviews(1))
    assert "the input more.jsonl is new" in batch("more.jsonl", *JOB).stderr
    write_lines("in.jsonl", reviews(3))
    assert "the input in.jsonl has changed" in batch(*JOB).stderr
    assert batch(*JOB, "--overwrite").exit_code == 0 and len(read_lines("out.jsonl")) == 3
    assert batch(*JOB, "--seed", 3).exit_code == 1
    assert batch(*JOB, "--seed", 3, "--overwrite").exit_code == 0


def test_a_file_that_the_job_did_not_write_is_kept(batch, monkeypatch):
    write_lines("in.jsonl", reviews(2))
    assert "both an input and the output" in batch("in.jsonl", "-o", "in.jsonl").stderr
    assert batch(".", *JOB[1:]).exit_code == 0
    assert "finished before" in batch(".", *JOB[1:]).stderr  # so the output has not become an input
    Path("out.jsonl").write_text("mine")
    assert "did not write it" in batch(*JOB, "--overwrite").stderr

    Path("out.jsonl").rename("kept")
    monkeypatch.setattr(job.Job, "note_model", lambda *_: Path("kept").rename("out.jsonl"))  # while the job runs
    assert "did not write it" in batch(*JOB).stderr
    assert Path("out.jsonl").read_text() == "mine"


def test_an_input_that_changes_stops_the_job(batch, monkeypatch):
    write_lines("in.jsonl", reviews(2))
    monkeypatch.setattr(job.Job, "note_model", lambda *_: write_lines("in.jsonl", reviews(3)))
    assert "was changed while the job ran" in batch(*JOB).stderr


def test_a_second_process_and_a_newer_journal_are_refused(batch, stopped):
    with FileLock(".out.jsonl.job/lock"):
        assert "another process" in batch(*JOB).stderr
    with contextlib.closing(sqlite3.connect(".out.jsonl.job/journal.sqlite")) as journal:
        journal.execute("PRAGMA user_version = 2")
    assert "newer jaxinfer" in batch(*JOB).stderr


def test_a_journal_of_version_1_goes_on(batch):
    """Its first row's answer is none that the model would give."""
    released = Path(__file__).parents[1] / "released"
    shutil.copytree(released / "job-v1", ".", dirs_exist_ok=True)
    result = batch("in.jsonl", "-o", "out.jsonl", *OPTIONS, model=released / "8c42b16/checkpoint")
    assert "Going on after 1 of 2 rows" in result.stderr
    assert [row["answer"] == "stored" for row in read_lines("out.jsonl")] == [True, False]


def test_an_output_at_a_url(batch):
    write_lines("in.jsonl", reviews(2))
    to_url = "in.jsonl", "-o", f"file://{Path('far.jsonl').absolute()}", *OPTIONS
    assert batch(*JOB).exit_code == batch(*to_url).exit_code == 0
    assert Path("far.jsonl").read_bytes() == Path("out.jsonl").read_bytes()
    Path("far.jsonl").write_text("mine")
    assert "did not write it" in batch(*to_url).stderr


def command(tiny, output):
    arguments = "in.jsonl", "-o", output, *OPTIONS, "-m", tiny, "--draft", "none"
    return [sys.executable, "-m", "jaxinfer", "batch", *map(str, arguments)]


def rows_done(output):
    with contextlib.suppress(sqlite3.Error):
        address = f"file:.{output}.job/journal.sqlite?mode=ro"
        with contextlib.closing(sqlite3.connect(address, uri=True)) as journal:
            return journal.execute("SELECT count(*) FROM results").fetchone()[0]
    return 0


@pytest.mark.slow
def test_a_job_that_is_killed_again_and_again_gives_the_same_bytes(tiny, tmp_path, monkeypatch):
    """The last kills come while the output is being written."""
    monkeypatch.chdir(tmp_path)
    rows = 100_000
    chance = random.Random(0)
    write_lines("in.jsonl", reviews(rows))
    whole = subprocess.Popen(command(tiny, "whole.parquet"))
    for index, moment in enumerate([*sorted(chance.sample(range(rows * 97 // 100), 18)), rows, rows]):
        arguments = [*command(tiny, "out.parquet"), "--max-batch", str(chance.choice([16, 32]))]
        # A shell's background job ignores SIGINT, and so would its children.
        process = subprocess.Popen(["env", "--default-signal=INT", *arguments])
        while process.poll() is None and rows_done("out.parquet") < moment:
            time.sleep(0.05)
        while process.poll() is None and moment == rows and not Path(".out.parquet.job/scratch/output").exists():
            time.sleep(0.01)
        time.sleep(chance.random() * (0.1 if moment == rows else 1))
        process.send_signal(number := signal.SIGINT if index % 5 == 2 else signal.SIGKILL)
        assert process.wait() == -number
        Path(".out.parquet.job/scratch/output").unlink(missing_ok=True)  # or the next kill would not wait for its own
    subprocess.run(command(tiny, "out.parquet"), check=True)
    assert whole.wait() == 0
    assert Path("out.parquet").read_bytes() == Path("whole.parquet").read_bytes()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it mounts a small disk in a namespace")
def test_a_full_disk_loses_nothing(tiny, tmp_path, monkeypatch):
    """The disk fills up in the journal, and then in the output."""
    monkeypatch.chdir(tmp_path)
    write_lines("in.jsonl", reviews(3000))
    script = """mkdir disk && mount -t tmpfs -o size=150k tmpfs disk
        for size in 400k 9m; do "$@" && exit 9; mount -o remount,size=$size disk; done
        "$@" && cp disk/out.jsonl ."""
    arguments = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "-", *command(tiny, "disk/out.jsonl")]
    log = subprocess.run(arguments, check=True, capture_output=True, text=True).stderr
    assert "disk is full" in log and "No space left" in log and "Going on after 3000" in log and "Traceback" not in log
    subprocess.run(command(tiny, "whole.jsonl"), check=True)
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()
