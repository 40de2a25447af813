"""Reads sentence-transformers' files: the modules after the transformer, the prompts, and the longest input."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxinfer.errors import ModelError, check_count
from jaxinfer.hub import Source, is_safe_relative_path
from jaxinfer.loading.safetensors import read_header
from jaxinfer.loading.transformers_weights import check_plain
from jaxinfer.memory import to_device
from jaxinfer.models.encoders.head import POOLING_MODES, Dense, Head, Normalize
from jaxinfer.tasks import list_modules
from jaxinfer.text.codecs import read_settings
from jaxinfer.text.encoder_tokenizer import TextSettings

logger = logging.getLogger(__name__)

_MODEL_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILES = [f"sentence_{family}_config.json" for family in ("bert", "roberta", "xlm-roberta")]
_UNSUPPORTED_SETTINGS: tuple[str, ...] = ("processing_kwargs", "query_length", "document_length", "query_expansion")
_UNSUPPORTED_SETTINGS += ("config_args", "config_kwargs", "model_args", "model_kwargs")
_UNSUPPORTED_SETTINGS += ("tokenizer_args", "processor_kwargs")
_POOLING_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_ACTIVATIONS = {"Identity": "identity", "Tanh": "tanh", "Sigmoid": "sigmoid", "ReLU": "relu", "GELU": "gelu"}


def read_text_settings(source: Source, context: int, max_model_len: int | None, token_types: int) -> TextSettings:
    """`context` is the most positions that the transformer has. `max_model_len` replaces the length in the files."""
    file = next(filter(source.has, _TRANSFORMER_FILES), _TRANSFORMER_FILES[0])
    transformer = source.read_json(file, optional=True)
    if unsupported := next(filter(transformer.get, _UNSUPPORTED_SETTINGS), None):
        raise ModelError(f"{source.name}: {unsupported} in {file} is not supported")
    if "message" in str(transformer.get("modality_config")):
        raise ModelError(f"{source.name} puts its texts in a chat template, by {file}, which is not supported")

    tokenizer = read_settings(source)
    if max_model_len is None:
        stated = transformer.get("max_seq_length") or tokenizer.get("model_max_length") or context
        max_model_len = int(min(stated, context)) if isinstance(stated, int | float) else stated
    check_count("max_model_len (or the model's max_seq_length)", max_model_len, 4, context, error=ModelError)

    model = source.read_json(_MODEL_FILE, optional=True)
    prompts = model.get("prompts") or {}
    default_name = model.get("default_prompt_name")
    if not isinstance(prompts, dict) or not all(isinstance(prompt, str | None) for prompt in prompts.values()):
        raise ModelError(f"{source.name}: prompts in {_MODEL_FILE} must be texts by name, not {prompts!r:.80}")
    if default_name not in (None, *prompts):
        raise ModelError(f"{source.name}: default_prompt_name {default_name!r:.80} is not among its prompts")

    pooling = next((_module_config(source, folder) for kind, folder in list_modules(source) if kind == "Pooling"), {})
    return TextSettings(
        max_length=max_model_len,
        lower_case=bool(transformer.get("do_lower_case")),
        prompts={name: prompt or "" for name, prompt in prompts.items()},
        default_prompt_name=default_name,
        pools_prompt=bool(pooling.get("include_prompt", True)),
        has_token_types=token_types > 1 and "token_type_ids" in tokenizer.get("model_input_names", ["token_type_ids"]),
    )


def read_embedding_head(source: Source, hidden_size: int, default_pooling: str) -> tuple[Head, int]:
    """Returns the head and the embedding's dimensions. `default_pooling` is for a model with no modules.json."""
    modules = list_modules(source)
    if not modules:
        logger.warning("%s has no modules.json here, so it gets %s pooling", source.name, default_pooling)
        return Head((), (default_pooling,)), hidden_size
    kinds = [kind for kind, _ in modules]
    starts_as_usual = modules[0] == ("Transformer", "") and kinds[1:2] == ["Pooling"]
    if not starts_as_usual or set(kinds[2:]) - {"Dense", "Normalize"}:
        raise ModelError(
            f"{source.name} has the modules {kinds!a:.200}; supported is a Transformer in the model's own folder, "
            "then Pooling, and then any of Dense and Normalize"
        )
    pooling = _pooling_modes(source, _module_config(source, modules[1][1]))
    width = hidden_size * len(pooling)
    layers: list[Dense | Normalize] = []
    for kind, folder in modules[2:]:
        layer = _read_dense(source, folder, width) if kind == "Dense" else Normalize()
        width = len(layer.bias) if isinstance(layer, Dense) else width
        layers.append(layer)
    dimensions = source.read_json(_MODEL_FILE, optional=True).get("truncate_dim") or width
    check_count(f"truncate_dim in {_MODEL_FILE}", dimensions, 1, error=ModelError)
    return Head(tuple(layers), pooling), min(dimensions, width)


