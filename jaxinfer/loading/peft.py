"""Makes LoRA adapters, and gives them the form in which PEFT saves them."""

from collections import Counter
from collections.abc import Sequence
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.backends.reference.lora import Factors
from jaxinfer.defaults import DEFAULT_LORA_RANK
from jaxinfer.errors import ModelError, check_count
from jaxinfer.hub import is_hub_name
from jaxinfer.hub_requests import HubName
from jaxinfer.loading.checkpoint_info import CheckpointInfo
from jaxinfer.loading.memory_weights import files_of
from jaxinfer.loading.peft_reader import positive, read_lora, targets_of
from jaxinfer.models.lora import Lora, Target, adaptable_specs
from jaxinfer.models.model import Model
from jaxinfer.models.weights import check_readable

_PREFIX = "base_model.model."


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
    scale = positive("alpha", 2 * rank if alpha is None else alpha) / rank
    files = files_of(model)
    names = [targets] if isinstance(targets, str) else targets
    all_targets = list(targets_of(files.read_json("config.json"), model.config).values())
    chosen = list(filter(_is_default, all_targets)) if names is None else _select_targets(all_targets, names)

    def factors(target: Target, key: Array) -> Factors:
        bound = target.spec.shape[1] ** -0.5
        a = jax.random.uniform(key, (rank, target.spec.shape[1]), jnp.float32, -bound, bound)
        return Factors(a, jnp.zeros((target.rows, rank), jnp.float32))

    by_module = {
        target.module: factors(target, target_key)
        for target, target_key in zip(chosen, jax.random.split(key, len(chosen)), strict=True)
    }
    return Lora(by_module, tuple((target, scale) for target in chosen), files.original, adaptable_specs(model.config))


def _is_default(target: Target) -> bool:
    """PEFT refuses an adapter for the output projection of Mamba, and no gradient reaches an indexer."""
    spec = target.spec
    return spec.layer is not None and not spec.exact and spec.field not in ("mamba_out", "index_qk")


def load_lora(name_or_folder: str | PathLike[str], model: Model) -> Lora:
    """Loads an adapter in PEFT's format, from a folder or a Hugging Face repository, for that base."""
    return read_lora(name_or_folder, CheckpointInfo.open(model), files_of(model).original)


def as_peft(lora: Lora) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Converts an adapter to PEFT's format: the content of adapter_config.json, and the tensors by name."""
    check_readable(lora, "the adapter's factors")
    lora.check_factors()
    # In transformers 5, Mixtral's router has another name, and is a parameter and no module.
    names = {target.module: target.module.replace(".block_sparse_moe.gate", ".mlp.gate") for target, _ in lora.scales}
    ranks = {names[module]: len(factors.a) for module, factors in lora.factors.items()}
    alphas = {names[target.module]: round(scale * ranks[names[target.module]], 12) for target, scale in lora.scales}
    rank, alpha = (Counter(by_module.values()).most_common(1)[0][0] for by_module in (ranks, alphas))
    base = HubName.parse(lora.base) if is_hub_name(lora.base) else HubName(lora.base)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.without_revision,
        **({"revision": base.revision} if base.revision else {}),
        "target_modules": [module for module, name in names.items() if name == module],
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "rank_pattern": {module: module_rank for module, module_rank in ranks.items() if module_rank != rank},
        "alpha_pattern": {module: module_alpha for module, module_alpha in alphas.items() if module_alpha != alpha},
    }
    if parameters := [f"{name}.weight" for module, name in names.items() if name != module]:
        settings["target_parameters"] = parameters
    tensors = {
        f"{_PREFIX}{names[module]}.lora_{letter}.weight": np.asarray(factor)
        for module, factors in lora.factors.items()
        for letter, factor in zip("AB", factors, strict=True)
    }
    return settings, tensors


def _select_targets(targets: Sequence[Target], names: Sequence[str]) -> list[Target]:
    """The targets whose module names end in one of `names`. Raises if a name matches no target."""

    def matches(target: Target, name: str) -> bool:
        return f".{target.module}".endswith(f".{name}")

    for name in names or [""]:
        if not any(matches(target, name) for target in targets):
            known = ", ".join(dict.fromkeys(target.module.rpartition(".")[2] for target in targets))
            raise ModelError(f"no module that can be adapted is called {name!r:.80}; choose targets from {known}")
    return [target for target in targets if any(matches(target, name) for name in names)]
