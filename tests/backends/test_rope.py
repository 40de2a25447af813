import jax.numpy as jnp
import numpy as np
import pytest

from jaxinfer.backends.reference.layers import RopeInputs
from jaxinfer.backends.route import Route


@pytest.mark.parametrize(("pairs", "more"), [(20, ()), (6, (1.3, jnp.linspace(0, 2, 40), jnp.linspace(1, 3, 40), 0.1))])
def test_heads_are_split_and_turned(native, pairs, more):
    qkv = jnp.asarray(np.random.default_rng(0).normal(size=(5, 7, 40)), jnp.float32)
    rope_inputs = RopeInputs(jnp.array([0, 1, 77, 100_000, 5]), 0.7 ** jnp.arange(float(pairs)), *more)
    arguments = qkv, 2, rope_inputs, jnp.ones(5, bool)
    for actual, expected in zip(native.split_heads(*arguments), Route().split_heads(*arguments), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-4)