def read_score_activation(source: Source) -> str:
    """The function that a reranker applies to its logit. Each version of the library keeps it in another place."""
    if kinds := [kind for kind, _ in list_modules(source) if kind != "Transformer"]:
        raise ModelError(f"{source.name} has the modules {kinds!a:.200}, which a reranker cannot have here")
    raw = source.read_json("config.json")
    nested = raw.get("sentence_transformers")
    places = (
        source.read_json(_MODEL_FILE, optional=True).get("activation_fn"),
        nested.get("activation_fn") if isinstance(nested, dict) else None,
        raw.get("sbert_ce_default_activation_function"),
    )
    return _activation(source, next(filter(None, places), "torch.nn.Sigmoid"))


def _module_config(source: Source, folder: str) -> dict[str, Any]:
    if not folder or not is_safe_relative_path(folder):
        raise ModelError(f"modules.json of {source.name} names {folder!r:.80}, which is not a folder of the model")
    return source.read_json(f"{folder}/config.json")


def _pooling_modes(source: Source, config: Mapping[str, Any]) -> tuple[str, ...]:
    flags = zip(POOLING_MODES, _POOLING_FLAGS, strict=True)
    stated = config.get("pooling_mode") or [mode for mode, flag in flags if config.get(f"pooling_mode_{flag}")]
    modes = tuple(stated) if isinstance(stated, list) else (stated,)
    if not all(mode in POOLING_MODES for mode in modes):
        raise ModelError(f"{source.name}: pooling_mode {stated!r:.80} is not among {', '.join(POOLING_MODES)}")
    return modes or ("mean",)


def _read_dense(source: Source, folder: str, inputs: int) -> Dense:
    config = _module_config(source, folder)
    names = [config.get(f"module_{side}_name") for side in ("input", "output")]
    if config.get("use_residual") or any(name not in (None, "sentence_embedding") for name in names):
        raise ModelError(f"{source.name}: {folder} has a residual, or is not for the embedding, which is not supported")
    if source.has(f"{folder}/pytorch_model.bin") and not source.has(f"{folder}/model.safetensors"):
        raise ModelError(f"{source.name} has only pickle weights in {folder}; save it again with sentence-transformers")
    outputs: Any = config.get("out_features")
    check_count(f"out_features in {folder}", outputs, 1, error=ModelError)
    tensors = read_header(source.path(f"{folder}/model.safetensors"))

    def read(name: str, *shape: int) -> np.ndarray:
        check_plain(f"{source.name}/{folder}", tensors, name, shape)
        return tensors[name].read().astype(np.float32).reshape(shape)

    weight = read("linear.weight", outputs, inputs)
    bias = read("linear.bias", outputs) if config.get("bias", True) else np.zeros(outputs, np.float32)
    activation = _activation(source, config.get("activation_function", "torch.nn.Tanh"))
    return Dense(to_device(weight), to_device(bias), activation)


def _activation(source: Source, path: object) -> str:
    """From the name of a class of torch's to that of a route's activation."""
    package, _, name = str(path).rpartition(".")
    if not package.startswith("torch.nn") or name not in _ACTIVATIONS:
        raise ModelError(f"{source.name}: the activation {path!r:.80} is not among torch's {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]
