import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from scripts.gpu.parts import PARTS
from scripts.gpu.runner import Finding, OutOfTimeError, run_stage

ROOT = Path(__file__).parents[2]
PART = """
import os, sys, time
from pathlib import Path
sys.path.insert(0, sys.argv[1])
from scripts.gpu.runner import Finding, report, wait_for_turn

name, folder = sys.argv[2], Path(sys.argv[3])
time.sleep(0.3 * (name == "slow"))
report(folder, Finding("compiled", str(time.time())))
wait_for_turn(folder)
report(folder, Finding("began", str(time.time())))
time.sleep(99 if name == "hangs" else 0.1)
if name == "crashes":
    os._exit(7)
report(folder, Finding("ended", str(time.time())))
"""


def stage(*names, seconds=60, limit_s=60):
    return run_stage([sys.executable, "-c", PART, ROOT], names, time.monotonic() + seconds, limit_s)


def test_parts_compile_together_and_then_run_in_turn():
    first, second = ([float(finding.value) for finding in findings] for _, findings in stage("quick", "slow"))
    assert max(first[0], second[0]) < first[1] < first[2] < second[1]


def test_a_crash_or_a_hang_costs_only_its_part_and_keeps_what_it_found():
    found = dict(stage("crashes", "hangs", "quick", limit_s=3))
    assert found["crashes"][2:] == [Finding("its process", "ended with status 7", False)]
    assert found["hangs"][2:] == [Finding("its process", "hung", False)]
    assert [finding.label for finding in found["quick"]] == ["compiled", "began", "ended"]


def test_a_part_that_the_deadline_cuts_short_has_not_failed():
    parts = stage("quick", "hangs", seconds=3)
    assert next(parts)[0] == "quick"
    with pytest.raises(OutOfTimeError):
        next(parts)


@pytest.fixture
def check(tmp_path):
    def run(*arguments):
        command = [sys.executable, ROOT / "scripts" / "gpu_check.py", *arguments]
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        return subprocess.run(command, capture_output=True, text=True, env=environment)

    return run


def test_a_later_run_goes_on_where_one_stopped(check):
    assert check("--dry-run", "one-graph").returncode == 0
    result = check("--dry-run", "--minutes", "0")
    assert result.returncode == 1
    assert "| one-graph | not run | it needs a card |" in result.stdout
    assert result.stdout.endswith(f"1 of {len(PARTS)} parts passed, 0 failed\n")


@pytest.mark.first_case_in_ci
@pytest.mark.parametrize("part", PARTS)
def test_the_dry_run_passes(check, part):
    result = check("--dry-run", "--minutes", "60", part)
    assert result.returncode == 0, result.stdout + result.stderr
