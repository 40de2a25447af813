"""Runs the parts of a check, each in a process of its own, so that a crash or a hang costs that part alone.

The parts of a stage compile side by side. Those that time something then take the card one at a time.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple


class Finding(NamedTuple):
    label: str
    value: str
    passed: bool = True


class OutOfTimeError(Exception):
    pass


def wait_for_turn(folder: Path) -> None:
    """In a part's process: returns once no other part compiles or runs."""
    (folder / "ready").touch()
    if not sys.stdin.readline():
        sys.exit("the check has stopped")


def report(folder: Path, finding: Finding) -> None:
    """In a part's process. What it has reported survives its crash."""
    with (folder / "findings").open("a") as file:
        print(json.dumps(finding), file=file)


def run_stage(
    command: Sequence[str], names: Sequence[str], deadline: float, limit_s: float
) -> Iterator[tuple[str, list[Finding]]]:
    """Runs `command NAME FOLDER` for each name. A part fails if it takes `limit_s` to compile, or again to run."""
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(_PartProcess(command, name)) for name in names]
        limit = time.monotonic() + limit_s
        for process in processes:
            process.wait(limit, deadline, until_ready=True)
            if not process.is_running:
                yield process.name, process.findings()
        for process in [process for process in processes if process.is_running]:
            process.take_turn()
            process.wait(time.monotonic() + limit_s, deadline)
            yield process.name, process.findings()


class _PartProcess:
    def __init__(self, command: Sequence[str], name: str) -> None:
        self.name = name
        self.is_running = True
        self._hung = False
        self._temporary = tempfile.TemporaryDirectory()
        self._folder = Path(self._temporary.name)
        self._process = subprocess.Popen([*command, name, self._folder], stdin=subprocess.PIPE, bufsize=0)

    def __enter__(self) -> "_PartProcess":
        return self

    def __exit__(self, *_: object) -> None:
        with self._temporary, self._process:
            self._process.kill()

    def take_turn(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(b"\n")

    def wait(self, limit: float, deadline: float, *, until_ready: bool = False) -> None:
        while self._process.poll() is None:
            if until_ready and (self._folder / "ready").exists():
                return
            if time.monotonic() > deadline:
                raise OutOfTimeError
            if time.monotonic() > limit:
                self._hung = True
                self._process.kill()
            time.sleep(0.05)
        self.is_running = False

    def findings(self) -> list[Finding]:
        path = self._folder / "findings"
        found = [Finding(*json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []
        if status := self._process.returncode:
            found.append(Finding("its process", "hung" if self._hung else f"ended with status {status}", False))
        return found
