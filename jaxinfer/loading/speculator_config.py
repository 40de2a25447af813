"""Reads the config.json of a trained drafter, and checks it against the target's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from jaxinfer.decode.budget import MAX_NODES
from jaxinfer.errors import ModelError
from jaxinfer.models.config import Config
from jaxinfer.models.families.common import layers_of_type, read_decoder, with_window
from jaxinfer.models.settings import Settings
from jaxinfer.models.speculator import Variant

Kind = Literal["block", "DFlash", "EAGLE-3"]

BLOCK_TYPE = "jaxinfer_drafter"  # the model_type of drafters that jaxinfer trains
MAX_GUESSES = MAX_NODES - 1

_LIBRARY_TYPE = "speculators_model_type"
_LIBRARY_KINDS: dict[str, Kind] = {"eagle3": "EAGLE-3", "dflash": "DFlash"}


class SpeculatorConfig(NamedTuple):
    """The shape of a trained drafter, and which of the target's hidden states it reads."""

    kind: Kind
    body: Config  # its vocabulary is the rows of the head
    taps: tuple[int, ...]
    guesses: int = 1
    mask_token: int | None = None
    variant: Variant = Variant()
    tap_norms: tuple[str, ...] = ()  # the norms' module names; see `Speculator`


def kind_of(raw: Mapping[str, Any]) -> Kind | None:
    """The kind of trained drafter that a config describes. None for an ordinary model."""
    if _LIBRARY_TYPE in raw:
        return _LIBRARY_KINDS[Settings(raw).choice(_LIBRARY_TYPE, tuple(_LIBRARY_KINDS))]
    if raw.get("model_type") == BLOCK_TYPE:
        return "block"
    classes = str(raw.get("architectures"))
    if "dflash_config" in raw or "DFlash" in classes:
        return "DFlash"
    return "EAGLE-3" if "draft_vocab_size" in raw or "Eagle3" in classes else None


def read_speculator_config(kind: Kind, raw: Mapping[str, Any], target: Config) -> SpeculatorConfig:
    settings = Settings(_from_speculators_format(raw) if _LIBRARY_TYPE in raw else raw)
    layers = len(target.blocks)
    hidden_sizes = settings.positive_int("target_hidden_size", settings.get("hidden_size")), target.hidden_size
    layer_counts = settings.positive_int("num_target_layers", layers), layers
    vocab_sizes = settings.positive_int("vocab_size"), target.vocab_size
    for what, (stated, actual) in {
        "hidden size": hidden_sizes,
        "layers": layer_counts,
        "vocabulary": vocab_sizes,
    }.items():
        if stated != actual:
            raise ModelError(f"it was trained for another model: {what} {stated}, and not {actual}")
    if kind == "block":
        body = read_decoder(settings, normed=True)
        taps = _whole_numbers(settings, "taps")
        config = SpeculatorConfig(kind, body, taps, settings.positive_int("guesses"))
    else:
        config = _read_eagle(settings, layers) if kind == "EAGLE-3" else _read_dflash(settings, layers)
    if not all(0 <= tap <= layers for tap in config.taps):
        raise ModelError(f"it reads the states after {list(config.taps)} layers, and the model has {layers}")
    rows = settings.positive_int("draft_vocab_size", target.vocab_size)
    return config._replace(body=replace(config.body, vocab_size=rows, context_length=target.context_length))


def _from_speculators_format(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Converts a config of the speculators library to the form that EAGLE's and DFlash's authors use.

    The library nests the layers' settings, and numbers a hidden state by the layer after it, not the layer before.
    """
    settings = Settings(raw)
    settings.expect("sample_from_anchor", False)

    def layers_before(key: str) -> list[int] | None:
        return None if raw.get(key) is None else [tap - 1 for tap in _whole_numbers(settings, key)]

    eagle = {"eagle_aux_hidden_state_layer_ids": layers_before("eagle_aux_hidden_state_layer_ids")}
    dflash = {
        "target_layer_ids": layers_before("aux_hidden_state_layer_ids"),
        "mask_token_id": raw.get("mask_token_id"),
    }
    dflash |= {"causal": False} if settings.flag("sliding_window_non_causal") else {}
    return {**raw, **settings.section("transformer_layer_config"), "eagle_config": eagle, "dflash_config": dflash}


def _read_dflash(settings: Settings, layers: int) -> SpeculatorConfig:
    body = read_decoder(settings, normed=True)
    dflash = Settings(settings.section("dflash_config"))
    count = len(body.blocks)
    default_layers = (
        [round(1 + index * (layers - 4) / (count - 1)) for index in range(count)] if count > 1 else [layers // 2]
    )
    taps = tuple(layer + 1 for layer in _whole_numbers(dflash, "target_layer_ids", default_layers))
    mask_token = dflash.get("mask_token_id")
    size = settings.positive_int("block_size", dflash.get("block_size"))
    if type(mask_token) is not int or not 0 <= mask_token < body.vocab_size or size < 2:
        raise ModelError("config.json needs a block_size from 2, and a token as dflash_config's mask_token_id")

    # As in vLLM: layers that `layer_types` lists as sliding are causal, but not layers that slide by `use_swa`.
    is_listed_sliding = layers_of_type(settings, "sliding_attention", lambda _: False)
    all_slide = dflash.flag("use_swa")
    stated = settings.get("is_causal", dflash.get("is_causal", dflash.get("causal")))
    causal = tuple(index for index, slides in enumerate(is_listed_sliding) if (slides if stated is None else stated))
    windows = Settings(
        {"num_hidden_layers": count, "sliding_window": dflash.get("swa_window_size", settings.get("sliding_window"))}
    )
    body = with_window(body, windows, lambda index: is_listed_sliding[index] if any(is_listed_sliding) else all_slide)
    dflash.ignore("block_size")
    if dflash.unread:
        raise ModelError(f"config.json: {min(dflash.unread)} in dflash_config is not supported")
    return SpeculatorConfig("DFlash", body, taps, size - 1, mask_token, Variant(causal_layers=causal))


def _read_eagle(settings: Settings, layers: int) -> SpeculatorConfig:
    settings.expect("num_hidden_layers", 1)
    eagle = Settings(settings.section("eagle_config"))
    for key in ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"):
        eagle.expect(key, True)
    eagle.expect("parallel_draft_step", 1)
    default_layers = [tap - 1 for tap in sorted((2, layers // 2, layers - 3))]
    taps = tuple(layer + 1 for layer in _whole_numbers(eagle, "eagle_aux_hidden_state_layer_ids", default_layers))
    tap_norms = tuple(f"fc_norm.{index}" for index in range(len(taps))) if settings.flag("fc_norm") else ()
    # Only the speculators library builds a Qwen3 layer for model_type qwen3. EAGLE's code always builds a Llama layer.
    normed = bool(settings.get(_LIBRARY_TYPE)) and settings.get("model_type", "qwen3") == "qwen3"
    return SpeculatorConfig(
        "EAGLE-3",
        with_window(read_decoder(settings, qkv_bias=False, out_bias=False, normed=normed), settings, lambda _: False),
        taps,
        variant=Variant(settings.flag("norm_before_residual"), settings.flag("norm_output")),
        tap_norms=("input_norm",) if settings.flag("norm_before_fc") else tap_norms,
    )


def _whole_numbers(settings: Settings, key: str, default: list[int] | None = None) -> tuple[int, ...]:
    stated = settings.get(key, default)
    if not (isinstance(stated, list) and stated and all(type(layer) is int for layer in stated)):
        raise ModelError(f"config.json: {key} must be a list of whole numbers, not {stated!r:.80}")
    return tuple(stated)
