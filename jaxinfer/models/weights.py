"""The weights that a config implies: their names and shapes, which are quantized, and how they are sharded."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxinfer.errors import ModelError
from jaxinfer.models.config import Block, Config
from jaxinfer.models.layer import Layer
from jaxinfer.models.mixers.no_mixer import NoMixer
from jaxinfer.models.weight_spec import Segment, WeightSpec
from jaxinfer.quant.arrays import Quantized, Weight


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Params:
    """All of a model's weights."""

    embedding: Array | Quantized
    layers: tuple[Layer, ...]  # not stacked: XLA would copy each slice before handing it to a kernel
    final_norm: Array
    head: Weight | None = None  # None if the head is tied to the embedding

    # Per-layer embeddings. A layer's input sums its slice of the token's row here and a projection of the embedding.
    layer_embeddings: Array | Quantized | None = None
    layer_projection: Weight | None = None
    layer_projection_norm: Array | None = None

    position_embedding: Array | None = None
    final_norm_bias: Array | None = None

    final_streams_down: Weight | None = None  # see `hyper_connections`
    final_streams_up: Weight | None = None
    ngram_embeddings: Array | Quantized | None = None  # see `ngrams`

    def get(self, spec: WeightSpec) -> Any:
        return getattr(self if spec.layer is None else self.layers[spec.layer], spec.field)

    def __repr__(self) -> str:
        return f"Params({len(self.layers)} layers, {len(jax.tree.leaves(self))} arrays)"


def specs(config: Config) -> Iterator[WeightSpec]:
    """Yields the spec of every weight. The largest come first, so that they load while memory is still empty."""
    for field in ("embedding",) if config.tied_head else ("embedding", "head"):
        yield WeightSpec(field, None, (Segment(config.vocab_size),), config.hidden_size, "segments")
    yield WeightSpec("final_norm", None, (Segment(config.state_size),))
    if config.streams:
        yield from config.streams.final_specs(config.hidden_size)
    if tables := list(config.ngrams.values()):
        rows = sum(table.rows for table in tables)
        yield WeightSpec("ngram_embeddings", None, (Segment(rows),), tables[0].head_size, "segments")
    if config.layer_norms:
        yield WeightSpec("final_norm_bias", None, (Segment(config.hidden_size),))
    if positions := config.learned_positions:
        yield WeightSpec("position_embedding", None, (Segment(positions),), config.hidden_size, exact=True)
    if size := config.blocks[0].input_size:
        width = size * len(config.blocks)
        yield WeightSpec("layer_embeddings", None, (Segment(config.vocab_size),), width, "segments")
        yield WeightSpec("layer_projection", None, (Segment(width),), config.hidden_size)
        yield WeightSpec("layer_projection_norm", None, (Segment(size),))
    for index, block in enumerate(config.blocks):
        hidden = config.hidden_size
        if block.streams:
            yield from block.streams.layer_specs(index, hidden)
        else:
            yield from (WeightSpec(field, index, (Segment(hidden),)) for field in _norms(block))
        if block.ngrams:
            yield from block.ngrams.weight_specs(index, hidden)
        if config.layer_norms:
            yield from (WeightSpec(f"{half}_norm_bias", index, (Segment(hidden),)) for half in ("attention", "mlp"))
        yield from block.mixer.weight_specs(index, hidden)
        yield from _mlp(index, hidden, block)
        if block.input_size:
            yield WeightSpec("input_gate", index, (Segment(block.input_size),), hidden)
            yield WeightSpec("input_out", index, (Segment(hidden),), block.input_size)
        if block.scaled:
            yield WeightSpec("output_scale", index, (Segment(1),))


def _norms(block: Block) -> Iterator[str]:
    """The norms that are as wide as the hidden state."""
    if block.norms != "after":
        yield from ["attention_norm"] * (block.mixer != NoMixer())
        yield from ["mlp_norm"] * block.has_feed_forward
    if block.norms != "before":
        yield from ("attention_out_norm", "mlp_out_norm")
    if block.experts and block.experts.sandwiched:
        yield from ("router_norm", "experts_norm", "experts_out_norm", "shared_out_norm")
    if block.input_size:
        yield "input_out_norm"


