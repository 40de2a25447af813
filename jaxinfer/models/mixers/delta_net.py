"""Gated DeltaNet (Yang et al., arXiv 2412.06464): linear attention, with a fixed-size state for each sequence."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from jaxinfer.backends.reference.layers import SIGMOID, SILU
from jaxinfer.kv_cache.cache import Entry
from jaxinfer.models.layer import Layer, LayerContext, layer_record
from jaxinfer.models.mixers.recurrent import Recurrent, RecurrentWeights
from jaxinfer.models.weight_spec import Segment, WeightSpec
from jaxinfer.quant.arrays import Weight


@layer_record
class DeltaNetLayer(Layer):
    """The weights of a layer whose mixer is Gated DeltaNet."""

    delta_in: Weight  # queries, keys, values, and a gate for the outputs
    delta_rates: Weight
    convolution: Array  # [channels, taps]
    log_speeds: Array
    rate_bias: Array
    delta_norm: Array
    delta_out: Weight


@dataclass(frozen=True)
class DeltaNet(Recurrent):
    """The shape of a Gated DeltaNet layer."""

    sigmoid_gate: bool = field(default=False, kw_only=True)  # of the outputs, in place of SiLU

    weights_type = DeltaNetLayer

    def __str__(self) -> str:
        return f"Gated DeltaNet ({self.heads} heads of {self.key_size} x {self.value_size})"

    def weight_specs(self, layer: int, hidden_size: int) -> Iterator[WeightSpec]:
        keys = Segment(self.key_heads, self.key_size)
        values = Segment(self.heads, self.value_size)
        heads = Segment(self.heads)
        yield WeightSpec("delta_in", layer, (keys, keys, values, values), hidden_size, "segments")
        yield WeightSpec("delta_rates", layer, (heads, heads), hidden_size, "segments", exact=True)
        yield WeightSpec("convolution", layer, (keys, keys, values), self.taps, "segments", exact=True)
        yield WeightSpec("log_speeds", layer, (heads,), split="segments")
        yield WeightSpec("rate_bias", layer, (heads,), split="segments")
        yield WeightSpec("delta_norm", layer, (Segment(self.value_size),))
        yield WeightSpec("delta_out", layer, (Segment(hidden_size),), self.heads * self.value_size, "inputs")

    def fingerprint_numbers(self) -> Iterator[float]:
        """Yields the settings that go into the model's fingerprint.

        Existing snapshots are named by that fingerprint, so a new setting must yield a number only when it is enabled.
        """
        yield self.key_heads
        if self.sigmoid_gate:
            yield 1

    @jax.named_scope("delta")
    def apply(self, context: LayerContext[DeltaNetLayer], x: Array) -> tuple[Array, Entry]:
        weights = context.weights
        normed = context.normed(x, weights.attention_norm)
        channels, gates = jnp.split(context.project("delta_in", normed), [self.channels], axis=1)
        rates = context.project("delta_rates", normed)
        no_bias = jnp.zeros(self.channels, jnp.float32)
        recurrent_weights = RecurrentWeights(weights.convolution, no_bias, weights.log_speeds, weights.rate_bias)
        outputs, entry = self.mix(context, recurrent_weights, channels, rates)
        outputs = context.norm(outputs, weights.delta_norm)
        gated = context.gated(SIGMOID if self.sigmoid_gate else SILU, gates, outputs)
        return context.project_back(x, "delta_out", gated), entry
