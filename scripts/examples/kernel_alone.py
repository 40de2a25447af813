"""Multiplies by int8 weights with a GPU kernel, on plain arrays and without the engine."""

import jax
import jax.numpy as jnp
from jax import Array

import pallas_kernels

GROUP = 64  # inputs that share a scale


def quantize(weight: Array) -> tuple[Array, Array]:
    """[outputs, inputs] -> codes of that shape, and scales [groups, outputs]."""
    groups = weight.reshape(len(weight), -1, GROUP)
    scales = (jnp.abs(groups).max(axis=-1) / 127).astype(jnp.float16)
    codes = jnp.rint(groups / scales[..., None]).clip(-127, 127).astype(jnp.int8)
    return codes.reshape(weight.shape).view(jnp.uint8), scales.T


def main() -> None:
    x, weight = (jax.random.normal(jax.random.key(rows), (rows, 512)) for rows in (4, 256))
    interpret = jax.default_backend() != "gpu"
    y = pallas_kernels.quantized_matmul(x, *quantize(weight), element="int8", interpret=interpret)
    exact = jnp.matmul(x, weight.T, precision="highest")
    error = jnp.linalg.norm(y - exact) / jnp.linalg.norm(exact)
    print(f"{'In the interpreter' if interpret else 'On the GPU'}, the relative error is {error:.4f}")


if __name__ == "__main__":
    main()
