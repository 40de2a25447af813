"""The GPU routes, compiled all the way to machine code on a machine with no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from jaxinfer.quant.formats import FORMATS
from tests.gpu.compiler import CARDS, OPERATIONS, large_results

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="JAX's CUDA plugin is for Linux")

ROOT = Path(__file__).parents[2]
LLAMA = "Llama-3.1-8B"
# The kernels of the group "formats" that spill in prefill, and their bytes. docs/kernels.md lists every spill.
SPILLS = {"sm_80": [("int4_matmul", 16), ("int4_matmul", 24)], "sm_100": [("e4m3_by_e4m3_matmul", 32)]}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def run(*arguments, **environment):
    compiler = str(Path(sys.prefix) / "gpu-compiler")  # scripts/test installs it there
    environment = os.environ | {"PYTHONPATH": compiler, "JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""} | environment
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def compiled(function, *arguments, **options):
    report = json.loads(run("-m", "tests.gpu.compiler", json.dumps([function, arguments, options])).splitlines()[-1])
    print(report)
    return report


def assert_no_spills(kernels, card, names, but=()):
    """Also that the kernels of those names are there, and that the card's own instruction does their products."""
    assert [(name, spilled) for name, spilled, _ in kernels if spilled] == list(but)
    assert set(names) <= {name for name, *_ in kernels}
    for name, _, instructions in kernels:
        if name.endswith("matmul") or name == "attention_blocks":
            assert {one.partition(".")[0] for one in instructions} == {"wgmma" if card == "sm_90" else "mma"}


def assert_no_copies(report, program, writes):
    """The only large results are the writes into the pools, in place."""
    assert report[program]["aliased_bytes"] >= report["pool_bytes"]
    assert len(report[program]["weight_sized"]) == writes


@pytest.mark.slow
def test_a_layer_takes_eight_launches_and_a_step_waits_once_and_copies_nothing():
    report = compiled("per_layer", "sm_90", LLAMA, "int4")
    assert 4 < report["launches"] <= 8
    assert report["decode"]["host_waits"] == 1
    assert_no_spills(report["decode"]["mosaic"], "sm_90", ["int4_matmul", "attention_blocks", "split_heads"])
    assert_no_copies(report, "decode", writes=1)


@pytest.mark.slow
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(
    ("shape", "quant", "layers", "kernels", "pools"),
    [
        (LLAMA, None, 2, ["bfloat16_matmul"], 1),
        (LLAMA, "int4", 2, ["int4_matmul"], 1),
        ("Qwen3.5-27B", "fp8", 4, ["gated_delta_rule", "advance_delta_states"], 2),
        ("Mixtral-8x7B", "int4", 2, ["int4_matmul"], 1),
    ],
)
def test_the_large_models_compile_for_every_card(card, shape, quant, layers, kernels, pools):
    report = compiled("engine", card, shape, quant, layers=layers)
    for program in ("decode", "prefill"):
        known = [("int4_matmul", 16)] if (card, quant, program) == ("sm_80", "int4", "prefill") else []
        assert_no_spills(report[program]["mosaic"], card, [*kernels, "attention_blocks", "attention_recent"], known)
        assert report[program]["aliased_bytes"] >= report["pool_bytes"]
    assert_no_copies(report, "decode", pools)


@pytest.mark.parametrize("card", ["sm_90", *map(slow, ["sm_80", "sm_89", "sm_100", "sm_120"])])
def test_each_kind_of_kernel_compiles(card):
    kernels = compiled("operations", card, "best", ["few", "rest"], cases=[1])["mosaic"]
    assert_no_spills(kernels, card, ["int4_matmul", "attention_blocks", "split_heads", "rms_norm", "gated_delta_rule"])


@pytest.mark.slow
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("group", ["formats", "odd"])
def test_every_format_and_odd_shapes_compile(card, group):
    kernels = compiled("operations", card, "best", [group], cases=[1, 2])["mosaic"]
    assert len(kernels) >= 2 * len(OPERATIONS[group])
    assert_no_spills(kernels, card, [], SPILLS.get(card, []) if group == "formats" else [])


@pytest.mark.parametrize("card", ["sm_89", *map(slow, ["sm_90", "sm_100", "sm_120"])])
def test_fp8_meets_fp8_on_the_tensor_cores(card):
    [(_, _, instructions), *_] = compiled("operations", card, "best", ["fp8"], cases=[1])["mosaic"]
    assert instructions
    assert all("e4m3.e4m3" in one for one in instructions)


