"""AWQ's and SmoothQuant's factors, which multiply a matrix's columns and divide its inputs to lower rounding error."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.quant.formats import INT8, Format
from jaxinfer.quant.rounding import round_to_nearest

_SAMPLE_ROWS = 256
_SAMPLE_TOKENS = 1024
_STRENGTHS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)


def energies(inputs: Array) -> Array:
    return jnp.mean(jnp.square(inputs), axis=0)


@functools.partial(jax.jit, static_argnames="kind")
def awq_factors(weight: Array, kind: Format, inputs: Array, ties: Array) -> Array:
    """`ties`, int [inputs], numbers the factor that each input takes: some must share one."""
    sizes = _shared(jnp.abs(inputs).mean(axis=0), ties)
    return _best(lambda strength: sizes**strength, weight, kind, inputs, lambda x: x)


@functools.partial(jax.jit, static_argnames="kind")
def smoothing_factors(weight: Array, kind: Format, inputs: Array, ties: Array) -> Array:
    input_peaks, weight_peaks = (_shared(jnp.abs(x).max(axis=0).astype(jnp.float32), ties) for x in (inputs, weight))

    def factors(strength: Array) -> Array:
        return input_peaks**strength / weight_peaks ** (1 - strength)

    return _best(factors, weight, kind, inputs, lambda x: round_to_nearest(x, INT8).dequantize())


def _shared(sizes: Array, ties: Array) -> Array:
    """The largest among those tied, relative to the typical one, and never near zero."""
    sizes = jax.ops.segment_max(sizes, ties, len(ties))[ties]
    return jnp.clip(sizes / (jnp.median(sizes) + 1e-20), 1e-2, 1e4)


def _best(
    factors: Callable[[Array], Array],
    weight: Array,
    kind: Format,
    inputs: Array,
    round_inputs: Callable[[Array], Array],
) -> Array:
    """The factors that leave the least error in the outputs. Ones are among those tried."""
    rows = _sample(weight, _SAMPLE_ROWS).astype(jnp.float32)
    tokens = _sample(inputs, _SAMPLE_TOKENS)
    exact = jnp.matmul(tokens, rows.T, precision="highest")
    energy = energies(inputs)

    def error(factor: Array) -> Array:
        rounded = round_to_nearest(rows * factor, kind, energy / jnp.square(factor)).dequantize()
        return jnp.square(jnp.matmul(round_inputs(tokens / factor), rounded.T, precision="highest") - exact).sum()

    candidates = jnp.vstack([jnp.ones_like(energy), jax.vmap(factors)(jnp.array(_STRENGTHS))])
    return candidates[jax.lax.map(error, candidates).argmin()]


def _sample(rows: Array, count: int) -> Array:
    return rows[jax.random.permutation(jax.random.key(0), len(rows))[:count]]
