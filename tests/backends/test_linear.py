from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import pallas_kernels
from jaxinfer.backends.gpu.kernels import Card, Kernel
from jaxinfer.backends.reference.layers import GELU, SIGMOID, SILU, GatedActivation, MatmulInput
from jaxinfer.backends.select import choose_route
from jaxinfer.backends.weights import matmul, place, take_rows
from jaxinfer.bench.kernel_cases import random_weight
from jaxinfer.quant.arrays import Quantized, stack
from jaxinfer.quant.formats import FORMATS, INT4, INT8, LAYOUTS
from jaxinfer.quant.rounding import round_to_nearest
from pallas_kernels import Tiles, has_triton
from tests.quantized import relative_error, values_of

SHAPES = [(1, 576, 67), (7, 72, 5), (41, 960, 131)]  # rows, inputs, outputs


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def dequantized(weight):
    return values_of(round_to_nearest(weight, INT8))


def multiply(route, x, weight, kind=None, live=None, **fused):
    """`kind` is a dtype or a format to give the weight."""
    if kind:
        weight = jax.device_get(round_to_nearest(weight, FORMATS[kind])) if kind in FORMATS else weight.astype(kind)
    rows = MatmulInput(jnp.asarray(x), np.ones(len(x), bool) if live is None else live, **fused)
    return np.asarray(matmul(route, rows, place(weight, route), "float32"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_matmul_by_float_weights_agrees_with_numpy(route, dtype):
    for rows, inputs, outputs in SHAPES:
        x, weight = (normal(count, inputs).astype(jnp.dtype(dtype)).astype(np.float32) for count in (rows, outputs))
        assert relative_error(multiply(route, x, weight, dtype), x.astype(np.float64) @ weight.T) < 1e-6


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_matmul_by_quantized_weights_agrees_with_their_values(route, layout):
    native = route.name.startswith("native")
    # The integer CPU kernels round activations to 8 bits too.
    tolerance = 1.2e-2 if native and LAYOUTS[layout].element != "e4m3" else 1e-6
    for rows, inputs, outputs in SHAPES if native else [(7, 256, 5) if "int4" in layout else (70, 170, 131)]:
        x = normal(rows, inputs)
        weight = random_weight(LAYOUTS[layout], outputs, inputs)
        assert relative_error(multiply(route, x, weight), x @ values_of(weight).T) < tolerance


def test_a_vocabulary_that_fills_no_tile_and_inputs_that_are_split(route):
    for inputs, outputs in [(64, 49_155), (1024, 20)]:
        x = normal(2, inputs)
        weight = random_weight(INT4, outputs, inputs)
        assert relative_error(multiply(route, x, weight), x @ values_of(weight).T) < 1.2e-2


@pytest.mark.skipif(not has_triton(), reason="this JAX has no Pallas Triton")
def test_the_integer_tensor_cores_round_the_activations():
    x = normal(130, 256)
    weight = random_weight(INT8, 70, 256)
    y = pallas_kernels.int8_matmul(x, weight.codes, weight.scales, interpret=True) * weight.row_scales
    assert 1e-3 < relative_error(y, x @ values_of(weight).T) < 1e-2


@pytest.mark.skipif(not has_triton(), reason="this JAX has no Pallas Triton")
@pytest.mark.parametrize("tiles", [Tiles(16, programs=1), Tiles(128, programs=1024)])
def test_tiles_change_no_result(tiles):
    x = normal(3, 1024)
    weight = random_weight(INT4, 70, 1024)
    route = Kernel("triton", tiles).route(Card(80, interpret=True))
    for stored in (weight, values_of(weight).astype(np.float32)):
        assert relative_error(multiply(route, x, stored), x @ values_of(weight).T) < 1e-6


def test_parts_that_are_stored_in_different_ways(route):
    order = np.random.default_rng(0).permutation(64).astype(np.int32)
    parts = [replace(random_weight(INT4, 5, 64), order=order), random_weight(INT4, 3, 64), normal(4, 64)]
    x = normal(2, 64)
    gain = normal(64)
    residual = normal(2, 12)
    normed = x / np.sqrt((x * x).mean(axis=1, keepdims=True)) * gain
    expected = np.hstack(
        [normed[:, order] @ values_of(parts[0]).T, normed @ values_of(parts[1]).T, normed @ parts[2].T]
    )
    assert relative_error(multiply(route, x, stack(parts), gain=gain, residual=residual), expected + residual) < 1.2e-2


@pytest.mark.parametrize("kind", ["float32", "int8"])
def test_a_fused_norm_gate_or_residual(route, kind):
    x = normal(5, 202) * [[1], [1e-3], [30], [200], [0]]
    gain = normal(202)
    weight = normal(67, 202)
    residual = normal(5, 67)
    up = normal(6, 202)[1:]
    normed = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-5) * gain
    gated = x * (1 + np.tanh(x / 2)) / 2 * up
    for inputs, wide, fused in (
        (normed, x, {"gain": gain, "epsilon": 1e-5}),
        (gated, np.hstack([x, up]), {"gate": SILU}),
    ):
        actual = multiply(route, wide.astype(np.float32), weight, kind, residual=residual, **fused)
        expected = inputs @ (dequantized(weight) if kind == "int8" else weight).T + residual
        for row in range(len(x)):
            assert relative_error(actual[row], expected[row]) < (1e-2 if kind == "int8" else 1e-5)


def test_every_family_s_gate(route):
    gate = torch.tensor(4 * normal(3, 37))
    up = torch.tensor(4 * normal(4, 37)[1:])
    capped = gate.clamp(max=3)
    for kind, expected in {
        GELU: torch.nn.functional.gelu(gate, approximate="tanh") * up,
        SIGMOID: gate.sigmoid() * up,
        GatedActivation(1.702, limit=3, offset=1): capped * (1.702 * capped).sigmoid() * (up.clamp(-3, 3) + 1),
    }.items():
        actual = route.prepare(MatmulInput(jnp.asarray(np.hstack([gate, up])), jnp.ones(3, bool), gate=kind))
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("quant", ["int8", "int4", "fp8"])
def test_rows_are_read_back_from_the_packing(route, quant):
    parts = [random_weight(FORMATS[quant], count, 72) for count in (20, 17)]
    rows = np.array([36, 0, 17])
    taken = take_rows(route, place(stack(parts), route), jnp.asarray(rows))
    np.testing.assert_allclose(taken, np.vstack([values_of(part) for part in parts])[rows], rtol=1e-6)


def test_int8_sums_do_not_overflow_at_the_extremes(native):
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (6, 128))
    patterns = np.concatenate(
        [np.ones((1, 128)), -np.ones((1, 128)), np.tile([1.0, 1, 0, 0, 0, 0, 0, 0], (1, 16)), signs]
    )
    patterns = np.concatenate([patterns, [np.arange(128) % 16 < 2]]).astype(np.float32)
    codes = np.clip(patterns * 128, -128, 127).astype(np.int8)  # other tools' checkpoints hold -128
    ones = np.ones((2, len(codes)), np.float16), np.ones(len(codes), np.float32)
    weight = Quantized(codes.view(np.uint8), *ones, codes.shape, INT8)
    np.testing.assert_allclose(multiply(native, patterns, weight), patterns @ codes.T, rtol=0.02, atol=40)


