"""Reads the config.json of a trained drafter, and checks it against the target's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from jaxinfer.decode.budget import MAX_NODES
from jaxinfer.errors import ModelError
from jaxinfer.models.config import Config
from jaxinfer.models.families.common import read_decoder
from jaxinfer.models.settings import Settings

Kind = Literal["block", "DFlash", "EAGLE-3"]

BLOCK_TYPE = "jaxinfer_drafter"  # the model_type of those trained here
MAX_GUESSES = MAX_NODES - 1


@dataclass(frozen=True)
class SpeculatorConfig:
    """The shape of a trained drafter, and which of the target's hidden states it reads."""

    kind: Kind
    body: Config  # its vocabulary is the rows of the head
    taps: tuple[int, ...]
    guesses: int = 1
    mask_token: int | None = None


def kind_of(raw: Mapping[str, Any]) -> Kind | None:
    """The kind of trained drafter that a config describes. None for an ordinary model."""
    if "speculators_model_type" in raw:
        raise ModelError("config.json is in the format of the speculators library, which is not supported")
    if raw.get("model_type") == BLOCK_TYPE:
        return "block"
    classes = str(raw.get("architectures"))
    if "dflash_config" in raw or "DFlash" in classes:
        return "DFlash"
    return "EAGLE-3" if "draft_vocab_size" in raw or "Eagle3" in classes else None


def read_speculator_config(kind: Kind, raw: Mapping[str, Any], target: Config) -> SpeculatorConfig:
    settings, layers = Settings(raw), len(target.blocks)
    widths = settings.count("target_hidden_size", settings.get("hidden_size")), target.hidden_size
    depths = settings.count("num_target_layers", layers), layers
    words = settings.count("vocab_size"), target.vocab_size
    for what, (stated, actual) in {"hidden size": widths, "layers": depths, "vocabulary": words}.items():
        if stated != actual:
            raise ModelError(f"it was trained for another model: {what} {stated}, and not {actual}")
    config = _read_eagle(settings, layers) if kind == "EAGLE-3" else _read_block(kind, settings, layers)
    if not all(0 <= tap <= layers for tap in config.taps):
        raise ModelError(f"it reads the states after {list(config.taps)} layers, and the model has {layers}")
    rows = settings.count("draft_vocab_size", target.vocab_size)
    return replace(config, body=replace(config.body, vocab_size=rows, context_length=target.context_length))


def _read_block(kind: Kind, settings: Settings, layers: int) -> SpeculatorConfig:
    # A window is left unread, as DFlash's own code does outside flash attention.
    body, own = read_decoder(settings, normed=True), Settings(settings.section("dflash_config"))
    if kind == "block":
        return SpeculatorConfig(kind, body, _whole_numbers(settings, "taps"), settings.count("guesses"))

    count = len(body.blocks)
    spread = [round(1 + at * (layers - 4) / (count - 1)) for at in range(count)] if count > 1 else [layers // 2]
    taps = tuple(layer + 1 for layer in _whole_numbers(own, "target_layer_ids", spread))
    mask_token, size = own.get("mask_token_id"), settings.count("block_size", own.get("block_size"))
    if type(mask_token) is not int or not 0 <= mask_token < body.vocab_size or size < 2:
        raise ModelError("config.json needs a block_size from 2, and a token as dflash_config's mask_token_id")
    own.ignore("block_size")
    if own.unread:
        raise ModelError(f"config.json: {min(own.unread)} in dflash_config is not supported")
    return SpeculatorConfig(kind, body, taps, size - 1, mask_token)


def _read_eagle(settings: Settings, layers: int) -> SpeculatorConfig:
    settings.expect("num_hidden_layers", 1)
    settings.expect("norm_before_residual", False)
    own = Settings(settings.section("eagle_config"))
    own.expect("use_aux_hidden_state", True)
    usual = [tap - 1 for tap in sorted((2, layers // 2, layers - 3))]
    taps = tuple(layer + 1 for layer in _whole_numbers(own, "eagle_aux_hidden_state_layer_ids", usual))
    return SpeculatorConfig("EAGLE-3", read_decoder(settings, qkv_bias=False, out_bias=False), taps)


def _whole_numbers(settings: Settings, key: str, default: list[int] | None = None) -> tuple[int, ...]:
    stated = settings.get(key, default)
    if not (isinstance(stated, list) and stated and all(type(one) is int for one in stated)):
        raise ModelError(f"config.json: {key} must be a list of whole numbers, not {stated!r:.80}")
    return tuple(stated)
