"""Low-rank adapters (LoRA; Hu et al., arXiv 2106.09685), as users train them and as a forward pass applies them.

An adapter adds `scale * b @ a` to some matrices. The decoder stacks matrices, such as those of queries, keys and
values, so their adapters are stacked too: the `a` one under another, and the `b` along a diagonal.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxinfer.backends.reference.lora import Factors, PackedFactors
from jaxinfer.errors import ModelError
from jaxinfer.models.config import Config
from jaxinfer.models.latent_up import stored_specs
from jaxinfer.models.weight_spec import WeightSpec
from jaxinfer.models.weights import rows_of_shard
from jaxinfer.sharding import Placement

_NOT_LINEAR = (
    "embedding",
    "layer_embeddings",
    "ngram_embeddings",
    "position_embedding",
    "convolution",
    "ngram_convolution",
)


class Target(NamedTuple):
    """One of transformers' linear modules, and where it lies among the decoder's weights."""

    module: str  # such as "model.layers.0.self_attn.q_proj"
    spec: WeightSpec
    first: int  # the index of the module's first row in the stacked matrix
    rows: int
    row_order: tuple[int, ...] = ()  # the module's row for each of those rows, if they are in another order


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Lora:
    """A LoRA adapter: a pytree whose leaves are its factors, so optax trains it as it is."""

    factors: dict[str, Factors]  # by module
    scales: tuple[tuple[Target, float], ...] = field(metadata={"static": True})
    base: str = field(metadata={"static": True})  # the name of the base model
    base_specs: tuple[WeightSpec, ...] = field(metadata={"static": True})  # that model's `adaptable_specs`
    # Its file also adapts the vision tower. Those factors are not read, so the adapter is right only for text.
    changes_tower: bool = field(default=False, metadata={"static": True})

    @property
    def rank(self) -> int:
        """The highest rank of any module."""
        return max(np.shape(pair.a)[0] for pair in self.factors.values())

    def __repr__(self) -> str:
        kinds = sorted({module.rpartition(".")[2] for module in self.factors})
        return f"Lora(for {self.base}, {len(self.factors)} modules: {', '.join(kinds)})"

    def check_fits(self, config: Config) -> None:
        if self.base_specs != adaptable_specs(config):
            raise ModelError(f"the adapter is for {self.base}, whose layers have other shapes than this model's")
        self.check_factors()

    def check_factors(self) -> None:
        if self.factors.keys() != {target.module for target, _ in self.scales}:
            raise ModelError("the adapter's factors have gained or lost a module; make a new one with `new_lora`")
        for target, _ in self.scales:
            check_factors(target, *(np.shape(factor) for factor in self.factors[target.module]))


def check_factors(target: Target, a: Sequence[int], b: Sequence[int], rank: int | None = None) -> None:
    """Raises unless `a` and `b`, the shapes of two LoRA factors, fit `target`. `rank` defaults to that of `a`."""
    rank = (a[0] if a else 1) if rank is None else rank
    if (expected := ([rank, target.spec.inputs], [target.rows, rank])) != (list(a), list(b)):
        raise ModelError(
            f"the adapter's factors for {target.module} are {list(a)} and {list(b)}, "
            f"and at rank {rank} this model needs {expected[0]} and {expected[1]}"
        )


@functools.cache
def adaptable_specs(config: Config) -> tuple[WeightSpec, ...]:
    """The specs of the matrices that LoRA can adapt: every linear projection except those of experts.

    Latent attention's two halves count as their joined matrix. The head is included even if it is tied.
    """
    matrices = (spec for spec in stored_specs(replace(config, tied_head=False)) if spec.inputs and not spec.experts)
    linear = (spec for spec in matrices if spec.field not in _NOT_LINEAR)
    return tuple(sorted(linear, key=lambda spec: spec.layer is None))


def stacked_factors(lora: Lora, xp: Any = jnp) -> dict[WeightSpec, Factors]:
    """The stacked factors of each matrix that the adapter changes, with the scales folded into `b`.

    `xp` is `jnp` or NumPy.
    """
    parts: dict[WeightSpec, list[Factors]] = {}
    for target, scale in lora.scales:
        a, b = (xp.asarray(factor, xp.float32) for factor in lora.factors[target.module])
        if target.row_order:
            b = b[np.array(target.row_order)]
        row_padding = target.first, target.spec.shape[0] - target.first - target.rows
        parts.setdefault(target.spec, []).append(Factors(a, xp.pad(b * scale, [row_padding, (0, 0)])))
    return {
        spec: Factors(xp.concatenate([pair.a for pair in pairs]), xp.concatenate([pair.b for pair in pairs], axis=1))
        for spec, pairs in parts.items()
    }


def stacked_spans(lora: Lora) -> dict[WeightSpec, np.ndarray]:
    """For each matrix that the adapter changes, the columns of the stacked `b` that each segment uses.

    Each array is [segments, 2], with the start and end of those columns, not counting padding.
    """
    spans: dict[WeightSpec, np.ndarray] = {}
    for target, _ in lora.scales:
        ends = segment_ends(target.spec)
        spec_spans = spans.setdefault(target.spec, np.zeros((len(ends), 2), np.int32))
        begin = spec_spans.max()
        rank = len(lora.factors[target.module].a)
        spec_spans[(target.first < ends) & (ends <= target.first + target.rows)] = begin, begin + rank
    return spans


def segment_ends(spec: WeightSpec, shards: int = 1) -> np.ndarray:
    """The end row (exclusive) of each segment, in one device's shard of the matrix."""
    return np.cumsum([max(1, units // shards) * width for units, width in spec.segments], dtype=np.int32)


class Adapters(NamedTuple):
    """The adapters that a forward pass can apply: factors by field, which are [adapters, ...]."""

    layers: tuple[dict[str, Factors | PackedFactors], ...]
    outer: dict[str, Factors | PackedFactors]  # of the matrices that are in no layer
    indices: Array | None = None  # [batch, 1 or nodes]: each row's adapter, or -1. With None, all rows use adapter 0

    @classmethod
    def of(cls, config: Config, factors: Mapping[WeightSpec, Factors | PackedFactors]) -> "Adapters":
        adapters = cls(tuple({} for _ in config.blocks), {})
        for spec, pair in factors.items():
            adapters.layer_factors(spec)[spec.field] = pair
        return adapters

    def layer_factors(self, spec: WeightSpec) -> dict[str, Factors | PackedFactors]:
        """The factors, by field, of the layer that `spec` is in; or `outer`, if `spec` is in no layer."""
        return self.outer if spec.layer is None else self.layers[spec.layer]

    @classmethod
    def from_one_lora(cls, lora: Lora, config: Config, dtype: DTypeLike) -> "Adapters":
        """Builds the `Adapters` that apply this one adapter to every row."""
        factors = {
            spec: Factors(*(factor[None].astype("float32" if spec.exact else dtype) for factor in pair))
            for spec, pair in stacked_factors(lora).items()
        }
        return cls.of(config, factors)

    def shard(self, config: Config, placement: Placement) -> "Adapters":
        """Inside `on_each_device`: the part of the factors that goes with this device's weights."""
        shards = placement.shards
        index = placement.index()

        def cut(spec: WeightSpec, whole: Factors | PackedFactors) -> Factors | PackedFactors:
            if not spec.is_split(shards):
                return whole
            if spec.split == "inputs":
                return whole._replace(a=whole.a.reshape(*whole.a.shape[:2], shards, -1)[:, :, index])
            outputs = jnp.array([rows_of_shard(spec, device, shards) for device in range(shards)])[index]
            if isinstance(whole, PackedFactors):
                return whole._replace(b=whole.b[:, :, outputs], segment_ends=segment_ends(spec, shards))
            return whole._replace(b=whole.b[:, outputs])

        present = {spec: self.layer_factors(spec).get(spec.field) for spec in adaptable_specs(config)}
        local = {spec: cut(spec, factors) for spec, factors in present.items() if factors}
        return Adapters.of(config, local)._replace(indices=self.indices)
