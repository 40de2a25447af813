import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu_check.py"


def run(*arguments):
    return subprocess.run([sys.executable, SCRIPT, *arguments], capture_output=True, text=True)


# At tiny shapes, the other timing parts would repeat the last of these.
@pytest.mark.parametrize(
    "parts",
    [
        "matmul attention",
        pytest.param("int8-activations heads large-pool experts delta", marks=pytest.mark.slow),
        *(pytest.param(part, marks=pytest.mark.slow) for part in ("loop", "draft-loop", "1B-drafts-for-8B")),
        pytest.param("hybrid-loop experts-loop Qwen3.5-27B-fp8-250k Mixtral-8x7B-int4", marks=pytest.mark.slow),
        pytest.param("hopper one-graph transformers-Llama-3.1-8B", marks=pytest.mark.slow),
        pytest.param("Llama-3.1-8B-int4-int8-cache", marks=pytest.mark.slow),
    ],
)
def test_the_dry_run_passes(parts):
    result, count = run("--dry-run", *parts.split()), len(parts.split())
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.endswith(f"{count} of {count} parts passed\n")


def test_a_failing_part_does_not_stop_the_next():
    result = run("matmul", "attention")  # the tests hide any GPU
    assert result.returncode == 1
    assert result.stdout.count("FAILED") == result.stderr.count("needs an NVIDIA GPU") == 2
