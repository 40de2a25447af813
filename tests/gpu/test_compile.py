"""The Pallas route, compiled all the way to machine code on a machine with no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from tests.gpu.compiler import CARDS, large_results

ROOT = Path(__file__).parents[2]
needs_plugin = pytest.mark.skipif(sys.platform != "linux", reason="JAX's CUDA plugin is for Linux")


def compiled(*arguments):
    # scripts/test installs the plugin there.
    environment = os.environ | {"PYTHONPATH": str(Path(sys.prefix) / "gpu-compiler"), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.gpu.compiler", *arguments]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout.splitlines()[-1])


@needs_plugin
@pytest.mark.parametrize(("card", "quant"), [*((card, "int8") for card in CARDS), ("sm_90", "none")])
def test_the_8b_loop_compiles_and_copies_neither_the_cache_nor_a_weight(card, quant):
    report = compiled(card, "Llama-3.1-8B", "bfloat16", quant)
    assert report["decode"]["kernels"] >= (5 * 32 + 1 if quant == "int8" else 32)
    for program in ("decode", "prefill"):
        assert report[program]["aliased_bytes"] >= report["pool_bytes"]
        assert report[program]["temp_bytes"] < report["pool_bytes"] / 10
    # The one large result is the write into the pool, in place.
    assert len(report["decode"]["weight_sized"]) == 1
    assert report["decode"]["weight_sized"] == report["decode"]["pool_sized"]


@needs_plugin
def test_odd_shapes_in_float32_compile_for_the_smallest_shared_memory():
    assert compiled("sm_120", "tiny", "float32", "int8")["decode"]["kernels"] == 5 * 2 + 1


def test_a_copy_would_be_noticed():
    program = jax.jit(lambda weight: (weight.T, weight.sum())).lower(jnp.ones((64, 32))).compile()
    assert len(large_results(program.as_text(), 64 * 32)) == 1
