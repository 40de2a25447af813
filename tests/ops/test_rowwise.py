import jax.numpy as jnp
import numpy as np

from jaxinfer.ops.route import Route

X = jnp.asarray(np.random.default_rng(0).normal(size=(5, 202)) * [[1], [1e-3], [30], [200], [0]], jnp.float32)


def test_rms_norm(native):
    np.testing.assert_allclose(native.rms_norm(X, X[0], 1e-5), Route().rms_norm(X, X[0], 1e-5), rtol=2e-6)


def test_swiglu(native):
    np.testing.assert_allclose(native.swiglu(X), Route().swiglu(X), rtol=2e-6, atol=1e-30)


def test_rope(native):
    arguments = X[:, :200].reshape(5, 5, 40), jnp.array([0, 1, 77, 100_000, 5]), 0.7 ** jnp.arange(20.0)
    np.testing.assert_allclose(native.rope(*arguments), Route().rope(*arguments), rtol=1e-5, atol=1e-4)
