"""Builds an `Encoder` from a checkpoint, and has its route choose kernels for it."""

from dataclasses import replace
from os import PathLike

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxinfer.backends.route import Route
from jaxinfer.backends.select import choose_route
from jaxinfer.errors import ModelError
from jaxinfer.hub import Source, open_source
from jaxinfer.loading.bert import BertInfo, open_tensors, read_bert, read_classifier
from jaxinfer.loading.checkpoint_info import CheckpointInfo, check_quant, dtype_name
from jaxinfer.loading.model import read_model
from jaxinfer.loading.sentence_transformers import read_embedding_head, read_score_activation, read_text_settings
from jaxinfer.models.encoders.backbone import Packed
from jaxinfer.models.encoders.causal import CausalBackbone, check_can_embed
from jaxinfer.models.encoders.encoder import Encoder
from jaxinfer.models.encoders.head import apply_head
from jaxinfer.quant.formats import FORMATS
from jaxinfer.tasks import BERT_TYPES
from jaxinfer.text.encoder_tokenizer import EncoderTokenizer
from jaxinfer.text.tokenizer import require_tokenizer


def load_encoder(
    name_or_folder: str | PathLike[str],
    quant: str | None = None,
    dtype: DTypeLike | None = "float32",
    *,
    max_model_len: int | None = None,
    route: str = "auto",
) -> Encoder:
    """Loads an embedding model or a reranker as a pytree, for `jaxinfer.embed` and `LLM`.

    Args:
        name_or_folder: a Hugging Face repository, or a folder in sentence-transformers' or transformers' format.
        quant: "int8", "int4", "fp8", "fp4" (which is "nvfp4") or "mxfp4" rounds the matrices as they are read.
        dtype: of unquantized matrices. None keeps the checkpoint's.
        max_model_len: the most tokens in an input. By default, the length that sentence-transformers gives the model.
        route: which kernels run it; see `jaxinfer info`.
    """
    return read_encoder(open_source(name_or_folder), quant, dtype, max_model_len, route)


def read_encoder(
    source: Source, quant: str | None, dtype: DTypeLike | None, max_model_len: int | None, route: str
) -> Encoder:
    check_quant(quant, "quant")
    is_bert = source.read_json("config.json").get("model_type") in BERT_TYPES
    encoder = (_read_bert if is_bert else _read_decoder)(source, quant, dtype, max_model_len, route)
    return replace(encoder, route=encoder.route.for_program(lambda recorder: _trace(encoder, recorder)))


def _read_bert(
    source: Source, quant: str | None, dtype: DTypeLike | None, max_model_len: int | None, route_name: str
) -> Encoder:
    info = BertInfo.read(source, max_model_len)
    config = info.config
    tokenizer = require_tokenizer(source)
    if tokenizer.size > config.vocab_size:
        raise ModelError(
            f"{source.name} has {tokenizer.size} tokens in its tokenizer, and {config.vocab_size} in config.json"
        )
    float_type = dtype_name(info.stated_dtype if dtype is None else dtype)
    kind = FORMATS[quant] if quant else None
    route = choose_route(route_name)

    # The small files come before the weights, so that a hub cache that has the weights has them too.
    if info.task == "rerank":
        activation = read_score_activation(source)
        reader = open_tensors(info, kind, float_type, route)
        head = read_classifier(reader, config.hidden_size, activation)
        dimensions = 1
    else:
        head, dimensions = read_embedding_head(source, config.hidden_size, "mean")
        reader = open_tensors(info, kind, float_type, route)
    encoder_tokenizer = EncoderTokenizer(tokenizer, info.text_settings)
    return Encoder(
        read_bert(reader, config), head, source.name, info.task, dimensions, encoder_tokenizer, route, float_type
    )


def _read_decoder(
    source: Source, quant: str | None, dtype: DTypeLike | None, max_model_len: int | None, route_name: str
) -> Encoder:
    info = CheckpointInfo.read(source, needs_head=False)
    check_can_embed(info.config)
    text_settings = read_text_settings(source, info.config.context_length, max_model_len, token_types=1)
    tokenizer = require_tokenizer(source)
    head, dimensions = read_embedding_head(source, info.config.hidden_size, "lasttoken")
    model = read_model(info, tokenizer, quant, dtype, None, route_name)
    backbone = CausalBackbone(replace(model.params, head=None), model.config)
    encoder_tokenizer = EncoderTokenizer(tokenizer, text_settings)
    return Encoder(backbone, head, source.name, "embed", dimensions, encoder_tokenizer, model.route, model.dtype)


def _trace(encoder: Encoder, route: Route) -> None:
    def run(encoder: Encoder) -> Array:
        zeros = jnp.zeros((1, 1), jnp.int32)
        *_, states = encoder.backbone.hidden_states(route, encoder.dtype, Packed(zeros, zeros, zeros))
        return apply_head(route, 1, encoder.head, states, zeros, zeros.ravel())

    jax.eval_shape(run, encoder)
