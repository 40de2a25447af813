import numpy as np
import pytest

from jaxinfer.compress.gptq import gptq_round
from jaxinfer.compress.scaling import awq_factors, smoothing_factors
from jaxinfer.quant.formats import FORMATS, INT4, INT8
from jaxinfer.quant.rounding import fit_grid, round_to_nearest
from tests.quantized import relative_error, values_of

INPUTS = 192
RNG = np.random.default_rng(0)
WEIGHT = RNG.normal(size=(24, INPUTS)).astype(np.float32)
# Correlated, with a few outliers, as a model's activations are.
_MIXING = (0.3 * np.eye(INPUTS) + RNG.normal(size=(INPUTS, 8)) @ RNG.normal(size=(8, INPUTS)) / 30) * np.where(
    np.arange(INPUTS) % 37 == 0, 15, 1
)
SEEN, UNSEEN = (RNG.normal(size=(2, 2000, INPUTS)) @ _MIXING).astype(np.float32)


def output_error(weight, inputs=UNSEEN):
    return relative_error(inputs @ weight.T, UNSEEN @ WEIGHT.T)


def test_gptq_equals_the_update_by_the_inverse_hessian():
    hessian = SEEN.T.astype(np.float64) @ SEEN / len(SEEN)
    order = np.argsort(-np.diag(hessian))
    inverse = np.linalg.inv(hessian + np.diag(np.diag(hessian)) * (0.2 + 2 * INPUTS / len(SEEN)))
    costs = np.zeros(INPUTS, np.float32)
    updates = {}
    for i in order:  # each input leaves the inverse by a step of Gaussian elimination
        costs[i] = 1 / inverse[i, i]
        updates[i] = inverse[i] / inverse[i, i]
        inverse = inverse - np.outer(inverse[:, i], updates[i])

    grid = fit_grid(WEIGHT, INT4, costs)
    weight = WEIGHT.astype(np.float64)
    steps, zeros = (np.repeat(np.asarray(x), 32, axis=1) for x in (grid.steps, grid.zeros))
    for i in order:
        rounded = (np.clip(np.rint(weight[:, i] / steps[:, i]) + zeros[:, i], 0, 15) - zeros[:, i]) * steps[:, i]
        weight -= np.outer(weight[:, i] - rounded, updates[i])
    assert np.isclose(values_of(gptq_round(WEIGHT, INT4, SEEN)), weight, atol=1e-4).mean() > 0.995


@pytest.mark.parametrize("quant", ["int4", "fp4"])
def test_gptq_beats_rounding_on_inputs_that_it_has_not_seen(quant):
    plain = round_to_nearest(WEIGHT, FORMATS[quant])
    fitted = gptq_round(WEIGHT, FORMATS[quant], SEEN)
    assert output_error(values_of(fitted)) < 0.7 * output_error(values_of(plain))


def test_gptq_takes_padding_dead_inputs_and_fewer_tokens_than_inputs():
    inputs = SEEN[:20, :100] * (np.arange(100) % 3 > 0)
    assert relative_error(values_of(gptq_round(WEIGHT[:, :100], INT4, inputs)), WEIGHT[:, :100]) < 0.2


def test_awq_beats_rounding_and_keeps_tied_inputs_together():
    factors = np.asarray(awq_factors(WEIGHT, INT4, SEEN, np.arange(INPUTS) % 96))
    np.testing.assert_array_equal(factors[:96], factors[96:])
    balanced = values_of(round_to_nearest(WEIGHT * factors, INT4)) / factors
    assert output_error(balanced) < 0.7 * output_error(values_of(round_to_nearest(WEIGHT, INT4)))


def test_smoothquant_beats_plain_8_bit_activations():
    def error(factors):
        return output_error(*(values_of(round_to_nearest(x, INT8)) for x in (WEIGHT * factors, UNSEEN / factors)))

    assert error(np.asarray(smoothing_factors(WEIGHT, INT8, SEEN, np.arange(INPUTS)))) < 0.7 * error(1)
