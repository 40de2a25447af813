"""The GPU routes, compiled all the way to machine code on a machine with no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from jaxinfer.quant.formats import FORMATS
from tests.gpu import compiler
from tests.gpu.compiler import CARDS, large_results
from tests.gpu.cuda_process import COMPILER, ENVIRONMENT, end_cuda_processes, in_cuda_process, needs_cuda_plugin
from tests.gpu.executed_trials import MOST_SPILLED_BYTES
from tests.marks import slow

pytestmark = needs_cuda_plugin

ROOT = Path(__file__).parents[2]
LLAMA = "Llama-3.1-8B"


@pytest.fixture(autouse=True)
def process_of_its_own():
    """Mosaic compiles a kernel, and dumps it, only once in a process."""
    end_cuda_processes()
    yield
    end_cuda_processes()


def assert_no_spills(kernels, card, names, *, in_prefill=False):
    """Also that the kernels of those names are there, and that the card's own instruction does their products."""
    for name, spilled, _ in kernels:
        may_spill = in_prefill and name.endswith("matmul") and card != "sm_90"
        assert spilled <= (MOST_SPILLED_BYTES if may_spill else 0), name
    assert set(names) <= {name for name, *_ in kernels}
    for name, _, instructions in kernels:
        if name.endswith("matmul") or name == "attention_blocks":
            assert {instruction.partition(".")[0] for instruction in instructions} == {
                "wgmma" if card == "sm_90" else "mma"
            }


def assert_no_copies(report, program, writes):
    """The only large results are the writes into the pools, in place."""
    assert report[program]["aliased_bytes"] >= report["pool_bytes"]
    assert len(report[program]["weight_sized"]) == writes


@pytest.mark.parametrize(
    ("shape", "sampled"), [("tiny", False), slow(LLAMA, False), slow(LLAMA, True)], ids=["tiny", "greedy", "sampled"]
)
def test_lookup_adds_few_launches_to_a_step(shape, sampled):
    launches, loops, report = in_cuda_process(compiler.lookup_launches, "sm_90", shape, "int4", sampled=sampled)
    assert 0 < launches <= 30
    assert loops == 0
    assert report["decode"]["host_waits"] == 1
    assert report["decode"]["pool_copies"] == 0
    assert {"new_tree", "write_successors"} <= {name for name, *_ in report["decode"]["mosaic"]}


@pytest.mark.slow
def test_a_layer_takes_eleven_launches_and_a_step_waits_once_and_copies_nothing():
    report = in_cuda_process(compiler.per_layer, "sm_90", LLAMA, "int4")
    assert report["launches"] == 11  # four matmuls, the activations of each, RoPE, and two for attention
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
    report = in_cuda_process(compiler.engine, card, shape, quant, layers=layers)
    for program in ("decode", "prefill"):
        names = [*kernels, "attention_blocks", "attention_recent"]
        assert_no_spills(report[program]["mosaic"], card, names, in_prefill=program == "prefill")
        assert report[program]["aliased_bytes"] >= report["pool_bytes"]
    assert_no_copies(report, "decode", pools)


@pytest.mark.slow
def test_deepseek_s_128_heads_and_256_experts_compile_for_an_h100():
    report = in_cuda_process(compiler.engine, "sm_90", "DeepSeek-V3", "int4", layers=4)  # the fourth has experts
    for program in ("decode", "prefill"):
        assert_no_spills(report[program]["mosaic"], "sm_90", ["int4_matmul", "attention_blocks", "attention_recent"])
        assert report[program]["pool_copies"] == 0


@pytest.mark.parametrize("card", ["sm_89", *map(slow, ["sm_90", "sm_100", "sm_120"])])
def test_fp8_meets_fp8_on_the_tensor_cores(card):
    kernels = in_cuda_process(compiler.operations, card, "best", ["fp8"], counts=[16])["mosaic"]
    [instructions] = [instructions for name, _, instructions in kernels if name.endswith("matmul")]
    assert instructions
    assert all("e4m3.e4m3" in instruction for instruction in instructions)


@pytest.mark.slow
@pytest.mark.parametrize("card", ["sm_100", "sm_120"])
def test_fp4_meets_fp4_in_the_block_scaled_instructions(card):
    for instructions in in_cuda_process(compiler.block_scaled, card):
        assert any("kind::mxf4" in instruction and "block_scale" in instruction for instruction in instructions)


@pytest.mark.slow
def test_unpacking_takes_few_instructions():
    command = [sys.executable, ROOT / "scripts" / "count_instructions.py", "sm_90"]
    output = subprocess.check_output(command, env=os.environ | ENVIRONMENT | {"PYTHONPATH": COMPILER}, text=True)
    counts = [line.split() for line in output.splitlines()]
    assert len(counts) == len(set(FORMATS.values()))
    for name, _, count in counts:
        assert float(count) <= (4.5 if FORMATS[name].bits == 4 else 6), name


