"""FP4 by FP4 on Blackwell's block-scaled tensor cores, through `lax.scaled_dot`."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxinfer.backends.gpu.xla import GpuRoute
from jaxinfer.backends.reference.layers import MatmulInput
from jaxinfer.quant.arrays import Quantized, encode, join_nibbles, nearest_representable
from jaxinfer.quant.formats import Format

_SCALE_TYPES = {"e8m0": jnp.float8_e8m0fnu, "e4m3": jnp.float8_e4m3fn}
_LARGEST_CODE = 6
_LARGEST_SCALE = 448


@dataclass(frozen=True)
class BlockScaledRoute(GpuRoute):
    """Runs FP4 matmuls on Blackwell's block-scaled tensor cores, with the activations rounded to FP4."""

    def quantized_linear(self, rows: MatmulInput, weight: Quantized, dtype: DTypeLike) -> Array:
        kind = weight.format
        values, scales, row_scales = round_activations(rows.inputs(), kind)
        y = lax.scaled_dot(
            _as_fp4(join_nibbles(encode(values, "e2m1").reshape(len(values), -1))),
            _as_fp4(weight.codes),
            lhs_scale=encode(scales, kind.scale).view(_SCALE_TYPES[kind.scale]),
            rhs_scale=weight.scales.T.view(_SCALE_TYPES[kind.scale]),
            dimension_numbers=(((1,), (1,)), ((), ())),
            preferred_element_type=jnp.float32,
        )
        return rows.finish(y * row_scales * weight.row_scales)


def round_activations(x: Array, kind: Format) -> tuple[Array, Array, Array]:
    """Rounds to FP4. Returns float32 values [rows, groups, group], scales [rows, groups] and row scales [rows, 1]."""
    x = jnp.pad(x.astype(jnp.float32), [(0, 0), (0, kind.padded(x.shape[1]) - x.shape[1])])
    # FP4 has no NaN, so a row that is not finite gets a row scale of NaN.
    row_scales = jnp.maximum(jnp.abs(x).max(axis=1, keepdims=True), 1e-25) / (_LARGEST_CODE * _LARGEST_SCALE)
    row_scales = jnp.where(jnp.isfinite(x).all(axis=1, keepdims=True), row_scales, jnp.nan)
    groups = (x / row_scales).reshape(len(x), -1, kind.group)
    exact = jnp.maximum(jnp.abs(groups).max(axis=-1) / _LARGEST_CODE, 2.0**-9)
    scales = nearest_representable(
        exact * (1.25 if kind.scale == "e8m0" else 1), kind.scale
    )  # a power of two must not clip much
    return nearest_representable(groups / scales[..., None], "e2m1"), scales, row_scales


def _as_fp4(codes: Array) -> Array:
    return lax.bitcast_convert_type(codes, jnp.float4_e2m1fn).reshape(len(codes), -1)
