"""Measures what rounding the activations for the FP8 and FP4 tensor cores costs in quality. It needs no GPU.

The rounding is that of the kernels, and the products are then taken in float32.
"""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

import jaxinfer
from jaxinfer.backends.gpu.block_scaled import round_activations
from jaxinfer.backends.reference.layers import MatmulInput
from jaxinfer.backends.route import Route
from jaxinfer.defaults import DEFAULT_MODEL
from jaxinfer.evals.quality import divergence, predict
from jaxinfer.evals.texts import cut_windows, read_tokens
from jaxinfer.hub import open_source
from jaxinfer.quant.arrays import Quantized, nearest_representable
from jaxinfer.text.tokenizer import require_tokenizer

ROUNDINGS = {
    "fp8": ["bfloat16", "two FP8 terms", "one FP8 term"],
    "nvfp4": ["bfloat16", "FP4"],
    "mxfp4": ["bfloat16", "FP4"],
}


@dataclass(frozen=True)
class RoundingRoute(Route):
    rounding: str

    def quantized_linear(self, rows: MatmulInput, weight: Quantized, dtype: DTypeLike) -> Array:
        x = rows.inputs()
        if self.rounding == "bfloat16":
            x = (x.view(jnp.uint32) + 0x8000 >> 16 << 16).view(jnp.float32)
        elif self.rounding == "FP4" and weight.format.element == "e2m1":
            values, scales, row_scales = round_activations(x, weight.format)
            x = ((values * scales[..., None]).reshape(len(x), -1) * row_scales)[:, : x.shape[1]]
        elif weight.format.element == "e4m3":
            x = in_fp8(x, terms=2 if self.rounding.startswith("two") else 1)
        return rows.finish(self.linear(MatmulInput(x, rows.live), weight.dequantize()))


def in_fp8(x: Array, terms: int) -> Array:
    """With a scale for each row."""
    scales = jnp.maximum(jnp.abs(x).max(axis=-1, keepdims=True), 1e-25) / 448
    total = jnp.zeros_like(x)
    for _ in range(terms):
        total += nearest_representable(x / scales - total, "e4m3")
    return total * scales


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--windows", type=int, default=8, help="of 512 tokens")
    options = parser.parse_args()
    tokenizer = require_tokenizer(open_source(options.model))
    windows = cut_windows(read_tokens(options.text, tokenizer, 512 * options.windows), tokenizer, 512)[
        : options.windows
    ]
    reference = predict(jaxinfer.load(options.model, route="xla"), windows)
    for quant, roundings in ROUNDINGS.items():
        model = jaxinfer.load(options.model, quant, route="xla")
        for rounding in roundings:
            kl = divergence(reference, predict(replace(model, route=RoundingRoute(rounding)), windows))
            print(
                f"{quant} by {rounding}: KL {kl.kl:.4f} ± {kl.kl_error:.4f}, top-1 {kl.top1_agreement:.1%}", flush=True
            )


if __name__ == "__main__":
    main()
