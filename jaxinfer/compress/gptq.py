"""GPTQ (Frantar et al., arXiv 2210.17323): it rounds one column at a time, and moves each error onto later columns."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.quant.arrays import Quantized
from jaxinfer.quant.formats import Format
from jaxinfer.quant.rounding import codes_of, fit_grid, nearest_level, store

_BLOCK = 128  # inputs that share one large product with the errors so far
_BANDS = 8

_matmul = functools.partial(jnp.matmul, precision="highest")


def gptq_round(weight: Array, kind: Format, inputs: Array) -> Quantized:
    """Quantizes a weight by GPTQ, given its calibration inputs, [tokens, inputs]."""
    # The fewer tokens there are for each input, the more of the correlations seen are chance. The damping is a
    # share of each input's own mean square: the usual share of the mean diagonal would be set by a few outliers.
    damping = 0.2 + 2 * inputs.shape[1] / len(inputs)
    return _round(weight, kind, _second_moments(inputs), damping)


@jax.jit
def _second_moments(inputs: Array) -> Array:
    """GPTQ's Hessian, `inputs.T @ inputs / tokens`: [inputs, inputs]. Computes the lower half only, in bands."""
    columns = jax.lax.optimization_barrier(inputs.T)
    size = inputs.shape[1]
    step = -(-size // _BANDS)
    bands = [_matmul(columns[start : start + step], columns[: start + step].T) for start in range(0, size, step)]
    lower = jnp.tril(jnp.concatenate([jnp.pad(band, [(0, 0), (0, size - band.shape[1])]) for band in bands]))
    return (lower + jnp.tril(lower, -1).T) / len(inputs)


@functools.partial(jax.jit, static_argnames="kind")
def _round(weight: Array, kind: Format, moments: Array, damping: float) -> Quantized:
    outputs, inputs = weight.shape
    padding = kind.padded(weight.shape[1]) - weight.shape[1]
    order, feedback, importance = _factor(jnp.pad(moments, (0, padding)), damping)
    grid = fit_grid(weight, kind, importance[:inputs])
    columns = jnp.pad(weight.astype(jnp.float32), [(0, 0), (0, padding)]).T[order]
    steps = grid.steps.T
    zeros = grid.zeros.T
    block = math.gcd(len(order), _BLOCK)

    def round_block(errors: Array, first: Array) -> tuple[Array, Array]:
        """Rounds the block of inputs from `first`. Errors and levels are [inputs, outputs], in rounding order."""
        arrays = columns, feedback, order // kind.group
        original, block_feedback, groups = (jax.lax.dynamic_slice_in_dim(array, first, block) for array in arrays)
        targets = original + _matmul(block_feedback, errors)
        near_feedback = jax.lax.dynamic_slice_in_dim(block_feedback, first, block, axis=1)

        def round_input(near_errors: Array, i: Array) -> tuple[Array, Array]:
            step = steps[groups[i]]
            level = nearest_level((targets[i] + _matmul(near_feedback[i], near_errors)) / step, zeros[groups[i]], kind)
            return near_errors.at[i].set(original[i] - level * step), level

        near_errors, levels = jax.lax.scan(round_input, jnp.zeros_like(original), jnp.arange(block))
        return jax.lax.dynamic_update_slice_in_dim(errors, near_errors, first, axis=0), levels

    _, levels = jax.lax.scan(round_block, jnp.zeros_like(columns), jnp.arange(0, len(order), block))
    return store(codes_of(levels.reshape(-1, outputs)[jnp.argsort(order)].T, grid, kind), grid, kind, inputs)


def _factor(moments: Array, damping: float) -> tuple[Array, Array, Array]:
    """Factors the damped Hessian by Cholesky. Returns `order`, `feedback` and `importance`.

    `order` is the order of rounding, by falling mean square. `feedback[i, j]` is how much of input j's error input i
    takes on, with both in that order. `importance` is what each input's error costs, in the original order.
    """
    mean_squares = jnp.diag(moments)
    rms = jnp.sqrt(jnp.maximum(mean_squares, 1e-4 * jnp.median(mean_squares) + 1e-20))  # an input may never have fired
    ascending = jnp.argsort(mean_squares)
    correlations = (moments / rms / rms[:, None])[ascending][:, ascending]
    lower = jnp.linalg.cholesky(correlations + damping * jnp.eye(len(rms)), symmetrize_input=False)
    lower *= rms[ascending, None]
    pivots = jnp.diag(lower)
    return ascending[::-1], jnp.tril(lower / pivots, -1)[::-1, ::-1].T, jnp.square(pivots)[jnp.argsort(ascending)]