@pytest.mark.slow
def test_a_draft_model_adds_one_loop_to_wait_on():
    report = in_cuda_process(
        compiler.engine, "sm_90", LLAMA, "int4", "fp8", "Llama-3.2-1B", layers=2, programs=["decode"]
    )
    # A step runs the loop of steps and the loop of passes. The other two run only when the draft model must catch up.
    assert report["decode"]["host_waits"] == 4
    assert set(report["decode"]["weight_sized"]) <= set(report["decode"]["pool_sized"])


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "layers"), [(LLAMA, 2), ("Qwen3.5-27B", 4)])
def test_a_mixed_pass_writes_each_pool_in_place(shape, layers):
    report = in_cuda_process(compiler.engine, "sm_90", shape, layers=layers, programs=["mixed"])
    assert report["mixed"]["aliased_bytes"] >= report["pool_bytes"]
    assert report["mixed"]["pool_copies"] == 0


@pytest.mark.slow
def test_sparse_attention_copies_no_pool_and_adds_no_wait():
    programs = ["decode", "prefill", "mixed"]
    report = in_cuda_process(compiler.engine, "sm_90", "Qwen3.8-Flash-Next", "int4", layers=4, programs=programs)
    assert_no_spills(report["decode"]["mosaic"], "sm_90", ["attention_blocks", "gated_delta_rule"])
    assert report["decode"]["host_waits"] == 1
    for program in programs:
        assert report[program]["aliased_bytes"] >= report["pool_bytes"]
        assert report[program]["pool_copies"] == 0
        assert report[program]["temp_bytes"] < 2**31


@pytest.mark.slow
def test_a_sampled_step_waits_once_and_sorts_no_vocabulary():
    report = in_cuda_process(
        compiler.engine, "sm_90", LLAMA, "int4", layers=1, programs=["decode", "plain"], sampled=True
    )
    for program in ("decode", "plain"):
        assert report[program]["host_waits"] == 1
        assert report[program]["longest_sort"] < 128_256


@pytest.mark.slow
def test_the_loop_can_be_one_graph():
    report = in_cuda_process(compiler.engine, "sm_90", LLAMA, "int4", layers=1, programs=["decode"], one_graph=True)
    assert report["decode"]["outermost"] == ["CommandBuffer"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["block", "EAGLE-3"])
def test_a_trained_drafter_adds_one_write_in_place(kind):
    assert_no_copies(
        in_cuda_process(compiler.engine, "sm_90", LLAMA, None, None, kind, programs=["decode"]), "decode", writes=2
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "quant", "tokens"), [("Qwen3.5-27B", "fp8", 250_000), ("Mixtral-8x7B", "int4", 32_768)]
)
def test_the_large_models_fit_an_h100(shape, quant, tokens):
    report = in_cuda_process(compiler.engine, "sm_90", shape, quant, tokens=tokens)
    assert max(report[program]["total_bytes"] for program in ("decode", "prefill")) < 80e9
    assert report["decode"]["temp_bytes"] < report["pool_bytes"] / 10


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "quant"), [(LLAMA, "int4"), (LLAMA, "nvfp4"), ("Mixtral-8x7B", "int4")])
def test_the_xla_route_writes_out_no_weight(shape, quant):
    report = in_cuda_process(compiler.engine, "sm_90", shape, quant, layers=1, kernels="xla", programs=["decode"])
    assert report["decode"]["mosaic"] == []
    assert_no_copies(report, "decode", writes=1)


@pytest.mark.parametrize("in_shard_map", [True, slow(False)])
def test_the_kernels_lower_with_64_bit_types_on_and_on_a_mesh(in_shard_map):
    assert in_cuda_process(compiler.kernels_in_a_guest_step, "sm_90", x64=True, in_shard_map=in_shard_map) > 10


def test_sampling_compiles_after_a_matmul_whose_rows_were_padded():
    assert in_cuda_process(compiler.top_tokens_of_a_slice, "sm_90") == (48, 8)


def test_the_triton_kernels_compile():
    assert in_cuda_process(compiler.operations, "sm_89", "triton", ["few"], counts=[16])["triton"] >= 2


def test_a_second_process_does_not_lower_a_kernel_again(tmp_path, monkeypatch):
    def compile_anew():
        end_cuda_processes()
        return in_cuda_process(compiler.operations, "sm_120", "best", ["one"], counts=[1])

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = compile_anew()
    [kept] = (tmp_path / "jaxinfer" / "lowered").iterdir()
    written = kept.stat().st_ino
    assert compile_anew() == first
    assert kept.stat().st_ino == written


def test_a_copy_would_be_noticed():
    program = jax.jit(lambda weight: weight.T).lower(jnp.ones((64, 32))).compile()
    assert len(large_results(program.as_text(), 64 * 32)) == 1
