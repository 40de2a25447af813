"""A `Model` that is already in memory, as a source of weights: to save it, to round it, or to lay it out anew."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxinfer.digests import digest
from jaxinfer.errors import ModelError
from jaxinfer.hub import CopiedSource, Source
from jaxinfer.loading.checkpoint import COMPANIONS, tower_of
from jaxinfer.loading.provenance import original_name
from jaxinfer.loading.shards import join_shards
from jaxinfer.loading.storage import HostWeight, Storage, WeightReader, as_floats
from jaxinfer.models.model import Model
from jaxinfer.models.weight_spec import WeightSpec
from jaxinfer.models.weights import Params, check_readable, check_weights_match_config
from jaxinfer.quant.arrays import Quantized, formats_in
from jaxinfer.quant.formats import Format


def copy_files(source: Source) -> CopiedSource:
    """The config and the tokenizer, for `Model.files`."""
    if isinstance(source, CopiedSource):
        return source
    is_needless = {"tokenizer.model": source.has("tokenizer.json")}  # it would have to be downloaded
    files = {file: source.read_bytes(file) for file in filter(source.has, COMPANIONS) if not is_needless.get(file)}
    return CopiedSource.of(original_name(source), files)


def with_tower(files: CopiedSource, source: Source) -> CopiedSource:
    """Adds the vision tower of the source that `files` were copied from, once its weights are downloaded."""
    if files is source or (tower := tower_of(source)) is None:
        return files
    return replace(files, tower=tower, digest=digest((files.digest, tower.sample()), 64))


def files_of(model: Model) -> CopiedSource:
    if model.files is None:
        raise ModelError("this Model has no config.json or tokenizer; take one from `jaxinfer.load` or `LLM.model`")
    return model.files


class MemoryWeights(Storage, WeightReader):
    """Reads a model's weights back to the host, whole and in a checkpoint's layout."""

    def __init__(self, model: Model) -> None:
        check_readable(model.params, "the model's weights")
        self.model = model
        self.config = model.config

    @property
    def format(self) -> Format | None:
        return min(formats_in(self.model.params.layers), key=lambda kind: kind.bits, default=None)

    @property
    def loaded_model(self) -> Model:
        return self.model

    def format_of(self, spec: WeightSpec) -> Format | None:
        return spec.format(self.format)

    def open(self) -> WeightReader:
        return self

    def pieces(self, spec: WeightSpec) -> Iterator[HostWeight]:
        shards = self._shards(spec)
        if len(shards) == 1:
            yield from shards[0]
        elif formats_in(shards):
            raise ModelError("a quantized model on a mesh stays as it is; for other options, load it again with them")
        else:
            yield self.floats(spec)

    def floats(self, spec: WeightSpec) -> np.ndarray:
        whole = join_shards([np.concatenate(list(map(as_floats, parts))) for parts in self._shards(spec)], spec)
        if whole.shape != spec.shape:
            raise ModelError(f"the model's {spec.field} is {list(whole.shape)}, and should be {list(spec.shape)}")
        return whole

    @functools.cached_property
    def _params(self) -> Params:
        """The model's params, checked against its config.

        The check waits for the first read, because a model that is used unchanged cannot lose an extra weight.
        """
        check_weights_match_config(self.model.params, self.config, "the model's weights")
        return self.model.params

    def _shards(self, spec: WeightSpec) -> list[list[HostWeight]]:
        """Returns the parts of each shard of a weight. They are host copies, as the caller may donate the model."""
        placement = self.model.placement
        weight = self._params.get(spec)
        if placement.spans_hosts:
            raise ModelError("a model that spans hosts cannot be gathered on one; checkpoint its params with Orbax")
        count = placement.shards if spec.is_split(placement.shards) else 1
        on_host = jax.tree.map(np.array, weight)

        def shard(index: int) -> list[HostWeight]:
            local: Any = jax.tree.map(lambda array: np.split(array, count)[index], on_host)
            parts = local if isinstance(local, tuple) else (local,)
            return [self.model.route.unpack(part) if isinstance(part, Quantized) else part for part in parts]

        return list(map(shard, range(count)))