@pytest.mark.slow
@pytest.mark.parametrize("card", ["sm_100", "sm_120"])
def test_fp4_meets_fp4_in_the_block_scaled_instructions(card):
    for instructions in compiled("block_scaled", card):
        assert any("kind::mxf4" in one and "block_scale" in one for one in instructions)


@pytest.mark.slow
def test_unpacking_takes_few_instructions():
    counts = [line.split() for line in run("scripts/count_instructions.py", "sm_90").splitlines()]
    assert len(counts) == len(set(FORMATS.values()))
    for name, _, count in counts:
        assert float(count) <= (4.5 if FORMATS[name].bits == 4 else 6), name


@pytest.mark.slow
def test_a_draft_model_adds_one_loop_to_wait_on():
    report = compiled("engine", "sm_90", LLAMA, "int4", "fp8", "Llama-3.2-1B", layers=2, programs=["decode"])
    # A step runs the loop of steps and the loop of passes. The other two run only when the draft model must catch up.
    assert report["decode"]["host_waits"] == 4
    assert set(report["decode"]["weight_sized"]) <= set(report["decode"]["pool_sized"])


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "layers"), [(LLAMA, 2), ("Qwen3.5-27B", 4)])
def test_a_mixed_pass_writes_each_pool_in_place(shape, layers):
    report = compiled("engine", "sm_90", shape, layers=layers, programs=["mixed"])
    assert report["mixed"]["aliased_bytes"] >= report["pool_bytes"]
    assert report["mixed"]["pool_copies"] == 0


@pytest.mark.slow
def test_a_sampled_step_waits_once_and_sorts_no_vocabulary():
    report = compiled("engine", "sm_90", LLAMA, "int4", layers=1, programs=["decode", "plain"], sampled=True)
    for program in ("decode", "plain"):
        assert report[program]["host_waits"] == 1
        assert report[program]["longest_sort"] < 128_256


@pytest.mark.slow
def test_the_loop_can_be_one_graph():
    report = compiled("engine", "sm_90", LLAMA, "int4", layers=1, programs=["decode"], one_graph=True)
    assert report["decode"]["outermost"] == ["CommandBuffer"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["block", "EAGLE-3"])
def test_a_trained_drafter_adds_one_write_in_place(kind):
    assert_no_copies(compiled("engine", "sm_90", LLAMA, None, None, kind, programs=["decode"]), "decode", writes=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "quant", "tokens"), [("Qwen3.5-27B", "fp8", 250_000), ("Mixtral-8x7B", "int4", 32_768)]
)
def test_the_large_models_fit_an_h100(shape, quant, tokens):
    report = compiled("engine", "sm_90", shape, quant, tokens=tokens)
    assert max(report[program]["total_bytes"] for program in ("decode", "prefill")) < 80e9
    assert report["decode"]["temp_bytes"] < report["pool_bytes"] / 10


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "quant"), [(LLAMA, "int4"), (LLAMA, "nvfp4"), ("Mixtral-8x7B", "int4")])
def test_the_xla_route_writes_out_no_weight(shape, quant):
    report = compiled("engine", "sm_90", shape, quant, layers=1, kernels="xla", programs=["decode"])
    assert report["decode"]["mosaic"] == []
    assert_no_copies(report, "decode", writes=1)


def test_sampling_compiles_after_a_matmul_whose_rows_were_padded():
    assert compiled("top_tokens_of_a_slice", "sm_90") == [48, 8]


def test_the_triton_kernels_compile():
    assert compiled("operations", "sm_89", "triton", ["few"], cases=[1])["triton"] >= 2


def test_a_second_process_does_not_lower_a_kernel_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = compiled("operations", "sm_120", "best", ["one"], cases=[0])
    [kept] = (tmp_path / "jaxinfer" / "lowered").iterdir()
    written = kept.stat().st_ino
    assert compiled("operations", "sm_120", "best", ["one"], cases=[0]) == first
    assert kept.stat().st_ino == written


def test_a_copy_would_be_noticed():
    program = jax.jit(lambda weight: weight.T).lower(jnp.ones((64, 32))).compile()
    assert len(large_results(program.as_text(), 64 * 32)) == 1
