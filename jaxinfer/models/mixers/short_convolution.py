"""LFM2's mixer: a short convolution between two gates."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.layers import MatmulInput
from jaxinfer.kv_cache.cache import Entry
from jaxinfer.models.layer import Layer, LayerContext, layer_record
from jaxinfer.models.mixers.base import Mixer
from jaxinfer.models.mixers.convolution import ConvolutionLayout, convolve
from jaxinfer.models.weight_spec import Segment, WeightSpec
from jaxinfer.quant.arrays import Weight


@layer_record
class ShortConvolutionLayer(Layer):
    """The weights of a layer whose mixer is a short convolution."""

    convolution_in: Weight  # the gate before the convolution, the gate after it, and the values
    convolution: Array  # [channels, taps]
    convolution_out: Weight


@dataclass(frozen=True)
class ShortConvolution(Mixer):
    """The shape of a layer of short convolution."""

    channels: int
    taps: int  # the kernel size

    weights_type = ShortConvolutionLayer

    def __str__(self) -> str:
        return f"short convolution ({self.taps} taps)"

    def weight_specs(self, layer: int, hidden_size: int) -> Iterator[WeightSpec]:
        channels = Segment(self.channels)
        yield WeightSpec("convolution_in", layer, (channels,) * 3, hidden_size, "segments")
        yield WeightSpec("convolution", layer, (channels,), self.taps, "segments", exact=True)
        yield WeightSpec("convolution_out", layer, (Segment(hidden_size),), self.channels, "inputs")

    def pool_layout(self, dtype: str) -> ConvolutionLayout:
        return ConvolutionLayout(1, self.channels, self.taps)

    def shard(self, shards: int) -> "ShortConvolution":
        return replace(self, channels=self.channels // shards)

    def obstacles_to_sharding(self, shards: int) -> Iterator[str]:
        if self.channels % shards:
            yield f"{self.channels} channels"

    def fingerprint_numbers(self) -> Iterator[float]:
        yield self.taps

    @jax.named_scope("convolution")
    def apply(self, context: LayerContext[ShortConvolutionLayer], x: Array) -> tuple[Array, Entry]:
        weights = context.weights
        projected = context.project("convolution_in", context.normed(x, weights.attention_norm))
        input_gates, output_gates, values = jnp.split(projected, 3, axis=1)
        outputs, entry = convolve(context, input_gates * values, weights.convolution)
        gated = MatmulInput(output_gates * outputs, context.live)
        return context.project_back(x, "convolution_out", gated), entry
