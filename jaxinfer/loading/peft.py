"""Makes LoRA adapters, and reads and writes them in the format of PEFT."""

import logging
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Real
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.backends.reference.lora import Factors
from jaxinfer.defaults import DEFAULT_LORA_RANK
from jaxinfer.errors import ModelError, check_count
from jaxinfer.hub import Source, is_hub_name, open_source
from jaxinfer.loading.checkpoint_info import CheckpointInfo
from jaxinfer.loading.memory_weights import files_of
from jaxinfer.loading.safetensors import FLOAT_TYPES, StoredTensor, read_header
from jaxinfer.loading.transformers_weights import tensor_shapes, usual_name
from jaxinfer.models.config import Config
from jaxinfer.models.families import family_of
from jaxinfer.models.lora import Lora, Target, adaptable, check_factors
from jaxinfer.models.model import Model
from jaxinfer.models.weights import check_values

logger = logging.getLogger(__name__)

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.*)\.lora_([AB])(?:\.default)?\.weight")
# Variants whose arithmetic is not plain LoRA's, though their tensors may look the same.
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "lora_bias", "fan_in_fan_out", "modules_to_save", "target_parameters"),
    *("layer_replication", "trainable_token_indices", "alora_invocation_tokens", "arrow_config", "use_bdlora"),
)
_STARTS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")


def new_lora(
    model: Model,
    key: Array,
    *,
    rank: int = DEFAULT_LORA_RANK,
    alpha: float | None = None,
    targets: Sequence[str] | None = None,
) -> Lora:
    """An adapter that changes nothing until it is trained: as in PEFT, `a` is random and `b` is zero.

    Args:
        model: its base, which may be quantized.
        key: a PRNG key.
        rank: of each module's update.
        alpha: the update is scaled by `alpha / rank`. By default it is twice the rank.
        targets: the ends of modules' names, such as "q_proj". By default, all of attention and the MLP.
    """
    check_count("rank", rank, 1, error=ModelError)
    scale = _positive("alpha", 2 * rank if alpha is None else alpha) / rank
    files, names = files_of(model), [targets] if isinstance(targets, str) else targets
    every = list(_targets(files.read_json("config.json"), model.config).values())
    chosen = [one for one in every if not one.spec.exact] if names is None else _named(every, names)

    def factors(target: Target, key: Array) -> Factors:
        bound = target.spec.shape[1] ** -0.5
        a = jax.random.uniform(key, (rank, target.spec.shape[1]), jnp.float32, -bound, bound)
        return Factors(a, jnp.zeros((target.rows, rank), jnp.float32))

    made = {one.module: factors(one, own) for one, own in zip(chosen, jax.random.split(key, len(chosen)), strict=True)}
    return Lora(made, tuple((one, scale) for one in chosen), files.original, adaptable(model.config))


def load_lora(name_or_folder: str | PathLike[str], model: Model) -> Lora:
    """Loads an adapter in PEFT's format, from a folder or a Hugging Face repository, for that base."""
    return read_lora(name_or_folder, CheckpointInfo.open(model), files_of(model).original)


def read_lora(name_or_folder: str | PathLike[str], base: CheckpointInfo, base_name: str) -> Lora:
    source = open_source(name_or_folder, ADAPTER_CONFIG)
    try:
        settings, targets = _read_settings(source), _targets(base.raw, base.config)
        factors, scales = {}, []
        for module, (a, b) in _stored_factors(source).items():
            if (target := targets.get(usual_name(module))) is None:
                raise ModelError(f"it adapts {module}, which is not a matrix of this model's attention or MLP")
            rank = round(_setting(settings, "r", "rank_pattern", module))
            check_factors(target, a.shape, b.shape, rank)
            factors[target.module] = Factors(*(jnp.asarray(one.read(), jnp.float32) for one in (a, b)))
            alpha = _setting(settings, "lora_alpha", "alpha_pattern", module)
            scales.append((target, alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)))
    except ModelError as error:
        raise ModelError(f"the adapter {source.name} cannot be used with {base_name}: {error}") from error
    stated = settings.get("base_model_name_or_path")
    if is_hub_name(stated) and is_hub_name(base_name) and stated != base_name:
        logger.warning("The adapter %s was trained on %a, and this model is %s", source.name, stated, base_name)
    order = list(targets.values())
    scales.sort(key=lambda pair: order.index(pair[0]))
    return Lora(factors, tuple(scales), base_name, adaptable(base.config))