def test_an_outlier_spoils_only_its_own_block(native):
    x = normal(1, 512)
    weight = normal(32, 512)
    x[0, 3] = 2000
    weight[:, :32] = 0
    assert relative_error(multiply(native, x, weight, "int8"), x @ dequantized(weight).T) < 1.5e-2


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "int8", "int4", "fp8", "nvfp4", "mxfp4"])
def test_a_row_ignores_its_neighbours(native, kind):
    x = normal(45, 200)
    weight = normal(300, 200)
    x[2, 5] = np.nan
    x[3] = 0
    together = multiply(native, x, weight, kind)
    for rows in (slice(0, 1), slice(1, 3), slice(5, 12), slice(44, 45)):
        np.testing.assert_array_equal(multiply(native, x[rows], weight, kind), together[rows])
    live = np.arange(45) % 3 == 1
    np.testing.assert_array_equal(multiply(native, x, weight, kind, live)[live], together[live])
    assert np.isnan(together[2]).all()
    assert not together[3].any()


def test_a_wrong_shape_is_refused(native):
    with pytest.raises(jax.errors.JaxRuntimeError, match="has_shape"):
        native.linear(MatmulInput(jnp.ones((2, 8)), jnp.ones(2, bool)), jnp.ones((4, 9))).block_until_ready()


def test_rows_of_a_bfloat16_table_are_taken_without_widening_it():
    table = jnp.asarray(np.random.default_rng(0).normal(size=(999, 37)), jnp.bfloat16)
    rows = jnp.array([5, 998, 2000])
    take = jax.jit(choose_route("native").take_rows).lower(table, rows).compile()
    np.testing.assert_array_equal(take(table, rows), np.asarray(table)[[5, 998, 998]])
    assert take.memory_analysis().temp_size_in_bytes < table.nbytes / 4