def _mlp(layer: int, hidden: int, block: Block) -> Iterator[WeightSpec]:
    halves = 1 if block.activation else 2
    if block.mlp_size:
        gate_up = WeightSpec("gate_up", layer, (Segment(block.mlp_size),) * halves, hidden, "segments")
        down = WeightSpec("down", layer, (Segment(hidden),), block.mlp_size, "inputs")
        yield from (spec._replace(of_shared_expert=block.experts is not None) for spec in (gate_up, down))
    if block.biased:
        yield WeightSpec("gate_up_bias", layer, (Segment(block.mlp_size),) * halves, split="segments")
        yield WeightSpec("down_bias", layer, (Segment(hidden),))
    if experts := block.experts:
        router_rows = (Segment(experts.total), *[Segment(1)] * experts.gates_shared)
        width = experts.latent_size or hidden
        matrices = [
            WeightSpec("router", layer, router_rows, hidden, exact=True),
            WeightSpec("experts_gate_up", layer, (Segment(experts.size),) * halves, width, "experts", experts.total),
            WeightSpec("experts_down", layer, (Segment(width),), experts.size, "experts", experts.total),
        ]
        yield from matrices
        if experts.latent_size:
            yield WeightSpec("experts_in", layer, (Segment(width),), hidden)
            yield WeightSpec("experts_out", layer, (Segment(hidden),), width)
        if experts.router.choice_bias:
            yield WeightSpec("choice_bias", layer, (Segment(experts.total),))
        if experts.sandwiched:
            yield WeightSpec("expert_scales", layer, router_rows)
        if experts.biased:
            yield from (spec._replace(field=f"{spec.field}_bias", inputs=None) for spec in matrices)


def build_params(config: Config, make: Callable[[WeightSpec], Any]) -> Params:
    by_layer: dict[int | None, dict[str, Any]] = {}
    for spec in specs(config):
        by_layer.setdefault(spec.layer, {})[spec.field] = make(spec)
    layers = (block.mixer.weights_type(**by_layer[index]) for index, block in enumerate(config.blocks))
    return Params(**by_layer[None], layers=tuple(layers))


def count_weights(config: Config) -> int:
    return sum(math.prod(spec.shape) for spec in specs(config))


def rows_of_shard(spec: WeightSpec, index: int, shards: int) -> np.ndarray:
    """The indices of the rows that device `index` holds, of a weight that is split by its segments or its experts."""
    rows = []
    start = 0
    for units, width in [Segment(spec.shape[0])] if spec.split == "experts" else spec.segments:
        first = index * units // shards
        count = max(1, units // shards)
        rows.append(start + np.arange(first * width, (first + count) * width))
        start += units * width
    return np.concatenate(rows)


def check_readable(weights: Any, what: str) -> None:
    """Raises if any array of the pytree `weights` cannot be read, because it is traced, donated or deleted."""
    for leaf in jax.tree.leaves(weights):
        if isinstance(leaf, jax.core.Tracer):
            raise ModelError(f"{what} are being traced; hand them over outside jit")
        if isinstance(leaf, Array) and leaf.is_deleted():
            raise ModelError(f"{what} have been donated or deleted; hand over what the step returned")


def path_of(field: str, layer: int | None) -> str:
    return field if layer is None else f"layers[{layer}].{field}"


def weights_by_path(params: Params) -> dict[str, Any]:
    return {
        path_of(field, layer): weight
        for layer, holder in [(None, params), *enumerate(params.layers)]
        for field, weight in getattr(holder, "__dict__", {}).items()
        if weight is not None and field != "layers"
    }


def check_weights_match_config(params: Params, config: Config, what: str) -> None:
    """Raises unless `params` has exactly the weights that the config implies.

    Code that iterates over the config's specs would drop an extra weight in silence. `what` names `params` in the
    error.
    """
    present = weights_by_path(params).keys()
    implied = {path_of(spec.field, spec.layer) for spec in specs(config)}
    if extra := present - implied:
        raise ModelError(f"{what} have {min(extra)}, for which the model's config has no place")
    if missing := implied - present:
        raise ModelError(f"{what} lack {min(missing)}")