def as_peft(lora: Lora) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Its adapter_config.json, and its tensors."""
    check_values(lora, "the adapter's factors")
    lora.check_factors()
    ranks = {module: len(factors.a) for module, factors in lora.factors.items()}
    alphas = {target.module: round(scale * ranks[target.module], 12) for target, scale in lora.scales}
    rank, alpha = (Counter(each.values()).most_common(1)[0][0] for each in (ranks, alphas))
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": lora.base,
        "target_modules": [target.module for target, _ in lora.scales],
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "rank_pattern": {module: own for module, own in ranks.items() if own != rank},
        "alpha_pattern": {module: own for module, own in alphas.items() if own != alpha},
    }
    tensors = {
        f"{_PREFIX}{module}.lora_{letter}.weight": np.asarray(factor)
        for module, factors in lora.factors.items()
        for letter, factor in zip("AB", factors, strict=True)
    }
    return settings, tensors


def _targets(raw: Mapping[str, Any], config: Config) -> dict[str, Target]:
    """The modules that an adapter can change, by their `usual_name`."""
    family, targets = family_of(raw), {}
    # transformers opens a multimodal Gemma whole, even as a causal language model.
    is_nested = raw.get("text_config") and str(raw.get("model_type")).startswith("gemma")
    prefix = "model.language_model." if is_nested else "model."
    for spec in adaptable(config):
        first = 0
        for name, (rows, _) in tensor_shapes(family, family.namings[0], spec).items():
            module = name.removesuffix(".weight")
            targets[module] = Target(module.replace("model.", prefix, 1), spec, first, rows)
            first += rows
    return targets


def _named(targets: Sequence[Target], names: Sequence[str]) -> list[Target]:
    def matches(target: Target, name: str) -> bool:
        return f".{target.module}".endswith(f".{name}")

    for name in names or [""]:
        if not any(matches(one, name) for one in targets):
            known = ", ".join(dict.fromkeys(one.module.rpartition(".")[2] for one in targets))
            raise ModelError(f"no module that can be adapted is called {name!r:.80}; choose targets from {known}")
    return [one for one in targets if any(matches(one, name) for name in names)]


def _read_settings(source: Source) -> dict[str, Any]:
    settings = source.read_json(ADAPTER_CONFIG)
    if (kind := settings.get("peft_type", "LORA")) != "LORA":
        raise ModelError(f"its peft_type is {kind!r:.80}, and only LORA is supported")
    if used := [name for name in _UNSUPPORTED if settings.get(name)]:
        raise ModelError(f"it has {used[0]}, which is not supported; merge it into its base with PEFT")
    if (start := settings.get("init_lora_weights")) not in _STARTS_THAT_KEEP_THE_BASE:
        raise ModelError(f"init_lora_weights {start!r:.80} changes the base too; have PEFT convert it to plain LoRA")
    return settings


def _stored_factors(source: Source) -> dict[str, tuple[StoredTensor, StoredTensor]]:
    if source.has("adapter_model.bin") and not source.has(ADAPTER_WEIGHTS):
        raise ModelError("it has only pickle weights, which can run code when read; save it as safetensors with PEFT")
    found: dict[str, dict[str, StoredTensor]] = {}
    for name, tensor in read_header(source.path(ADAPTER_WEIGHTS)).items():
        if not (match := _FACTOR.fullmatch(name)) or tensor.dtype not in FLOAT_TYPES:
            raise ModelError(f"its tensor {name} is not a LoRA factor of a linear layer; merge it with PEFT")
        found.setdefault(match[1], {})[match[2]] = tensor
    if lone := [module for module, pair in found.items() if len(pair) < 2]:
        raise ModelError(f"it has only one of the two factors of {lone[0]}")
    if not found:
        raise ModelError(f"{ADAPTER_WEIGHTS} holds no tensors")
    return {module: (pair["A"], pair["B"]) for module, pair in found.items()}


def _setting(settings: Mapping[str, Any], name: str, exceptions: str, module: str) -> float:
    """A module's rank or alpha: that of the first pattern that matches the end of its name, or else the usual one."""
    try:
        patterns = dict(settings.get(exceptions) or {})
        matching = [value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module)]
    except (re.error, TypeError, ValueError) as error:
        raise ModelError(f"its {exceptions} must map patterns of names to numbers ({error})") from error
    return _positive(name, matching[0] if matching else settings.get(name, 8))


def _positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ModelError(f"{name} must be a positive number, not {value!r:.80}")
    return float(value)
