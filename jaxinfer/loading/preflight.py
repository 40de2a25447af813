"""Finds what loading would refuse, without reading or downloading any weights."""

import contextlib
from collections.abc import Iterator

from jaxinfer.errors import ModelError
from jaxinfer.loading.bert import BertInfo
from jaxinfer.loading.checkpoint_info import CheckpointInfo
from jaxinfer.loading.model import read_end_tokens
from jaxinfer.loading.safetensors import weight_files
from jaxinfer.loading.sentence_transformers import read_embedding_head, read_score_activation
from jaxinfer.loading.shards import check_input_split, check_shards, device_counts
from jaxinfer.models.weights import specs
from jaxinfer.sampling_params import read_sampling_defaults
from jaxinfer.text.tokenizer import require_tokenizer


def check_loadable(info: CheckpointInfo) -> None:
    """Checks the settings and the tokenizer; and if the weights are at hand, their names, shapes and types."""
    source = info.source
    read_end_tokens(source, info.raw, require_tokenizer(source))
    read_sampling_defaults(source)
    info.storage.check_without_download()


def check_bert_loadable(info: BertInfo) -> None:
    """Checks the tokenizer and sentence-transformers' files, and that there are weights."""
    source = info.source
    require_tokenizer(source)
    if info.task == "rerank":
        read_score_activation(source)
    else:
        read_embedding_head(source, info.config.hidden_size, "mean")
    weight_files(source)


def check_splittable(info: CheckpointInfo, shards: int) -> None:
    check_shards(info.config, shards)
    for spec in specs(info.config) if shards > 1 else ():
        if spec.split == "inputs" and (kind := info.storage.format_of(spec)):
            check_input_split(spec, kind.unit, shards, is_shuffled=info.storage.has_shuffled_inputs(spec))


def splittable_counts(info: CheckpointInfo) -> Iterator[int]:
    """The numbers of devices that the checkpoint can be split over."""
    for shards in device_counts(info.config):
        with contextlib.suppress(ModelError):
            check_splittable(info, shards)
            yield shards
