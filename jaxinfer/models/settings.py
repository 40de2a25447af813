"""A strict reader for config.json."""

from collections.abc import Mapping
from typing import Any

from jaxinfer.errors import ModelError

_LARGEST_NUMBER = 3e38  # as float32
# Far beyond any model. Reading a config takes memory in proportion to these.
_LARGEST_COUNTS = {"num_hidden_layers": 1024, "hidden_size": 2**20, "head_dim": 2**16, "num_local_experts": 2**16}


class Settings:
    """A JSON object that remembers which of its keys nobody has read. A null counts as absent."""

    def __init__(self, values: Mapping[str, Any], max_model_len: int | None = None, file: str = "config.json") -> None:
        self._file = file
        self.max_model_len = max_model_len  # the user's limit on the context, which LongRoPE depends on
        self._values = {key: value for key, value in values.items() if value is not None}
        self.unread = set(self._values)

    def with_values(self, values: Mapping[str, Any]) -> "Settings":
        return Settings({**self._values, **values}, self.max_model_len, self._file)

    def put(self, **values: Any) -> None:
        """Sets keys for a reader that knows a setting by another name than this config does."""
        self._values |= values
        self.unread -= values.keys()

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return self._values.get(key, default)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if value is None:
            raise ModelError(f"{self._file} lacks {key}")
        if type(value) not in (int, float) or not 0 < value < _LARGEST_NUMBER:
            raise ModelError(f"{self._file}: {key} must be a positive number, not {value!r:.80}")
        return value

    def positive_int(self, key: str, default: int | None = None) -> int:
        value = self.number(key, default)
        if value != int(value):
            raise ModelError(f"{self._file}: {key} must be a whole number, not {value!r}")
        if value > (limit := _LARGEST_COUNTS.get(key, 2**31 - 1)):
            raise ModelError(f"{self._file}: {key} is {value}, and the limit is {limit}")
        return int(value)

    def count(self, key: str, default: int = 0) -> int:
        """A whole number that may be 0."""
        return 0 if self.get(key, default) == 0 else self.positive_int(key, default)

    def whole_numbers(self, key: str, default: list[int]) -> tuple[int, ...]:
        stated = self.get(key, default)
        if not isinstance(stated, list) or not all(type(number) is int for number in stated):
            raise ModelError(f"{self._file}: {key} must be a list of whole numbers, not {stated!r:.80}")
        return tuple(stated)

    def choices(self, key: str, supported: tuple[str, ...], length: int | None = None) -> list[str]:
        """A list with an entry for each layer."""
        values = self.get(key)
        if not isinstance(values, list) or not values or len(values) != (length or len(values)):
            raise ModelError(f"{self._file}: {key} must list {length or 'the'} layers, and is {values!r:.80}")
        return [Settings({key: value}, file=self._file).choice(key, supported) for value in values]

    def choice(self, key: str, supported: tuple[Any, ...], default: Any = None) -> Any:
        value = self.get(key, default)
        if value not in supported:
            choices = ", ".join(map(repr, supported))
            raise ModelError(f"{self._file}: {key} = {value!r:.80} is not supported; supported: {choices}")
        return supported[supported.index(value)]

    def flag(self, key: str, default: bool = False) -> bool:
        return self.choice(key, (False, True), default)

    def ignore(self, *keys: str) -> None:
        self.unread -= set(keys)

    def section(self, key: str) -> dict[str, Any]:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise ModelError(f"{self._file}: {key} must be an object, not {value!r}")
        return value

    def nested(self, key: str) -> "Settings":
        return Settings(self.section(key), self.max_model_len, self._file)

    def expect(self, key: str, supported: Any) -> None:
        """Refuses a setting that would change the arithmetic in a way that is not implemented."""
        value = self.get(key, supported)
        if value != supported:
            only = "" if supported is None else f"; only {supported!r} is"
            raise ModelError(f"{self._file}: {key} = {value!r:.80} is not supported{only}")
