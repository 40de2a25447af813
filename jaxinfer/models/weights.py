"""The weights that a config implies: their names and shapes, which are quantized, and how they are sharded."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxinfer.errors import ModelError
from jaxinfer.models.config import Attention, Block, Config, DeltaNet
from jaxinfer.quant.arrays import Quantized, Weight
from jaxinfer.quant.formats import INT8, Format


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Layer:
    """The weights of one decoder layer; None where it has none. Fingerprints depend on the order of the fields."""

    attention_norm: Array | None = None
    qkv: Weight | None = None  # the query, key and value projections, stacked
    qkv_bias: Array | None = None
    query_norm: Array | None = None
    key_norm: Array | None = None
    sinks: Array | None = None
    attention_out: Weight | None = None
    attention_out_bias: Array | None = None
    attention_out_norm: Array | None = None

    delta_in: Weight | None = None  # queries, keys, values, and a gate for the outputs
    delta_rates: Weight | None = None
    convolution: Array | None = None
    log_speeds: Array | None = None
    rate_bias: Array | None = None
    delta_norm: Array | None = None
    delta_out: Weight | None = None

    mlp_norm: Array | None = None
    gate_up: Weight | None = None
    down: Weight | None = None
    mlp_out_norm: Array | None = None

    router: Weight | None = None  # a row for each expert, and then one for the shared expert
    router_bias: Array | None = None
    experts_gate_up: Weight | None = None  # each expert's matrix in turn
    experts_gate_up_bias: Array | None = None
    experts_down: Weight | None = None
    experts_down_bias: Array | None = None
    router_norm: Array | None = None
    expert_scales: Array | None = None
    experts_norm: Array | None = None
    experts_out_norm: Array | None = None
    shared_out_norm: Array | None = None

    input_gate: Weight | None = None  # gates the layer's own embedding of the token
    input_out: Weight | None = None
    input_out_norm: Array | None = None
    output_scale: Array | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Params:
    """All of a model's weights."""

    embedding: Array | Quantized
    layers: tuple[Layer, ...]  # not stacked: XLA would copy each slice before handing it to a kernel
    final_norm: Array
    head: Weight | None = None  # None when it is the embedding

    # Per-layer embeddings. Each layer's is the sum of a row's part from the table and a projection of the embedding.
    layer_embeddings: Array | Quantized | None = None
    layer_projection: Weight | None = None
    layer_projection_norm: Array | None = None

    def get(self, spec: "WeightSpec") -> Any:
        return getattr(self if spec.layer is None else self.layers[spec.layer], spec.field)

    def __repr__(self) -> str:
        return f"Params({len(self.layers)} layers, {len(jax.tree.leaves(self))} arrays)"


class Segment(NamedTuple):
    """A stretch of a stacked matrix's rows, in units that are never split across devices, such as heads."""

    units: int
    width: int = 1


class WeightSpec(NamedTuple):
    """One weight's name and shape, and how it is quantized and split across devices."""

    field: str
    layer: int | None
    runs: tuple[Segment, ...]
    inputs: int | None = None  # None for a vector
    split: Literal["runs", "inputs", "experts", None] = None  # what devices divide among them
    experts: int = 0  # if any, each has the runs
    exact: bool = False  # a small matrix that stays in float32, as vectors do

    @property
    def shape(self) -> tuple[int, ...]:
        rows = max(self.experts, 1) * sum(run.units * run.width for run in self.runs)
        return (rows,) if self.inputs is None else (rows, self.inputs)

    @property
    def is_float32(self) -> bool:
        return self.exact or self.inputs is None

    def format(self, kind: Format | None) -> Format | None:
        """The embedding and the head, which are in no layer, are sensitive: if quantized at all, they are int8."""
        return None if self.is_float32 else INT8 if kind and self.layer is None else kind

    def is_split(self, shards: int) -> bool:
        """A vocabulary that does not divide is whole on each device."""
        return shards > 1 and self.split is not None and (self.layer is not None or self.shape[0] % shards == 0)


def specs(config: Config) -> Iterator[WeightSpec]:
    """The largest first, so that they load while memory is still empty."""
    for field in ("embedding",) if config.tied_head else ("embedding", "head"):
        yield WeightSpec(field, None, (Segment(config.vocab_size),), config.hidden_size, "runs")
    yield WeightSpec("final_norm", None, (Segment(config.hidden_size),))
    if size := config.blocks[0].input_size:
        width = size * len(config.blocks)
        yield WeightSpec("layer_embeddings", None, (Segment(config.vocab_size),), width, "runs")
        yield WeightSpec("layer_projection", None, (Segment(width),), config.hidden_size)
        yield WeightSpec("layer_projection_norm", None, (Segment(size),))
    for index, block in enumerate(config.blocks):
        hidden = config.hidden_size
        mixer = block.mixer
        yield from (WeightSpec(field, index, (Segment(hidden),)) for field in _norms(block))
        yield from _attention(index, hidden, mixer) if isinstance(mixer, Attention) else _delta(index, hidden, mixer)
        yield from _mlp(index, hidden, block)
        if block.input_size:
            yield WeightSpec("input_gate", index, (Segment(block.input_size),), hidden)
            yield WeightSpec("input_out", index, (Segment(hidden),), block.input_size)
        if block.scaled:
            yield WeightSpec("output_scale", index, (Segment(1),))


