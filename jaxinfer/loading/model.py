"""Builds a `Model` from a checkpoint, a tensor at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxinfer.errors import ModelError
from jaxinfer.host import format_bytes
from jaxinfer.loading.source import Source, open_source
from jaxinfer.loading.tensors import FLOAT_TYPES, Tensor, list_tensors
from jaxinfer.loading.tokenizer import Tokenizer, find_tokenizer
from jaxinfer.models.config import Config
from jaxinfer.models.decoder import Model, build_params, pool_layout
from jaxinfer.models.families import Family, read_family, text_settings
from jaxinfer.ops.device import choose_route, device_name, free_memory, host_buffer, to_device
from jaxinfer.quant.int8 import int8_bytes, quantize_int8
from jaxinfer.quant.weight import Weight

Progress = Callable[[int, int], None]  # weights read so far, and in all

_SMALLEST_USEFUL_CACHE = 1024  # tokens


def load(
    name_or_folder: str | PathLike[str],
    quant: str | None = None,
    dtype: DTypeLike | None = "float32",
    *,
    route: str = "auto",
) -> Model:
    """Loads a model as a pytree, for `jaxinfer.logits` and `jaxinfer.generate`.

    Args:
        name_or_folder: a Hugging Face repository, or a folder with config.json and safetensors.
        quant: "int8" quantizes every matrix as it is read.
        dtype: of the cache and of unquantized matrices. None keeps the checkpoint's.
        route: which kernels run it; see `jaxinfer info`.
    """
    source = open_source(name_or_folder)
    return read_model(source, find_tokenizer(source), quant, dtype, route)


def read_model(
    source: Source,
    tokenizer: Tokenizer | None,
    quant: str | None,
    dtype: DTypeLike | None,
    route_name: str,
    progress: Progress | None = None,
) -> Model:
    check_quant(quant, "quant")
    raw = source.read_json("config.json")
    family, config = read_family(raw)
    end_tokens = _end_tokens(source, raw, tokenizer)  # before the weights: a cache that has those is then complete
    dtype = checkpoint_dtype(source, raw) if dtype is None else _float_name(dtype)
    route = choose_route(route_name)
    _check_fit(source.name, config, quant, dtype)

    tensors = list_tensors(source)
    config = replace(
        config, tied_head=config.tied_head and not family.tensor_rows(config, "head", None).keys() & tensors
    )
    total, done = _check_tensors(source.name, family, config, tensors), 0

    def read(field: str, layer: int | None, shape: tuple[int, ...]) -> Weight:
        def slices() -> Iterator[np.ndarray]:
            nonlocal done
            for name in family.tensor_rows(config, field, layer):
                for rows in tensors[name].slices():
                    yield rows
                    done += rows.size
                    if progress:
                        progress(done, total)

        if len(shape) == 2 and quant:
            return quantize_int8(slices(), (shape[0], shape[1]), route)
        return to_device(_join(slices(), shape, dtype if len(shape) == 2 else "float32"))

    token_count = min(config.vocab_size, tokenizer.size) if tokenizer else config.vocab_size
    return Model(build_params(config, read), config, route, dtype, end_tokens, token_count)


def check_quant(quant: str | None, argument: str) -> None:
    if quant not in (None, "int8"):
        raise ModelError(f"unknown {argument} {quant!r}; choose int8, or none at all")


def checkpoint_dtype(source: Source, raw: Mapping[str, Any]) -> str:
    settings = text_settings(raw)
    if stated := settings.get("dtype") or settings.get("torch_dtype"):
        return _float_name(stated)
    largest = max(list_tensors(source).values(), key=lambda tensor: math.prod(tensor.shape), default=None)
    return FLOAT_TYPES.get(largest.dtype, "float32") if largest else "float32"


def weight_bytes(config: Config, quant: str | None, dtype: str) -> int:
    def size(field: str, layer: int | None, shape: tuple[int, ...]) -> int:
        if len(shape) == 1:
            return 4 * shape[0]
        return int8_bytes(*shape) if quant else math.prod(shape) * jnp.dtype(dtype).itemsize

    return sum(jax.tree.leaves(build_params(config, size)))


def _float_name(dtype: DTypeLike) -> str:
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in FLOAT_TYPES.values():
        raise ModelError(f"dtype {name!r} is not supported; choose {', '.join(FLOAT_TYPES.values())}")
    return name


def _join(slices: Iterator[np.ndarray], shape: tuple[int, ...], dtype: str) -> np.ndarray:
    whole, start = host_buffer(shape, dtype), 0
    for rows in slices:
        whole[start : start + len(rows)] = rows
        start += len(rows)
    return whole


def _check_fit(name: str, config: Config, quant: str | None, dtype: str) -> None:
    cache = min(_SMALLEST_USEFUL_CACHE, config.context_length) * pool_layout(config, dtype).bytes_per_token
    needed, free = weight_bytes(config, quant, dtype) + cache, free_memory()
    if needed <= free:
        return
    smallest = weight_bytes(config, "int8", dtype) + cache
    advice = f"--quant int8 would fit, in {format_bytes(smallest)}"
    if smallest > free:
        advice = f"even --quant int8 needs {format_bytes(smallest)}, so choose a smaller model"
    raise ModelError(
        f"{name} needs {format_bytes(needed)} in {quant or dtype}, "
        f"and the {device_name()} has {format_bytes(free)} free; {advice}"
    )


def _check_tensors(model_name: str, family: Family, config: Config, tensors: Mapping[str, Tensor]) -> int:
    """Holds the checkpoint against the config before anything is read. Returns the number of weights."""
    unused = {name for name in tensors if not name.endswith("rotary_emb.inv_freq")}

    def check(field: str, layer: int | None, shape: tuple[int, ...]) -> int:
        for name, rows in family.tensor_rows(config, field, layer).items():
            if name not in tensors:
                raise ModelError(
                    f"{model_name} lacks the tensor {name}; check that config.json belongs to these weights"
                )
            tensor, expected = tensors[name], (rows, *shape[1:])
            if tensor.shape != expected:
                raise ModelError(
                    f"{name} has shape {list(tensor.shape)}, and config.json implies {list(expected)}; "
                    "check that it belongs to these weights"
                )
            if tensor.dtype not in FLOAT_TYPES:
                raise ModelError(f"{name} is {tensor.dtype}; choose a checkpoint in {', '.join(FLOAT_TYPES.values())}")
            unused.discard(name)
        return math.prod(shape)

    total = sum(jax.tree.leaves(build_params(config, check)))
    if unused:
        raise ModelError(
            f"{model_name} has the tensor {min(unused)}, which config.json does not account for; "
            "check that it belongs to these weights"
        )
    return total


def _end_tokens(source: Source, raw: Mapping[str, Any], tokenizer: Tokenizer | None) -> tuple[int, ...]:
    """Those of generation_config.json, else of config.json, as in transformers; else the tokenizer's."""
    generation = source.read_json("generation_config.json", optional=True)
    for stated in (generation.get("eos_token_id"), text_settings(raw).get("eos_token_id")):
        if stated is not None:
            ids = stated if isinstance(stated, list) else [stated]
            if not all(type(token) is int for token in ids):
                raise ModelError(f"{source.name}: eos_token_id must be an id or a list of ids, not {stated!r}")
            return tuple(ids)
    return tokenizer.end_tokens if tokenizer else ()
