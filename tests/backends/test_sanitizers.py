import os
import subprocess
import sys
from pathlib import Path

import pytest

from jaxinfer.backends.cpu.build import INSTRUCTION_SETS


def library(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.slow
@pytest.mark.parametrize("isa", [isa.name for isa in INSTRUCTION_SETS])
def test_no_shape_or_index_leads_a_kernel_astray(isa):
    preloaded = {"LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}", "ASAN_OPTIONS": "detect_leaks=0"}
    result = subprocess.run(
        [sys.executable, "-m", "tests.backends.fuzz", isa, os.environ.get("JAXINFER_TEST_ROUNDS", "2")],
        env=os.environ | preloaded | {"CXX": "g++"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-6000:]
    print(result.stdout)
