import numpy as np

from jaxinfer.quant.int8 import int8_bytes, round_to_int8


def test_every_weight_is_within_half_a_step():
    weight = np.random.default_rng(0).normal(size=(6, 200)) * [[1], [1e-3], [1e-6], [1e-12], [0], [1e4]]
    values, scales = map(np.asarray, round_to_int8(weight.astype(np.float32)))
    steps = np.repeat(scales.T.astype(np.float64), 64, axis=1)[:, :200]
    assert np.all(np.abs(values[:, :200] * steps - weight) <= 0.5001 * steps)
    assert np.abs(values[0]).reshape(-1, 64).max(axis=1).tolist() == [127] * 4
    assert not values[:, 200:].any()
    assert values.nbytes + scales.nbytes == int8_bytes(6, 200)
