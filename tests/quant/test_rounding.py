from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxinfer.quant.arrays import decode, encode, nearest_representable, quantized_bytes
from jaxinfer.quant.formats import FORMATS, INT4, INT8
from jaxinfer.quant.rounding import round_to_nearest
from tests.quantized import TYPES, relative_error, values_of

NORMAL = np.random.default_rng(0).normal(size=(7, 1000)).astype(np.float32)


@pytest.mark.parametrize(("kind", "largest"), [("e2m1", 6), ("e4m3", 448), ("float16", 65504)])
def test_small_floats_round_as_ml_dtypes_does(kind, largest):
    sizes = np.concatenate([np.geomspace(1e-8, 1e5, 4000), np.arange(0, 8, 0.125)])  # with ties
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    expected = np.clip(x, -largest, largest).astype(TYPES.get(kind, kind)).astype(np.float32)
    np.testing.assert_array_equal(nearest_representable(x, kind), expected)
    np.testing.assert_array_equal(decode(encode(jax.numpy.asarray(expected), kind), kind), expected)


def test_every_int8_weight_is_within_half_a_step():
    weight = NORMAL[:6, :192] * np.float32([[1], [1e-3], [1e-6], [1e-12], [0], [1e4]])
    errors = np.abs(values_of(round_to_nearest(weight, INT8)) - weight).reshape(6, 3, 64)
    assert np.all(errors <= 0.501 / 127 * np.abs(weight).reshape(6, 3, 64).max(axis=-1, keepdims=True))


@pytest.mark.parametrize(
    ("quant", "bits", "error"),
    [("int4", 4.375, 0.08), ("fp8", 8.25, 0.024), ("nvfp4", 4.5, 0.085), ("mxfp4", 4.25, 0.12)],
)
def test_a_format_s_size_and_error_at_any_magnitude(quant, bits, error):
    weight = NORMAL * np.float32([[1], [1e-3], [1e-9], [1e6], [1], [0], [1]])
    weight[6, 500] = np.nan
    rounded = round_to_nearest(weight, FORMATS[quant])
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(rounded))
    assert size == quantized_bytes(FORMATS[quant], 7, 1000) == 7 * (1024 * bits / 8 + 4)
    values = np.asarray(rounded.dequantize())
    assert all(relative_error(values[row], weight[row]) < error for row in range(5))
    assert not values[5].any()
    assert np.isnan(values[6]).all()


@pytest.mark.parametrize("quant", ["int4", "fp8", "nvfp4"])
def test_the_search_beats_the_covering_scale(quant):
    searched = values_of(round_to_nearest(NORMAL, FORMATS[quant]))
    covering = values_of(round_to_nearest(NORMAL, replace(FORMATS[quant], trials=(1,))))
    assert relative_error(searched, NORMAL) < 0.98 * relative_error(covering, NORMAL)


def test_important_inputs_are_rounded_better():
    importance = np.where(np.arange(1000) % 32 == 0, 1000, 1).astype(np.float32)
    plain, weighted = (values_of(round_to_nearest(NORMAL, INT4, weights))[:, ::32] for weights in (None, importance))
    assert relative_error(weighted, NORMAL[:, ::32]) < 0.6 * relative_error(plain, NORMAL[:, ::32])
