import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.backends.reference.layers import MatmulInput
from jaxinfer.backends.reference.lora import Factors
from tests.quantized import relative_error

INPUTS = 72
WIDTH = 24
ROWS = 23
SEGMENT_ENDS = np.array([531, 536, 600], np.int32)  # more than a panel, less than a vector, and whole vectors
SPANS = np.array(
    [
        [(0, 8), (8, 16), (16, 24)],  # the full rank on each run
        [(3, 4), (0, 0), (0, 3)],  # other ranks, in another order, and a run that is left out
        [(0, 5), (0, 5), (0, 5)],  # one module that covers all the runs
        [(0, 0), (0, 0), (0, 0)],  # an adapter of other matrices
    ],
    np.int32,
)


def case(dtype):
    """The factors hold zeros outside their spans. Every number is exact in `dtype`, but for the first product."""
    rng = np.random.default_rng(0)
    x, y = (rng.normal(size=(ROWS, width)).astype(dtype).astype(np.float32) for width in (INPUTS, SEGMENT_ENDS[-1]))
    a = np.zeros((len(SPANS), WIDTH, INPUTS), dtype)
    b = np.zeros((len(SPANS), SEGMENT_ENDS[-1], WIDTH), dtype)
    for adapter, spans in enumerate(SPANS):
        for (begin, end), outputs in zip(spans, np.split(b[adapter], SEGMENT_ENDS[:-1]), strict=True):
            a[adapter, begin:end] = rng.normal(size=(end - begin, INPUTS))
            outputs[:, begin:end] = rng.normal(size=(len(outputs), end - begin))
    return x, y, Factors(a, b), np.arange(ROWS, dtype=np.int32) % 5 - 1


def add_lora(route, x, y, factors, indices):
    rows = MatmulInput(jnp.asarray(x), np.ones(len(x), bool))
    return np.asarray(route.add_lora(jnp.asarray(y), rows, route.pack_factors(factors, SPANS, SEGMENT_ENDS), indices))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_each_row_gets_its_own_adapter(native, dtype):
    x, y, factors, indices = case(dtype)
    a, b = (factor.astype(np.float64)[indices] for factor in factors)
    expected = y + np.einsum("ri,rwi,row->ro", x, a, b) * (indices >= 0)[:, None]
    actual = add_lora(native, x, y, factors, indices)
    assert relative_error(actual, expected) < 1e-6
    unchanged = np.isin(indices, [-1, 3])
    np.testing.assert_array_equal(actual[unchanged], y[unchanged])


def test_a_row_ignores_its_neighbours_and_the_padding(native):
    x, y, factors, indices = case("bfloat16")
    together = add_lora(native, x, y, factors, indices)
    spoilt = Factors(*(np.where(factor == 0, np.nan, factor).astype(factor.dtype) for factor in factors))
    for rows in (slice(1, 2), slice(2, 13)):
        np.testing.assert_array_equal(add_lora(native, x[rows], y[rows], spoilt, indices[rows]), together[rows])
