import jax.numpy as jnp
import numpy as np

from jaxinfer.ops.route import Route


def test_heads_are_split_and_turned(native):
    qkv = jnp.asarray(np.random.default_rng(0).normal(size=(5, 7, 40)), jnp.float32)
    arguments = qkv, 2, jnp.array([0, 1, 77, 100_000, 5]), 0.7 ** jnp.arange(20.0), jnp.ones(5, bool)
    for actual, expected in zip(native.split_heads(*arguments), Route().split_heads(*arguments), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-4)
