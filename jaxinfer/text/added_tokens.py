"""The tokens that a tokenizer's side files add to its vocabulary, read as transformers reads them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxinfer.errors import ModelError
from jaxinfer.hub import Source

_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class AddedToken(NamedTuple):
    """A token that a side file adds to the vocabulary."""

    text: str
    id: int | None  # None for a special token that the settings only name
    options: Mapping[str, bool]  # those of `tokenizers.AddedToken` that are stated


def read_settings(source: Source) -> dict[str, Any]:
    """tokenizer_config.json, and special_tokens_map.json, which outranks it only in the older format."""
    config, older = (
        source.read_json(f"{name}.json", optional=True) for name in ("tokenizer_config", "special_tokens_map")
    )
    return older | config if "added_tokens_decoder" in config else config | older


def named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Such as `eos_token`, which a chat template may use."""
    extra = settings.get("extra_special_tokens")
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    texts = {key: _text_of(value) for key, value in (named | (extra if isinstance(extra, dict) else {})).items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def added_tokens(source: Source, settings: Mapping[str, Any]) -> list[AddedToken]:
    """Those with an id in its order, and then the special tokens that have none."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    named = list(named_tokens(settings).values())
    special = [*named, *map(_text_of, extra if isinstance(extra, list) else ())]
    try:
        entries = settings.get("added_tokens_decoder") or {
            token: {"content": text, "special": text in special}
            for text, token in source.read_json("added_tokens.json", optional=True).items()
        }
        listed = {}
        for token, entry in sorted(entries.items(), key=lambda item: int(item[0])):
            options = {name: bool(entry[name]) for name in _OPTIONS if name in entry}
            options |= {"special": True} if entry["content"] in named else {}
            listed[entry["content"]] = AddedToken(entry["content"], int(token), options)
        unlisted = {text: AddedToken(text, None, {"special": True}) for text in special if text and text not in listed}
        if not all(isinstance(text, str) for text in listed | unlisted):
            raise TypeError("a token must be text")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"the added tokens of {source.name} are malformed ({error!r}); download it again") from error
    return [*listed.values(), *unlisted.values()]


def _text_of(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token
