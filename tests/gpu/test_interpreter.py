"""The Mosaic kernels in Pallas's interpreter, with its race detector on."""

import re
from inspect import Signature, signature
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels
from jaxinfer.backends.gpu.kernels import Card, Kernel
from jaxinfer.backends.gpu.operations import Attention, Delta, Lookup, Matmul, Norm, Rope, Sampling
from jaxinfer.backends.reference.attention import AttentionOptions
from jaxinfer.backends.reference.layers import SILU, ExpertPicks, MatmulInput
from jaxinfer.backends.weights import matmul
from jaxinfer.bench.kernel_cases import attention_inputs, random_weight
from jaxinfer.bench.kernel_trial import INTERPRETED_ROW_COUNTS, compile_trial, tolerance_for
from jaxinfer.quant.formats import FORMATS, LAYOUTS
from pallas_kernels.mosaic.matmul_plan import plan_matmul
from pallas_kernels.mosaic.target import Target, scratch_bytes
from pallas_kernels.mosaic.weights import FloatWeight
from tests.backends.test_attention import attend_by_hand
from tests.marks import slow, slow_unless
from tests.quantized import relative_error, values_of

INT4, FP8, NVFP4 = (FORMATS[name].layout for name in ("int4", "fp8", "nvfp4"))


def route_on(capability=120, kernel="mosaic"):
    return Kernel(kernel).route(Card(capability, interpret=True))


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def multiply(route, x, weight, dtype, **fused):
    return np.asarray(matmul(route, MatmulInput(jnp.asarray(x), np.ones(len(x), bool), **fused), weight, dtype))


@pytest.mark.parametrize(
    ("operation", "capability", "kernel"),
    [
        (Matmul(INT4, "bfloat16", 128, 1024, normed=True, gated=True), 120, "mosaic"),
        (Rope(2, 1, 32, 8, "bfloat16", normed=True), 120, "mosaic"),
        (Norm(96), 120, "mosaic"),
        (Sampling(1000), 120, "xla"),
        slow(Attention(4, 1, 32, "bfloat16"), 120, "mosaic"),
        slow(Delta(1, 1, 16, 32), 120, "mosaic"),
        slow(Lookup(), 120, "mosaic"),
        slow(Matmul("bfloat16", "bfloat16", 64, 256), 80, "mosaic"),
        slow(Matmul("float32", "float32", 70, 128, normed=True), 120, "mosaic"),
        slow(Matmul(FP8, "bfloat16", 64, 512, normed=True), 89, "mosaic-fp8"),
        slow(Matmul(NVFP4, "bfloat16", 64, 256, experts=2), 120, "mosaic"),
        slow(Attention(4, 2, 64, "int8", windowed=True, sinks=True), 80, "mosaic"),
        slow(Attention(2, 1, 32, "fp8"), 120, "mosaic"),
        slow(Attention(3, 1, 32, "float32", windowed=True), 120, "mosaic"),
    ],
    ids=str,
)
def test_a_row_has_the_same_bits_alone_in_a_batch_in_a_tree_and_in_a_chunk(operation, capability, kernel):
    outcome = compile_trial(operation, route_on(capability, kernel), INTERPRETED_ROW_COUNTS)()
    assert outcome.error <= tolerance_for(operation, Kernel(kernel))
    assert outcome.same_bits


def test_a_row_has_the_same_bits_whether_its_splits_run_side_by_side_or_in_turn():
    x = normal(130, 256)
    weight = normal(64, 256).astype(jnp.bfloat16)
    options = {"tiles": pallas_kernels.Tiles(programs=2), "gain": normal(256), "interpret": True}
    few, many = (pallas_kernels.float_matmul(rows, weight, **options) for rows in (x[-2:], x))
    np.testing.assert_array_equal(few, many[-2:])


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(layout, marks=slow_unless(kind in FORMATS.values() or kind.name in ("q5_k", "iq2_xs")))
        for layout, kind in LAYOUTS.items()
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 5e-3), slow("float32", 1e-6)])
def test_every_code_of_every_format(layout, dtype, tolerance):
    x = normal(3, 250)
    weight = random_weight(LAYOUTS[layout], 64, 250)
    assert relative_error(multiply(route_on(), x, weight, dtype), x @ values_of(weight).T) < tolerance


