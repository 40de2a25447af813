"""A model's shape, and a strict reader for the config.json that it comes from."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxinfer.errors import ModelError


@dataclass(frozen=True)
class Config:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context_length: int
    norm_epsilon: float
    rope_frequencies: tuple[float, ...]  # radians a position, for each pair of a head's dimensions
    tied_head: bool

    @property
    def outer_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each weight that is in no layer."""
        table = self.vocab_size, self.hidden_size
        return {"embedding": table, **({} if self.tied_head else {"head": table}), "final_norm": (self.hidden_size,)}

    @property
    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each field of a `Layer`."""
        hidden = self.hidden_size
        return {
            "attention_norm": (hidden,),
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_size, hidden),
            "attention_out": (hidden, self.heads * self.head_size),
            "mlp_norm": (hidden,),
            "gate_up": (2 * self.mlp_size, hidden),
            "down": (hidden, self.mlp_size),
        }


class Settings:
    """A JSON object that remembers which of its keys nobody has read. A null counts as absent."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = {key: value for key, value in values.items() if value is not None}
        self.unread = set(self._values)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return self._values.get(key, default)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if value is None:
            raise ModelError(f"config.json lacks {key}")
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise ModelError(f"config.json: {key} must be a positive number, not {value!r}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.number(key, default)
        if value != int(value):
            raise ModelError(f"config.json: {key} must be a whole number, not {value!r}")
        return int(value)

    def choice(self, key: str, supported: tuple[Any, ...], default: Any = None) -> Any:
        value = self.get(key, default)
        if value not in supported:
            choices = ", ".join(map(repr, supported))
            raise ModelError(f"config.json: {key} = {value!r:.80} is not supported; supported: {choices}")
        return supported[supported.index(value)]

    def section(self, key: str) -> dict[str, Any]:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise ModelError(f"config.json: {key} must be an object, not {value!r}")
        return value

    def expect(self, key: str, supported: Any) -> None:
        """Refuses a setting that would change the arithmetic in a way that is not implemented."""
        value = self.get(key, supported)
        if value != supported:
            only = "" if supported is None else f"; only {supported!r} is"
            raise ModelError(f"config.json: {key} = {value!r:.80} is not supported{only}")
