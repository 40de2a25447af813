import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.ops.rows import Rows
from jaxinfer.quant.int8 import quantize_int8, round_to_int8
from jaxinfer.quant.weight import matmul, take_rows

SHAPES = [(1, 576, 67), (7, 72, 5), (41, 960, 131)]  # rows, inputs, outputs


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def dequantized(weight):
    values, scales = map(np.asarray, round_to_int8(weight))
    return (values * np.repeat(scales.T.astype(np.float64), 64, axis=1))[:, : weight.shape[1]]


def relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


def multiply(route, x, weight, kind, live=None, **fused):
    stored = quantize_int8([weight], weight.shape, route) if kind == "int8" else jnp.asarray(weight, kind)
    rows = Rows(jnp.asarray(x), np.ones(len(x), bool) if live is None else live, **fused)
    return np.asarray(matmul(route, rows, stored, "float32"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_float_weights(route, dtype):
    for rows, inputs, outputs in SHAPES:
        x, weight = (normal(count, inputs).astype(jnp.dtype(dtype)).astype(np.float32) for count in (rows, outputs))
        assert relative_error(multiply(route, x, weight, dtype), x.astype(np.float64) @ weight.T) < 1e-6


def test_int8_weights(route):
    for rows, inputs, outputs in [*SHAPES, (2, 64, 49_155)]:
        x, weight = normal(rows, inputs), normal(outputs, inputs)
        # The native route rounds activations to 8 bits too.
        tolerance = 1e-2 if route.name.startswith("native") else 1e-6
        assert relative_error(multiply(route, x, weight, "int8"), x @ dequantized(weight).T) < tolerance


@pytest.mark.parametrize("kind", ["float32", "int8"])
def test_a_fused_norm_gate_or_residual(route, kind):
    x, gain, weight, residual = (
        normal(5, 202) * [[1], [1e-3], [30], [200], [0]],
        normal(202),
        normal(67, 202),
        normal(5, 67),
    )
    up = normal(6, 202)[1:]
    normed = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-5) * gain
    gated = x * (1 + np.tanh(x / 2)) / 2 * up
    for inputs, wide, fused in (
        (normed, x, {"gain": gain, "epsilon": 1e-5}),
        (gated, np.hstack([x, up]), {"gated": True}),
    ):
        actual = multiply(route, wide.astype(np.float32), weight, kind, residual=residual, **fused)
        expected = inputs @ (dequantized(weight) if kind == "int8" else weight).T + residual
        for row in range(len(x)):
            assert relative_error(actual[row], expected[row]) < (1e-2 if kind == "int8" else 1e-5)


def test_int8_rows_are_read_back_from_the_packing(route):
    weight, rows = normal(37, 72), np.array([36, 0, 17])
    taken = take_rows(route, quantize_int8([weight[:20], weight[20:]], weight.shape, route), jnp.asarray(rows))
    np.testing.assert_allclose(taken, dequantized(weight)[rows], rtol=1e-6)


def test_int8_sums_do_not_overflow_at_the_extremes(native):
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (6, 128))
    patterns = np.concatenate(
        [np.ones((1, 128)), -np.ones((1, 128)), np.tile([1.0, 1, 0, 0, 0, 0, 0, 0], (1, 16)), signs]
    )
    patterns = np.concatenate([patterns, [np.arange(128) % 16 < 2]]).astype(np.float32)
    np.testing.assert_allclose(multiply(native, patterns, patterns, "int8"), patterns @ patterns.T, rtol=0.02, atol=0.3)


def test_an_outlier_spoils_only_its_own_block(native):
    x, weight = normal(1, 512), normal(32, 512)
    x[0, 3], weight[:, :32] = 2000, 0
    assert relative_error(multiply(native, x, weight, "int8"), x @ dequantized(weight).T) < 1.5e-2


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "int8"])
def test_a_row_ignores_its_neighbours(native, kind):
    x, weight = normal(45, 200), normal(300, 200)
    x[2, 5], x[3] = np.nan, 0
    together = multiply(native, x, weight, kind)
    for rows in (slice(0, 1), slice(1, 3), slice(5, 12), slice(44, 45)):
        np.testing.assert_array_equal(multiply(native, x[rows], weight, kind), together[rows])
    live = np.arange(45) % 3 == 1
    np.testing.assert_array_equal(multiply(native, x, weight, kind, live)[live], together[live])
    assert np.isnan(together[2]).all()
    assert not together[3].any()


def test_a_wrong_shape_is_refused(native):
    with pytest.raises(jax.errors.JaxRuntimeError, match="has_shape"):
        native.linear(Rows(jnp.ones((2, 8)), jnp.ones(2, bool)), jnp.ones((4, 9))).block_until_ready()