@pytest.mark.parametrize(("capability", "kernel"), [(89, "mosaic-fp8"), (90, "mosaic-wgmma-fp8"), (90, "mosaic-wgmma")])
def test_fp8_with_a_norm_a_gate_and_a_residual_and_nan_stays_in_its_row(capability, kernel):
    x = normal(4, 128)
    gain = normal(128)
    residual = normal(4, 64)
    x[0] *= 1e4
    x[1, 7] = np.nan
    weight = random_weight(FORMATS["fp8"], 128, 128)
    weight.row_scales[:] /= np.std(values_of(weight)) * 128**0.5
    gate, up = np.split(x / np.sqrt((x * x).mean(axis=1, keepdims=True)) * gain @ values_of(weight).T, 2, axis=1)
    fused = {"gain": gain, "output_gate": SILU, "residual": residual}
    actual = multiply(route_on(capability, kernel), x, weight, "bfloat16", **fused).astype(np.float32)
    assert np.isnan(actual[1]).all()
    for row in (0, 2, 3):
        assert relative_error(actual[row], (gate / (1 + np.exp(-gate)) * up + residual)[row]) < 1e-2


def test_rows_meet_their_experts_and_no_other_is_read():
    weight = random_weight(FORMATS["int4"], 3 * 64, 128)
    experts = np.array([[2, 0], [0, -1], *[[2, 2]] * 5], np.int32)
    weight.row_scales[64:128] = np.nan
    x = normal(len(experts), 128)
    wanted = experts.ravel() >= 0
    actual = matmul(route_on(), MatmulInput(x, None), weight, "bfloat16", ExpertPicks(experts, None, 3))
    expected = np.einsum("ri,roi->ro", x.repeat(2, axis=0), values_of(weight).reshape(3, 64, 128)[experts.ravel()])
    assert relative_error(actual[wanted], expected[wanted]) < 5e-3


@pytest.mark.parametrize(
    ("case", "window", "capability", "kernel"),
    [
        (([0, 150], 4, 2, 1, 32, "int8"), 70, 90, "mosaic-wgmma"),
        slow(([0, 16, 301], 7, 6, 2, 64, "float32"), None, 120, "mosaic"),
        slow(([47], 1, 7, 1, 96, "bfloat16"), None, 80, "mosaic"),
        slow(([5, 130], 40, 1, 1, 32, "float16"), 2, 120, "mosaic"),
        slow(([0, 70], 3, 1, 1, 256, "fp8"), None, 120, "mosaic"),
    ],
    ids=str,
)
def test_attention_over_shuffled_pages_among_nan(case, window, capability, kernel):
    inputs = attention_inputs(*case, chain=case[1] > 32)
    route = route_on(capability, kernel)
    sinks = np.linspace(-2, 3, case[2], dtype=np.float32) if window else None
    actual = jax.jit(lambda *inputs: route.attention(*inputs, AttentionOptions(0.1, window, sinks)))(*inputs)
    expected = attend_by_hand(*inputs, 0.1, window or 999, sinks)
    np.testing.assert_allclose(actual, expected, atol=1e-5 if case[-1] == "float32" else 1e-2)


@pytest.mark.parametrize("rows", [1, 8])
def test_a_plan_counts_all_of_its_shared_memory(rows):
    """One row has two views of its activations, in a `RefUnion`, whose type differs between versions of JAX."""
    weight = FloatWeight(jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16))
    plan = plan_matmul(
        Target(120), weight, pallas_kernels.Tiles(), rows=rows, outputs=4096, gated=False, expert_rows=None
    )
    assert scratch_bytes(plan.scratch(weight)) == plan.stages * (128 + 8) * plan.step_inputs * 2


def test_a_shape_that_attention_cannot_take_is_named():
    tree, past = attention_inputs([3], 1, 1, 1, 48, "bfloat16")
    with pytest.raises(ValueError, match="a multiple of 32"):
        pallas_kernels.paged_tree_attention(*tree, *past, scale=1.0, interpret=True)


@pytest.mark.parametrize(
    "name", ["float_matmul", "grouped_matmul", "paged_tree_attention", "quantized_matmul", "split_heads"]
)
def test_a_public_kernel_takes_what_its_triton_version_does(name):
    pinned = (Path(__file__).parents[1] / "public_surface.txt").read_text()
    [old] = re.findall(rf"pallas_kernels\.{name}(.*)\)", pinned)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature(getattr(pallas_kernels, name)).parameters.values()
    ]
    assert str(Signature(parameters)).startswith(old)