def _norms(block: Block) -> Iterator[str]:
    """The norms that are as wide as the hidden state."""
    if block.norms != "after":
        yield from ("attention_norm", "mlp_norm")
    if block.norms != "before":
        yield from ("attention_out_norm", "mlp_out_norm")
    if block.experts and block.experts.sandwiched:
        yield from ("router_norm", "experts_norm", "experts_out_norm", "shared_out_norm")
    if block.input_size:
        yield "input_out_norm"


def _attention(layer: int, hidden: int, shape: Attention) -> Iterator[WeightSpec]:
    size = shape.head_size
    queries = Segment(shape.heads, size * (1 + shape.gated))
    keys = Segment(shape.kv_heads, size)
    runs = tuple(queries if part == "q" else keys for part in shape.projections)
    yield WeightSpec("qkv", layer, runs, hidden, "runs")
    yield WeightSpec("attention_out", layer, (Segment(hidden),), shape.heads * size, "inputs")
    if shape.qkv_bias:
        yield WeightSpec("qkv_bias", layer, runs, split="runs")
    if shape.out_bias:
        yield WeightSpec("attention_out_bias", layer, (Segment(hidden),))
    for field, run in zip(("query_norm", "key_norm"), runs, strict=False):
        if shape.normed_across_heads:
            yield WeightSpec(field, layer, (run,), split="runs")
        elif shape.normed:
            yield WeightSpec(field, layer, (Segment(size),))
    if shape.sinks:
        yield WeightSpec("sinks", layer, (Segment(shape.heads),), split="runs")


def _delta(layer: int, hidden: int, shape: DeltaNet) -> Iterator[WeightSpec]:
    keys = Segment(shape.key_heads, shape.key_size)
    values = Segment(shape.heads, shape.value_size)
    heads = Segment(shape.heads)
    yield WeightSpec("delta_in", layer, (keys, keys, values, values), hidden, "runs")
    yield WeightSpec("delta_rates", layer, (heads, heads), hidden, "runs", exact=True)
    yield WeightSpec("convolution", layer, (keys, keys, values), shape.taps, "runs", exact=True)
    yield from (WeightSpec(field, layer, (heads,), split="runs") for field in ("log_speeds", "rate_bias"))
    yield WeightSpec("delta_norm", layer, (Segment(shape.value_size),))
    yield WeightSpec("delta_out", layer, (Segment(hidden),), shape.heads * shape.value_size, "inputs")


def _mlp(layer: int, hidden: int, block: Block) -> Iterator[WeightSpec]:
    if block.mlp_size:
        yield WeightSpec("gate_up", layer, (Segment(block.mlp_size),) * 2, hidden, "runs")
        yield WeightSpec("down", layer, (Segment(hidden),), block.mlp_size, "inputs")
    if experts := block.experts:
        routes: tuple[Segment, ...] = (Segment(experts.total),)
        if block.mlp_size and not experts.sandwiched:
            routes += (Segment(1),)  # the gate of the shared expert
        matrices = [
            WeightSpec("router", layer, routes, hidden, exact=True),
            WeightSpec("experts_gate_up", layer, (Segment(experts.size),) * 2, hidden, "experts", experts.total),
            WeightSpec("experts_down", layer, (Segment(hidden),), experts.size, "experts", experts.total),
        ]
        yield from matrices
        if experts.sandwiched:
            yield WeightSpec("expert_scales", layer, routes)
        if experts.biased:
            yield from (spec._replace(field=f"{spec.field}_bias", inputs=None) for spec in matrices)


def build_params(config: Config, make: Callable[[WeightSpec], Any]) -> Params:
    made: dict[int | None, dict[str, Any]] = {}
    for spec in specs(config):
        made.setdefault(spec.layer, {})[spec.field] = make(spec)
    return Params(**made.pop(None), layers=tuple(Layer(**fields) for fields in made.values()))


def count_weights(config: Config) -> int:
    return sum(math.prod(spec.shape) for spec in specs(config))


def rows_of_shard(spec: WeightSpec, index: int, shards: int) -> np.ndarray:
    """For a weight that is split by its runs or its experts."""
    rows = []
    start = 0
    for units, width in [Segment(spec.shape[0])] if spec.split == "experts" else spec.runs:
        first = index * units // shards
        count = max(1, units // shards)
        rows.append(start + np.arange(first * width, (first + count) * width))
        start += units * width
    return np.concatenate(rows)


def check_values(weights: Any, what: str) -> None:
    """Fails unless the arrays of that pytree can be read."""
    for leaf in jax.tree.leaves(weights):
        if isinstance(leaf, jax.core.Tracer):
            raise ModelError(f"{what} are being traced; hand them over outside jit")
        if isinstance(leaf, Array) and leaf.is_deleted():
            raise ModelError(f"{what} have been donated or deleted; hand over what the step returned")


def path_of(field: str, layer: int | None) -> str:
    return field if layer is None else f"layers[{layer}].{field}"


def by_path(params: Params) -> dict[str, Any]:
    return {
        path_of(field, layer): weight
        for layer, holder in [(None, params), *enumerate(params.layers)]
        for field, weight in getattr(holder, "__dict__", {}).items()
        if weight is not None and field != "layers"
    }


def check_fields(params: Params, config: Config, what: str) -> None:
    """Fails unless they have just the weights that the config implies. Code that goes by it would lose any other."""
    present = by_path(params).keys()
    implied = {path_of(spec.field, spec.layer) for spec in specs(config)}
    if extra := present - implied:
        raise ModelError(f"{what} have {min(extra)}, for which the model's config has no place")
    if missing := implied - present:
        raise ModelError(f"{what} lack {min(missing)}")
