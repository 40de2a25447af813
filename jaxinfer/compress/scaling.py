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
    """The mean square of each input over the tokens: [tokens, inputs] -> [inputs]."""
    return jnp.mean(jnp.square(inputs), axis=0)


@functools.partial(jax.jit, static_argnames="kind")
def awq_factors(weight: Array, kind: Format, inputs: Array, ties: Array) -> Array:
    """AWQ's factor for each input: its mean magnitude, to the power that leaves the least error.

    `ties`, int [inputs], is the index of each input's factor. Inputs with the same index share one factor.
    """
    magnitudes = _tied_max(jnp.abs(inputs).mean(axis=0), ties)
    return _best_factors(lambda strength: magnitudes**strength, weight, kind, inputs, lambda x: x)


@functools.partial(jax.jit, static_argnames="kind")
def smoothing_factors(weight: Array, kind: Format, inputs: Array, ties: Array) -> Array:
    """SmoothQuant's factor for each input, judged with the inputs rounded to int8. See `awq_factors` for `ties`."""
    input_peaks, weight_peaks = (_tied_max(jnp.abs(x).max(axis=0).astype(jnp.float32), ties) for x in (inputs, weight))

    def factors(strength: Array) -> Array:
        return input_peaks**strength / weight_peaks ** (1 - strength)

    return _best_factors(factors, weight, kind, inputs, lambda x: round_to_nearest(x, INT8).dequantize())


def _tied_max(sizes: Array, ties: Array) -> Array:
    """Gives each input the largest magnitude among the inputs tied to it, over the median, and never near zero."""
    sizes = jax.ops.segment_max(sizes, ties, len(ties))[ties]
    return jnp.clip(sizes / (jnp.median(sizes) + 1e-20), 1e-2, 1e4)


def _best_factors(
    factors: Callable[[Array], Array],
    weight: Array,
    kind: Format,
    inputs: Array,
    round_inputs: Callable[[Array], Array],
) -> Array:
    """Tries each strength, and factors of 1, and returns the factors that leave the least error in the outputs."""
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
