"""Finds what loading would refuse, without reading or downloading any weights."""

import contextlib
from collections.abc import Iterator

from jaxinfer.errors import ModelError
from jaxinfer.hub import is_local
from jaxinfer.loading.checkpoint_info import CheckpointInfo
from jaxinfer.loading.foreign.module import QuantizationScheme
from jaxinfer.loading.gguf_weights import GgufWeights
from jaxinfer.loading.model import read_end_tokens
from jaxinfer.loading.safetensors import weight_files
from jaxinfer.loading.shards import check_input_split, check_shards, device_counts
from jaxinfer.models.weights import specs
from jaxinfer.sampling_params import read_sampling_defaults
from jaxinfer.text.tokenizer import require_tokenizer


def check_loadable(info: CheckpointInfo) -> None:
    """Checks the settings and the tokenizer; and if the weights are at hand, their names, shapes and types."""
    source = info.source
    scheme = info.storage
    if isinstance(scheme, QuantizationScheme) and scheme.is_shuffled and info.config.experts:
        raise ModelError("experts with shuffled inputs (desc_act) are not supported; choose another checkpoint")
    read_end_tokens(source, info.raw, require_tokenizer(source))
    read_sampling_defaults(source)
    files = weight_files(source) if isinstance(scheme, QuantizationScheme | None) else None
    if missing := [file for file in files or () if not source.has(file)]:
        source.path(missing[0])
    if is_local(source) or (files and all((source.folder / file).is_file() for file in files)):
        info.open_weights()


def check_splittable(info: CheckpointInfo, shards: int) -> None:
    check_shards(info.config, shards)
    storage = info.storage
    for spec in specs(info.config) if shards > 1 else ():
        if spec.split == "inputs" and (kind := info.stored_format_of(spec)):
            is_shuffled = (isinstance(storage, QuantizationScheme) and storage.is_shuffled) or (
                isinstance(storage, GgufWeights) and storage.has_shuffled_inputs(spec)
            )
            check_input_split(spec, kind.unit, shards, is_shuffled=is_shuffled)


def splittable_counts(info: CheckpointInfo) -> Iterator[int]:
    """The numbers of devices that the checkpoint can be split over."""
    for shards in device_counts(info.config):
        with contextlib.suppress(ModelError):
            check_splittable(info, shards)
            yield shards
