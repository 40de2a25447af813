"""The Pallas route, compiled all the way to machine code on a machine with no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from jaxinfer.formats import LAYOUTS
from tests.gpu.compiler import CARDS, large_results

ROOT = Path(__file__).parents[2]
needs_plugin = pytest.mark.skipif(sys.platform != "linux", reason="JAX's CUDA plugin is for Linux")


def compiled(*arguments, module="compiler"):
    # scripts/test installs the plugin there.
    environment = os.environ | {
        "PYTHONPATH": str(Path(sys.prefix) / "gpu-compiler"),
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": "",
    }
    command = [sys.executable, "-m", f"tests.gpu.{module}", *arguments]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout.splitlines()[-1])


@needs_plugin
@pytest.mark.parametrize(
    ("card", "quant", "kv_dtype", "draft"),
    [
        ("sm_90", "none", "none", "Llama-3.2-1B"),
        pytest.param("sm_80", "int4", "fp8", "lookup", marks=pytest.mark.slow),
        *(
            pytest.param(card, *rest, marks=pytest.mark.slow)
            for card in CARDS
            for rest in (("int8", "none", "Llama-3.2-1B"), ("nvfp4", "int8", "lookup"))
        ),
    ],
)
def test_the_8b_loop_compiles_and_copies_neither_a_cache_nor_a_weight(card, quant, kv_dtype, draft):
    report, with_model = compiled(card, "Llama-3.1-8B", "bfloat16", quant, kv_dtype, draft), draft != "lookup"
    assert report["decode"]["kernels"] >= (32 if quant == "none" else 5 * 32 + 1) + with_model * (5 * 16 + 1)
    for program in ("decode", "prefill"):
        assert report[program]["aliased_bytes"] >= report["pool_bytes"]
        assert report[program]["temp_bytes"] < report["pool_bytes"] / 10
    # The only large results are the writes into the pools, in place. The draft model's has one to catch up, too.
    assert len(report["decode"]["weight_sized"]) == 1 + (kv_dtype != "none") + 2 * with_model
    assert report["decode"]["weight_sized"] == report["decode"]["pool_sized"]


@needs_plugin
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["block", "EAGLE-3"])
def test_a_trained_drafter_adds_one_write_in_place(kind):
    report = compiled("sm_90", "Llama-3.1-8B", "bfloat16", "none", "none", kind)
    assert report["decode"]["aliased_bytes"] >= report["pool_bytes"]
    assert len(report["decode"]["weight_sized"]) == 2


@needs_plugin
@pytest.mark.parametrize("card", [pytest.param(card, marks=[pytest.mark.slow] * (card == "sm_100")) for card in CARDS])
def test_every_kernel_compiles(card):
    assert compiled(card) == len(LAYOUTS) + 5 + 2 + 1 + 1 + 2 * 2


@needs_plugin
def test_hopper_s_tensor_cores_take_each_weight_as_it_is_stored():
    assert compiled("hopper") == [["f32.bf16.bf16", "f32.e4m3.e4m3", "s32.s8.s8"], []]


@needs_plugin
@pytest.mark.slow
def test_odd_shapes_in_float32_compile_for_the_smallest_shared_memory():
    assert compiled("sm_120", "tiny", "float32", "int4", "int8", "tiny")["decode"]["kernels"] >= 2 * (5 * 2 + 1)


@needs_plugin
@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "quant", "tokens", "kernels"),
    [("Qwen3.5-27B", "fp8", 250_000, 4 * 64 + 16 + 1), ("Mixtral-8x7B", "int4", 32_768, 5 * 32 + 1)],
)
def test_the_large_models_fit_an_h100_and_copy_no_pool(shape, quant, tokens, kernels):
    report = compiled("sm_90", shape, "bfloat16", quant, "none", "lookup", str(tokens))
    print(report)
    for program in (report["decode"], report["prefill"]):
        assert program["total_bytes"] < 80e9
        assert program["kernels"] >= kernels
        assert program["aliased_bytes"] >= report["pool_bytes"]
    assert report["decode"]["temp_bytes"] < report["pool_bytes"] / 10


def test_a_copy_would_be_noticed():
    program = jax.jit(lambda weight: (weight.T, weight.sum())).lower(jnp.ones((64, 32))).compile()
    assert len(large_results(program.as_text(), 64 * 32)) == 1
