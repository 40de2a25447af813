"""The tables of n-gram embeddings, as transformers stores them: one for each layer, in shards, beside its constants.

A model has them all in one weight.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxinfer.errors import ModelError
from jaxinfer.loading.safetensors import FLOAT_TYPES, StoredTensor
from jaxinfer.models.config import Config
from jaxinfer.models.ngrams import Ngrams


class Shard(NamedTuple):
    tensor: StoredTensor
    scale: StoredTensor | None  # an FP8 table has one scale for all its shards

    def slices(self) -> Iterator[np.ndarray]:
        if self.scale is None:
            yield from self.tensor.slices()
            return
        scale = self.scale.read().astype(np.float32)
        yield from (rows.astype(np.float32) * scale for rows in self.tensor.slices())


def take_shards(model: str, tensors: dict[str, StoredTensor], config: Config) -> list[Shard]:
    """Removes the tables and their constants from `tensors`, and checks them. Returns the shards in order."""
    shards = []
    for layer, ngrams in config.ngrams.items():
        for name, expected in _constants(layer, ngrams).items():
            if name in tensors and not np.array_equal(tensors.pop(name).read(), expected):
                raise ModelError(f"in {model}, {name} is not what config.json implies; check its seed and n-gram sizes")
        table = f"{_module(layer)}.ngram_embedding"
        parts = [tensors.pop(f"{table}.weight")] if f"{table}.weight" in tensors else []
        while (name := f"{table}.shard_{len(parts)}.weight") in tensors:
            parts.append(tensors.pop(name))
        scale = tensors.pop(f"{table}.weight_scale", None)
        _check_table(model, table, parts, scale, ngrams)
        shards += [Shard(part, scale) for part in parts]
    return shards


def table_tensors(config: Config, weight: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Splits a model's weight into each layer's table and constants."""
    for layer, ngrams in config.ngrams.items():
        yield f"{_module(layer)}.ngram_embedding.weight", weight[ngrams.first_row :][: ngrams.rows]
        yield from _constants(layer, ngrams).items()


def _module(layer: int) -> str:
    return f"model.layers.{layer}.ple.ple_embedding"


def _constants(layer: int, ngrams: Ngrams) -> Mapping[str, np.ndarray]:
    by_name = {
        "layer_multipliers": ngrams.multipliers,
        "ngram_heads_vocab_sizes": ngrams.head_rows,
        "ngram_heads_offsets": ngrams.head_offsets,
    }
    return {f"{_module(layer)}.{name}": np.array(numbers, np.int64) for name, numbers in by_name.items()}


def _check_table(model: str, table: str, parts: list[StoredTensor], scale: StoredTensor | None, ngrams: Ngrams) -> None:
    has_width = all(part.shape[1:] == (ngrams.head_size,) for part in parts)
    if not has_width or sum(part.shape[0] for part in parts) != ngrams.rows:
        raise ModelError(
            f"in {model}, the {len(parts)} tensors of {table} do not add up to {ngrams.rows} rows of "
            f"{ngrams.head_size}; check that config.json belongs to these weights"
        )
    types = FLOAT_TYPES if scale is None else ["F8_E4M3"] if np.prod(scale.shape) == 1 else []
    if any(part.dtype not in types for part in parts):
        raise ModelError(f"in {model}, {table} must be floats, or FP8 with one scale; choose another checkpoint")
