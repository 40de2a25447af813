"""Reads an adapter that PEFT saved, and refuses any whose logits a plain LoRA over the same base cannot reproduce."""

import functools
import logging
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from os import PathLike
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxinfer.backends.reference.lora import Factors
from jaxinfer.errors import ModelError
from jaxinfer.hub import Source, is_hub_name, open_source
from jaxinfer.hub_requests import HubName
from jaxinfer.loading.checkpoint_info import CheckpointInfo
from jaxinfer.loading.latent_weights import stored_floats
from jaxinfer.loading.safetensors import FLOAT_TYPES, StoredTensor, read_header
from jaxinfer.loading.storage import WeightReader
from jaxinfer.loading.tower_files import TOWER_TENSOR
from jaxinfer.loading.transformers_weights import (
    NOT_READ,
    canonical_name,
    tensor_shapes,
    tensors_of,
    unused_kv_prefixes,
)
from jaxinfer.models.config import Config
from jaxinfer.models.families import family_of
from jaxinfer.models.latent_up import stored_specs
from jaxinfer.models.lora import Lora, Target, adaptable_specs, check_factors
from jaxinfer.models.weight_spec import WeightSpec

logger = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

_MERGE = "merge it into its base with PEFT"
# What PEFT, torch.compile, DDP, FSDP and activation checkpointing add to a tensor's name.
_WRAPPERS = re.compile(
    r"\b(base_model\.model|_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module|default|modules_to_save)\."
)
_FACTOR = re.compile(r"(.*)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
_ONLY_FOR_TRAINING = re.compile(r".*\.lora_(velora|monteclora)_.*")
# PEFT names a variant's setting in these ways. A variant's tensors may look like plain LoRA's.
_VARIANT = re.compile(r"use_.*|.*_config|layer_replication|trainable_token_indices|alora_invocation_tokens")
_PLAIN_SETTINGS = {"use_rslora"} | {
    f"{name}_config"
    for name in ("eva", "corda", "astra", "lora_ga", "loftq", "velora", "monteclora", "megatron", "runtime")
}
_NOT_A_TARGET = "is not a matrix of attention, an MLP or the head"
_STARTS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_STARTS_FROM_THE_BASE = ("pissa", "olora")  # PEFT subtracts their initial factors from the base at each load


def read_lora(name_or_folder: str | PathLike[str], base: CheckpointInfo, base_name: str) -> Lora:
    source = open_source(name_or_folder, ADAPTER_CONFIG)
    try:
        settings = _read_settings(source)
        targets = targets_of(base.raw, base.config)
        weights = _BaseWeights(base)
        pairs, copies = _stored_tensors(source, base.config)
        adapted = {}
        for module, (a, b) in pairs.items():
            if target := targets.get(canonical_name(module)) or targets.get(_older_name(module)):
                adapted[target] = _read_factors(settings, module, target, a, b, weights)
            elif _init_method(settings) in _STARTS_FROM_THE_BASE or (a.read().any() and b.read().any()):
                raise ModelError(f"it adapts {module}, which {_NOT_A_TARGET}; {_MERGE}")
        for name, tensor in copies.items():
            weights.check_is_copy(name, tensor)
        if not adapted:
            raise ModelError("it adapts no matrix of the language model")
    except ModelError as error:
        raise ModelError(f"the adapter {source.name} cannot be used with {base_name}: {error}") from error
    stated = settings.get("base_model_name_or_path")
    if is_hub_name(stated) and is_hub_name(base_name) and stated != HubName.parse(base_name).without_revision:
        logger.warning("The adapter %s was trained on %a, and this model is %s", source.name, stated, base_name)
    factors = {target.module: pair for target, (pair, _) in adapted.items()}
    scales = tuple((target, adapted[target][1]) for target in targets.values() if target in adapted)
    return Lora(factors, scales, base_name, adaptable_specs(base.config), _changes_tower(source))


def _changes_tower(source: Source) -> bool:
    """Training on text alone leaves the second factor of each of a tower's matrices at zero."""
    return any(
        TOWER_TENSOR.fullmatch(_WRAPPERS.sub("", name)) and ".lora_A." not in name and tensor.read().any()
        for name, tensor in read_header(source.path(ADAPTER_WEIGHTS)).items()
    )


def targets_of(raw: Mapping[str, Any], config: Config) -> dict[str, Target]:
    """The modules that an adapter can change, by their `canonical_name`."""
    family = family_of(raw)
    targets = {}
    # transformers opens Qwen3-VL and a multimodal Gemma only whole.
    is_nested = raw.get("text_config") and str(raw.get("model_type")).startswith(("gemma", "qwen3_vl"))
    prefix = "model.language_model." if is_nested else "model."
    for spec in adaptable_specs(config):
        first = 0
        order = family.row_order(spec, config)
        row_order = () if order is None else tuple(order.tolist())
        for name, shape in tensor_shapes(family, family.namings[0], spec).items():
            module = name.removesuffix(".weight")
            rows = math.prod(shape) // spec.shape[1]
            targets[module] = Target(module.replace("model.", prefix, 1), spec, first, rows, row_order)
            first += rows
    return targets


def _read_settings(source: Source) -> dict[str, Any]:
    settings = source.read_json(ADAPTER_CONFIG)
    if (kind := settings.get("peft_type", "LORA")) != "LORA":
        raise ModelError(f"its peft_type is {kind!r:.80}, and only LORA is supported")
    if used := [
        name for name in settings if settings[name] and _VARIANT.fullmatch(name) and name not in _PLAIN_SETTINGS
    ]:
        raise ModelError(f"it has {used[0]!s:.80}, which is not supported; {_MERGE}")
    if (start := _init_method(settings)) not in (*_STARTS_THAT_KEEP_THE_BASE, *_STARTS_FROM_THE_BASE):
        raise ModelError(f"init_lora_weights {start!r:.80} changes the base too; have PEFT convert it to plain LoRA")
    return settings


def _init_method(settings: Mapping[str, Any]) -> Any:
    start = settings.get("init_lora_weights")
    return start.lower() if isinstance(start, str) else start


def _stored_tensors(
    source: Source, config: Config
) -> tuple[dict[str, tuple[StoredTensor, StoredTensor]], dict[str, StoredTensor]]:
    """The factors of each module, and the other tensors by their `canonical_name`.

    Tensors that no logit of a text depends on are skipped.
    """
    if source.has("adapter_model.bin") and not source.has(ADAPTER_WEIGHTS):
        raise ModelError("it has only pickle weights, which can run code when read; save it as safetensors with PEFT")
    found: dict[str, dict[str, StoredTensor]] = {}
    non_factors = {}
    unused_prefixes = unused_kv_prefixes(config)
    for stored_name, tensor in read_header(source.path(ADAPTER_WEIGHTS)).items():
        name = _WRAPPERS.sub("", stored_name)
        if (
            NOT_READ.fullmatch(name)
            or canonical_name(name).startswith(unused_prefixes)
            or _ONLY_FOR_TRAINING.fullmatch(name)
        ):
            continue
        if tensor.dtype not in FLOAT_TYPES:
            raise ModelError(
                f"its tensor {stored_name} is {tensor.dtype}; save it in {', '.join(FLOAT_TYPES.values())}"
            )
        if factor := _FACTOR.fullmatch(name):
            found.setdefault(factor[1], {})[factor[2]] = tensor
        else:
            non_factors[canonical_name(name).replace(".base_layer.", ".")] = tensor
    if unpaired := [module for module, pair in found.items() if len(pair) < 2]:
        raise ModelError(f"it has only one of the two factors of {unpaired[0]}")
    return {module: (pair["A"], pair["B"]) for module, pair in found.items()}, non_factors


def _older_name(module: str) -> str:
    """The module's name as checkpoints have it. transformers 5 renames Mixtral's router as it loads the model."""
    return canonical_name(module).replace(".mlp.gate", ".block_sparse_moe.gate")


class _BaseWeights:
    """Reads the base model's tensors on demand, as few adapters need them."""

    def __init__(self, info: CheckpointInfo) -> None:
        self._info = info
        self.transposed = info.family.transposed

    def check_is_copy(self, name: str, stored: StoredTensor) -> None:
        """Raises unless a saved tensor that is not a LoRA factor equals the base model's tensor of that name.

        PEFT saves the embedding, biases and `modules_to_save` whether or not training changed them.
        """
        saved = stored.read()
        if name.endswith(".lora_B.bias") and not saved.any():
            return
        if (spec := self._spec_of(name)) is None or (in_base := self.tensor(spec, name)).shape != saved.shape:
            raise ModelError(f"its tensor {stored.name} is no LoRA factor, and no copy of one of the base's; {_MERGE}")
        narrower = min(saved.dtype, in_base.dtype, key=lambda dtype: dtype.itemsize)
        difference = np.abs(saved.astype(narrower).astype(np.float32) - in_base.astype(narrower).astype(np.float32))
        # A quantized base is known only to within a step of int8. A gain may have had 1 added and taken off.
        tolerance = np.abs(in_base).max(axis=-1, keepdims=True) / 127 if self.is_quantized(spec) else 1e-6
        if not (difference <= tolerance).all():
            raise ModelError(f"it has its own {name}, which differs from the base's; {_MERGE}")

    def is_quantized(self, spec: WeightSpec) -> bool:
        return self._info.storage.format_of(spec) is not None

    def tensor(self, spec: WeightSpec, name: str) -> np.ndarray:
        reader = self._reader
        stored_spec = spec._replace(field="embedding") if spec.field == "head" and reader.config.tied_head else spec
        weight = stored_floats(reader, stored_spec)
        return dict(tensors_of(self._info.family, reader.config, spec, weight))[name]

    def _spec_of(self, name: str) -> WeightSpec | None:
        family = self._info.family
        all_specs = stored_specs(replace(self._info.config, tied_head=False))
        return next((spec for spec in all_specs if name in tensor_shapes(family, family.namings[0], spec)), None)

    @functools.cached_property
    def _reader(self) -> WeightReader:
        return self._info.storage.open()


def _read_factors(
    settings: Mapping[str, Any], module: str, target: Target, a: StoredTensor, b: StoredTensor, base: _BaseWeights
) -> tuple[Factors, float]:
    """Reads one module's LoRA factors, and returns them with their scale.

    For PiSSA and OLoRA, the initial factors are appended with `b` negated, so that the result applies to the unchanged
    base.
    """
    rank = round(_setting(settings, "r", "rank_pattern", module))
    check_factors(target, a.shape, b.shape, rank)
    alpha = _setting(settings, "lora_alpha", "alpha_pattern", module)
    scale = alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    factors = Factors(a.read().astype(np.float32), b.read().astype(np.float32))
    if (start := _init_method(settings)) in _STARTS_FROM_THE_BASE:
        if base.is_quantized(target.spec):
            raise ModelError(
                f"init_lora_weights {start!r} needs the unquantized base; have PEFT convert it to plain LoRA"
            )
        weight = base.tensor(target.spec, f"{canonical_name(target.module)}.weight").astype(np.float32)
        if target.spec.field in base.transposed:
            weight = weight.T
        initial = _initial_factors(start, weight, rank, scale)
        factors = Factors(np.vstack([factors.a, initial.a]), np.hstack([factors.b, -initial.b]))
    return Factors(jnp.asarray(factors.a, jnp.float32), jnp.asarray(factors.b, jnp.float32)), scale


def _initial_factors(start: str, weight: np.ndarray, rank: int, scale: float) -> Factors:
    """Recomputes the factors that PiSSA or OLoRA began with, whose scaled product PEFT subtracted from the weight."""
    if start == "olora":  # the first columns of Q in the weight's QR decomposition, and their rows of R
        basis = np.linalg.qr(weight[:, :rank]).Q
        return Factors(basis.T @ weight, basis)
    basis = np.linalg.svd(weight, full_matrices=False).U[:, :rank]  # PiSSA: the weight's principal components
    return Factors(basis.T @ weight, basis / scale)


def _setting(settings: Mapping[str, Any], name: str, exceptions: str, module: str) -> float:
    """A module's rank or alpha: from the first pattern that matches the end of its name, or else `settings[name]`."""
    try:
        patterns = dict(settings.get(exceptions) or {})
        matching = [value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module)]
    except (re.error, TypeError, ValueError) as error:
        raise ModelError(f"its {exceptions} must map patterns of names to numbers ({error})") from error
    return positive(name, matching[0] if matching else settings.get(name, 8))


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ModelError(f"{name} must be a positive number, not {value!r:.80}")
    return float(value)
