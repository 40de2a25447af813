"""The weights that a config implies: their names and shapes, which are quantized, and how devices share them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
from jax import Array

from jaxinfer.formats import INT8, Format
from jaxinfer.models.config import Attention, Block, Config, DeltaNet
from jaxinfer.ops.quantized import Quantized
from jaxinfer.quant.weight import Weight


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Layer:
    """A field is None if the layer's `Block` has no use for it. Snapshots are filed by the order of the fields."""

    attention_norm: Array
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

    mlp_norm: Array
    gate_up: Weight | None = None
    down: Weight | None = None
    mlp_out_norm: Array | None = None

    router: Weight | None = None  # a row for each expert, and then one for the shared expert
    router_bias: Array | None = None
    experts_gate_up: Weight | None = None  # each expert's matrix in turn
    experts_gate_up_bias: Array | None = None
    experts_down: Weight | None = None
    experts_down_bias: Array | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Params:
    embedding: Array | Quantized
    layers: tuple[Layer, ...]  # not stacked: XLA would copy each slice before handing it to a kernel
    final_norm: Array
    head: Weight | None = None  # None when it is the embedding


class Run(NamedTuple):
    """Consecutive rows, in units that a device has whole: heads, say."""

    units: int
    width: int = 1


class Spec(NamedTuple):
    field: str
    layer: int | None
    runs: tuple[Run, ...]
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

    def is_split(self, shares: int) -> bool:
        """A vocabulary that does not divide is whole on each device."""
        return shares > 1 and self.split is not None and (self.layer is not None or self.shape[0] % shares == 0)


def specs(config: Config) -> Iterator[Spec]:
    """The largest first, so that they load while memory is still empty."""
    for field in ("embedding",) if config.tied_head else ("embedding", "head"):
        yield Spec(field, None, (Run(config.vocab_size),), config.hidden_size, "runs")
    yield Spec("final_norm", None, (Run(config.hidden_size),))
    for index, block in enumerate(config.blocks):
        hidden, mixer = config.hidden_size, block.mixer
        norms = ["attention_norm", "mlp_norm", *["attention_out_norm", "mlp_out_norm"] * block.sandwiched]
        yield from (Spec(field, index, (Run(hidden),)) for field in norms)
        yield from _attention(index, hidden, mixer) if isinstance(mixer, Attention) else _delta(index, hidden, mixer)
        yield from _mlp(index, hidden, block)


def _attention(layer: int, hidden: int, shape: Attention) -> Iterator[Spec]:
    size = shape.head_size
    runs = Run(shape.heads, size * (1 + shape.gated)), Run(shape.kv_heads, size), Run(shape.kv_heads, size)
    yield Spec("qkv", layer, runs, hidden, "runs")
    yield Spec("attention_out", layer, (Run(hidden),), shape.heads * size, "inputs")
    if shape.qkv_bias:
        yield Spec("qkv_bias", layer, runs, split="runs")
    if shape.out_bias:
        yield Spec("attention_out_bias", layer, (Run(hidden),))
    if shape.normed:
        yield from (Spec(field, layer, (Run(size),)) for field in ("query_norm", "key_norm"))
    if shape.sinks:
        yield Spec("sinks", layer, (Run(shape.heads),), split="runs")


def _delta(layer: int, hidden: int, shape: DeltaNet) -> Iterator[Spec]:
    keys, values, heads = Run(shape.key_heads, shape.key_size), Run(shape.heads, shape.value_size), Run(shape.heads)
    yield Spec("delta_in", layer, (keys, keys, values, values), hidden, "runs")
    yield Spec("delta_rates", layer, (heads, heads), hidden, "runs", exact=True)
    yield Spec("convolution", layer, (keys, keys, values), shape.taps, "runs", exact=True)
    yield from (Spec(field, layer, (heads,), split="runs") for field in ("log_speeds", "rate_bias"))
    yield Spec("delta_norm", layer, (Run(shape.value_size),))
    yield Spec("delta_out", layer, (Run(hidden),), shape.heads * shape.value_size, "inputs")


def _mlp(layer: int, hidden: int, block: Block) -> Iterator[Spec]:
    if block.mlp_size:
        yield Spec("gate_up", layer, (Run(block.mlp_size),) * 2, hidden, "runs")
        yield Spec("down", layer, (Run(hidden),), block.mlp_size, "inputs")
    if experts := block.experts:
        routes = (Run(experts.total), *[Run(1)] * bool(block.mlp_size))
        matrices = [
            Spec("router", layer, routes, hidden, exact=True),
            Spec("experts_gate_up", layer, (Run(experts.size),) * 2, hidden, "experts", experts.total),
            Spec("experts_down", layer, (Run(hidden),), experts.size, "experts", experts.total),
        ]
        yield from matrices
        if experts.biased:
            yield from (spec._replace(field=f"{spec.field}_bias", inputs=None) for spec in matrices)


def build_params(config: Config, make: Callable[[Spec], Any]) -> Params:
    made: dict[int | None, dict[str, Any]] = {}
    for spec in specs(config):
        made.setdefault(spec.layer, {})[spec.field] = make(spec)
    return Params(**made.pop(None), layers=tuple(Layer(**fields) for fields in made.values()))


def count_weights(config: Config) -> int:
    return sum(math.prod(spec.shape) for spec in specs(config))
