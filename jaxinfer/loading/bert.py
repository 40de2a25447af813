"""Reads the weights of BERT, RoBERTa and XLM-RoBERTa from transformers' safetensors."""

import re
from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp

from jaxinfer.backends.route import Route
from jaxinfer.errors import ModelError
from jaxinfer.host import format_bytes
from jaxinfer.hub import Source
from jaxinfer.loading.checkpoint_info import dtype_name
from jaxinfer.loading.safetensors import list_tensors
from jaxinfer.loading.sentence_transformers import read_text_settings
from jaxinfer.loading.tensor_reader import TensorReader
from jaxinfer.memory import free_memory
from jaxinfer.models.encoders.bert import Bert, BertConfig, BertEmbeddings, BertLayer
from jaxinfer.models.encoders.head import Dense, Head
from jaxinfer.models.settings import Settings
from jaxinfer.models.weight_spec import Segment, WeightSpec
from jaxinfer.quant.arrays import quantized_bytes
from jaxinfer.quant.formats import Format
from jaxinfer.tasks import bert_task
from jaxinfer.text.encoder_tokenizer import TextSettings


@dataclass(frozen=True)
class BertInfo:
    """What is known of a model before its weights are read."""

    source: Source
    task: Literal["embed", "rerank"]
    config: BertConfig
    text_settings: TextSettings
    stated_dtype: str

    @classmethod
    def read(cls, source: Source, max_model_len: int | None = None) -> "BertInfo":
        raw = source.read_json("config.json")
        settings = Settings(raw)
        settings.expect("quantization_config", None)
        config = BertConfig.read(settings)
        text_settings = read_text_settings(source, config.context_length, max_model_len, config.token_types)
        stated_dtype = dtype_name(str(raw.get("dtype") or raw.get("torch_dtype") or "float32"))
        task = bert_task(raw)
        labels = len(settings.section("id2label")) or settings.get("num_labels", 2)
        if task == "rerank" and labels != 1:
            raise ModelError(f"{source.name} is a classifier with {labels!r:.80} labels; a reranker has one")
        return cls(source, task, config, text_settings, stated_dtype)

    def weight_bytes(self, kind: Format | None, dtype: str) -> int:
        """The memory that the matrices take."""
        config = self.config
        hidden = config.hidden_size

        def matrix(layer: int | None, outputs: int, inputs: int) -> int:
            stored = WeightSpec("", layer, (Segment(outputs),), inputs).format(kind)
            return quantized_bytes(stored, outputs, inputs) if stored else outputs * inputs * jnp.dtype(dtype).itemsize

        layer = matrix(0, 4 * hidden + config.mlp_size, hidden) + matrix(0, hidden, config.mlp_size)
        return matrix(None, config.vocab_size, hidden) + config.layers * layer


def open_tensors(info: BertInfo, kind: Format | None, dtype: str, route: Route) -> TensorReader:
    """Downloads the weights if need be, once they are known to fit."""
    name = info.source.name
    needed = info.weight_bytes(kind, dtype)
    if needed > (free := free_memory()):
        raise ModelError(f"{name} needs {format_bytes(needed)}, and {format_bytes(free)} is free; see --quant")
    tensors = {_canonical_name(stored): tensor for stored, tensor in list_tensors(info.source).items()}
    return TensorReader(name, tensors, kind, dtype, route)


def read_bert(reader: TensorReader, config: BertConfig) -> Bert:
    hidden = config.hidden_size

    def read_layer(prefix: str) -> BertLayer:
        return BertLayer(
            qkv=reader.equalized_linear(
                [f"{prefix}.attention.self.{part}" for part in ("query", "key", "value")], hidden, hidden
            ),
            attention_out=reader.linear([f"{prefix}.attention.output.dense"], hidden, hidden),
            attention_out_norm=reader.norm(f"{prefix}.attention.output.LayerNorm", hidden),
            up=reader.equalized_linear([f"{prefix}.intermediate.dense"], config.mlp_size, hidden),
            down=reader.linear([f"{prefix}.output.dense"], hidden, config.mlp_size),
            mlp_out_norm=reader.norm(f"{prefix}.output.LayerNorm", hidden),
        )

    positions = config.first_position + config.context_length
    embeddings = BertEmbeddings(
        tokens=reader.sensitive("embeddings.word_embeddings.weight", config.vocab_size, hidden),
        token_types=reader.exact("embeddings.token_type_embeddings.weight", config.token_types, hidden),
        positions=reader.exact("embeddings.position_embeddings.weight", positions, hidden),
        norm=reader.norm("embeddings.LayerNorm", hidden),
    )
    layers = tuple(read_layer(f"encoder.layer.{index}") for index in range(config.layers))
    reader.check_all_read(("embeddings.", "encoder."))  # the rest are heads for other tasks
    return Bert(embeddings, layers, config)


def read_classifier(reader: TensorReader, hidden_size: int, activation: str) -> Head:
    """The head of a model for sequence classification with one label."""

    def read_dense(module: str, outputs: int, activation: str) -> Dense:
        weight = reader.exact(f"{module}.weight", outputs, hidden_size)
        return Dense(weight, reader.exact(f"{module}.bias", outputs), activation)

    is_roberta = reader.has("classifier.out_proj.weight")
    first, second = ("classifier.dense", "classifier.out_proj") if is_roberta else ("pooler.dense", "classifier")
    return Head((read_dense(first, hidden_size, "tanh"), read_dense(second, 1, activation)), pooling=("cls",))


def _canonical_name(name: str) -> str:
    """A tensor's name in a model with no head, as transformers writes it today."""
    name = re.sub(r"^(bert|roberta)\.", "", name)
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
