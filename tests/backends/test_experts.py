import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.backends.reference.layers import ExpertPicks, MatmulInput
from jaxinfer.backends.weights import matmul, place
from jaxinfer.bench.kernel_cases import random_weight
from jaxinfer.quant.formats import FORMATS
from tests.quantized import relative_error, values_of

TOTAL = 5
INPUTS = 72
OUTPUTS = 23  # so that experts share tiles


def experts_weight(kind):
    """Expert 3 is NaN, and nobody picks it."""
    if kind == "float32":
        weight = np.random.default_rng(0).normal(size=(TOTAL * OUTPUTS, INPUTS)).astype(np.float32)
        weight[3 * OUTPUTS : 4 * OUTPUTS] = np.nan
        return weight, weight
    weight = random_weight(FORMATS[kind], TOTAL * OUTPUTS, INPUTS)
    weight.row_scales[3 * OUTPUTS : 4 * OUTPUTS] = np.nan
    return weight, values_of(weight)


def multiply(route, x, experts, weight):
    def run(x, experts, weight):
        return matmul(route, MatmulInput(x, None), weight, "float32", ExpertPicks(experts, None, TOTAL))

    return np.asarray(jax.jit(run)(x, experts, place(weight, route)))


@pytest.mark.parametrize(
    ("kind", "shared"),
    [
        *(("float32", True), ("int4", False), ("mxfp4", True)),
        *(pytest.param(kind, False, marks=pytest.mark.slow) for kind in ("float32", "int8", "fp8", "nvfp4")),
    ],
)
def test_every_row_meets_its_experts_however_uneven_the_load(route, kind, shared):
    weight, values = experts_weight(kind)
    experts = np.array([[4, 0], [1, -1], [-1, -1], *[[2, 4]] * 70], np.int32)
    x = np.random.default_rng(1).normal(size=(len(experts) * (1 if shared else 2), INPUTS)).astype(np.float32)
    inputs = x.repeat(2, axis=0) if shared else x
    wanted = experts.ravel() >= 0
    expected = np.einsum("ri,roi->ro", inputs, values.reshape(TOTAL, OUTPUTS, INPUTS)[experts.ravel()])
    actual = multiply(route, x, experts, weight)
    rounds_inputs = route.name.startswith("native") and kind not in ("float32", "fp8")
    assert relative_error(actual[wanted], expected[wanted]) < (1.2e-2 if rounds_inputs else 1e-5)
    if route.is_batch_invariant:
        np.testing.assert_array_equal(multiply(route, x[-1 if shared else -2 :], experts[-1:], weight), actual[-2:])


@pytest.mark.parametrize("normalized", [True, False])
def test_experts_are_picked_and_mixed(route, normalized):
    logits = jnp.log(jnp.array([[0.1, 0.5, 0.1, 0.3], [np.nan] * 4, [0.4, 0.1, 0.4, 0.1]])) + 7
    picks = route.pick_experts(logits, 2, normalized, jnp.array([True, False, True]))
    assert picks.experts.tolist() == [[1, 3], [-1, -1], [0, 2]]
    outputs = jnp.array([1, 10, np.nan, np.nan, 100, 1000])[:, None]
    expected = np.array([[3.5], [0], [440]]) / (0.8 if normalized else 1)
    np.testing.assert_allclose(route.mix_experts(outputs, picks, jnp.ones((3, 1))), 1 + expected, rtol=1e-5)


def test_an_expert_that_does_not_exist_is_refused(native):
    with pytest.raises(jax.errors.JaxRuntimeError, match="< experts"):
        multiply(native, np.ones((1, INPUTS), np.float32), np.array([[TOTAL]], np.int32), experts_weight("float32")[0])
