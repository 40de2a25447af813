import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu_check.py"


def run(*arguments):
    return subprocess.run([sys.executable, SCRIPT, *arguments], capture_output=True, text=True)


def test_the_dry_run_passes():
    result = run("--dry-run")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.endswith("10 of 10 parts passed\n")


def test_a_failing_part_does_not_stop_the_next():
    result = run("matmul", "attention")  # the tests hide any GPU
    assert result.returncode == 1
    assert result.stdout.count("FAILED") == result.stderr.count("needs an NVIDIA GPU") == 2
