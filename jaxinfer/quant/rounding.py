"""Rounding to nearest or stochastically, with a search for each group's scale."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.quant.arrays import Quantized, encode, join_nibbles, nearest_representable
from jaxinfer.quant.formats import Format

_WEIGHTS_PER_SLICE = 1 << 17
_LARGEST_CODE = {"int8": 127, "int4": 15, "e4m3": 448, "e2m1": 6}
_LARGEST_SCALE = {"float16": 1, "uint8": 255, "e4m3": 448}
_SMALLEST_SCALE = {"float16": 2**-24, "uint8": 1, "e4m3": 2**-9, "e8m0": 2**-100}


class Grid(NamedTuple):
    """The scales and zeros that fix which values each group of weights can take."""

    scales: Array  # float32 [outputs, groups], each a value that the format can store
    zeros: Array  # the same shape; all 0 in a format without zero points
    row_scales: Array  # [outputs, 1]

    @property
    def steps(self) -> Array:
        return self.scales * self.row_scales


def nearest_level(x: Array, zeros: Array, kind: Format) -> Array:
    """Rounds to the nearest level, counted in steps of the grid from its zero."""
    return (
        nearest_representable(x + zeros, kind.element) - zeros
        if kind.has_zeros
        else nearest_representable(x, kind.element)
    )


@functools.partial(jax.jit, static_argnames="kind")
def round_to_nearest(weight: Array, kind: Format, importance: Array | None = None) -> Quantized:
    """Quantizes a weight, [outputs, inputs], by rounding to nearest.

    `importance`, [inputs], weights each input's squared error in the search for each group's scale.
    """

    def round_rows(rows: Array) -> tuple[Array, Grid]:
        grid = _fit_grid(rows, kind, importance)
        levels = nearest_level(_in_groups(rows, kind) * (1 / grid.steps)[..., None], grid.zeros[..., None], kind)
        return codes_of(levels.reshape(len(rows), -1), grid, kind), grid

    codes, grid = _in_slices(round_rows, weight)
    return store(codes, grid, kind, weight.shape[1])


@functools.partial(jax.jit, static_argnames="kind")
def round_stochastically(weight: Array, kind: Format, key: Array) -> Quantized:
    """Quantizes a weight to a format of integer codes, so that each value is right on average.

    This keeps a small change to weights that were already on the grid. Rounding to nearest erases any change of under
    half a step.
    """
    scaled, grid = fit_grid_and_scale(weight, kind)
    dither = jax.random.uniform(key, scaled.shape, minval=-0.5, maxval=0.5)
    return round_on_grid(scaled + dither, grid, kind, weight.shape[1])


@functools.partial(jax.jit, static_argnames=["kind", "inputs"])
def round_on_grid(scaled: Array, grid: Grid, kind: Format, inputs: int) -> Quantized:
    """Quantizes weights that are in units of the grid's steps, as `fit_grid_and_scale` returns them."""
    levels = nearest_level(scaled, grid.zeros[..., None], kind)
    codes = codes_of(levels.reshape(len(scaled), -1), grid, kind)
    return store(codes, grid, kind, inputs)


@functools.partial(jax.jit, static_argnames="kind")
def fit_grid_and_scale(weight: Array, kind: Format) -> tuple[Array, Grid]:
    """Fits a grid to the weight. Returns the weights in units of its steps, unrounded, and the grid.

    The weights come back as [outputs, groups, group].
    """
    grid = fit_grid(weight, kind, None)
    return _in_groups(weight, kind) * (1 / grid.steps)[..., None], grid


def fit_grid(weight: Array, kind: Format, importance: Array | None) -> Grid:
    return _in_slices(lambda rows: _fit_grid(rows, kind, importance), weight)


def _in_slices(function: Callable[[Array], Any], weight: Array) -> Any:
    """Maps `function` over a few rows at a time, so that the scale search's passes stay in a CPU's cache."""
    rows, inputs = weight.shape
    slices = -(-weight.size // _WEIGHTS_PER_SLICE)
    results = jax.lax.map(function, jnp.pad(weight, [(0, -rows % slices), (0, 0)]).reshape(slices, -1, inputs))
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:rows], results)


def _fit_grid(weight: Array, kind: Format, importance: Array | None) -> Grid:
    """Tries each of the format's `trials`, and keeps the scale with the least squared error for each group."""
    groups = _in_groups(weight, kind)
    error_weights = 1.0 if importance is None else _in_groups(importance[None], kind)
    low = jnp.minimum(groups.min(axis=-1), 0)
    high = jnp.maximum(groups.max(axis=-1), 0)
    covering_scales = (high - low if kind.has_zeros else jnp.maximum(high, -low)) / _LARGEST_CODE[kind.element]

    trials = kind.trials
    row_scales = jnp.ones((len(weight), 1), jnp.float32)
    if kind.scale != "e8m0":
        factor = max(trials) / _LARGEST_SCALE[kind.scale]
        row_scales = jnp.maximum(covering_scales.max(axis=1, keepdims=True), 1e-20) * factor
    # So that a weight that is not finite shows in the outputs.
    row_scales = jnp.where(jnp.isfinite(weight.sum(axis=1, keepdims=True, dtype=jnp.float32)), row_scales, jnp.nan)

    def candidate(factor: Array | float) -> tuple[Array, Array]:
        scales = jnp.maximum(
            nearest_representable(covering_scales * factor / row_scales, kind.scale), _SMALLEST_SCALE[kind.scale]
        )
        centred_zeros = nearest_representable(7.5 - (high + low) / (2 * scales * row_scales), "int4")
        return scales, centred_zeros if kind.has_zeros else jnp.zeros_like(scales)

    def error(factor: Array) -> Array:
        scales, zeros = candidate(factor)
        x = groups * (1 / (scales * row_scales))[..., None]
        errors = error_weights * jnp.square(nearest_level(x, zeros[..., None], kind) - x)
        return errors @ jnp.ones(kind.group, jnp.float32) * jnp.square(scales)  # on a CPU, four times a sum's speed

    factors = jnp.array(trials, jnp.float32)
    scales, zeros = candidate(factors[jax.lax.map(error, factors).argmin(axis=0)] if len(trials) > 1 else trials[0])
    return Grid(scales, zeros, row_scales)


def codes_of(levels: Array, grid: Grid, kind: Format) -> Array:
    """Converts the levels of `nearest_level`, [outputs, padded inputs], to packed codes."""
    groups = levels.reshape(*grid.zeros.shape, kind.group) + grid.zeros[..., None]
    codes = encode(groups, kind.element).reshape(levels.shape)
    return join_nibbles(codes) if kind.bits == 4 else codes


def store(codes: Array, grid: Grid, kind: Format, inputs: int) -> Quantized:
    """Builds the `Quantized` weight from packed codes and their grid."""
    scales = encode(grid.scales, kind.scale).T
    zeros = None
    if kind.has_zeros:
        zeros = join_nibbles(jnp.pad(encode(grid.zeros, "int4"), [(0, 0), (0, len(scales) % 2)])).T
    return Quantized(codes, scales, grid.row_scales[:, 0], (len(codes), inputs), kind, zeros)


def _in_groups(matrix: Array, kind: Format) -> Array:
    """[rows, inputs] -> float32 [rows, groups, group], padded with zeros."""
    padding = kind.padded(matrix.shape[1]) - matrix.shape[1]
    return jnp.pad(matrix.astype(jnp.float32), [(0, 0), (0, padding)]).reshape(len(matrix), -1, kind.group)
