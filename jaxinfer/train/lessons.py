"""Examples with the teacher's states at each token, on disk. Two files only ever grow, so a kill loses one lesson."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxinfer.permissions import make_private

STATE_TYPE = np.dtype(jnp.bfloat16)
LESSON_FILES = ("index.jsonl", "states.bin")


class Lesson(NamedTuple):
    tokens: np.ndarray
    reply_start: int
    states: np.ndarray  # [tokens, size]; the last of the tapped states is the one that the head reads


class _Line(NamedTuple):
    tokens: Any  # a list on disk
    reply_start: int
    seconds: float  # that all the lessons so far took to make


class Lessons:
    def __init__(self, folder: Path, size: int, most_bytes: float) -> None:
        """Keeps the lessons that were written whole, and fit."""
        make_private(folder)
        (self._index, self._states), self._size = (folder / name for name in LESSON_FILES), size
        for path in (self._index, self._states):
            path.touch(0o600)
        self.folder = folder
        self._lines: list[_Line] = []
        self.tokens, self._index_bytes, self.token_bytes = 0, 0, size * STATE_TYPE.itemsize
        with self._index.open("a+b") as index, self._states.open("ab") as states:
            index.seek(0)
            for text in index.readlines():
                line = _parse(text)
                if line is None or (self.tokens + len(line.tokens)) * self.token_bytes > states.tell():
                    break
                if self.bytes + len(text) + len(line.tokens) * self.token_bytes > most_bytes:
                    break
                self._note(line, len(text))
            index.truncate(self._index_bytes)
            states.truncate(self.tokens * self.token_bytes)

    def __len__(self) -> int:
        return len(self._lines)

    @property
    def seconds(self) -> float:
        return self._lines[-1].seconds if self._lines else 0.0

    @property
    def bytes(self) -> int:
        return self._index_bytes + self.tokens * self.token_bytes

    def tokens_from(self, first: int) -> int:
        return self.tokens - sum(len(line.tokens) for line in self._lines[:first])

    def add(self, lesson: Lesson, seconds: float) -> None:
        line = _Line(lesson.tokens.tolist(), lesson.reply_start, round(seconds, 2))
        text = json.dumps(line, separators=(",", ":")).encode() + b"\n"
        for path, data in ((self._states, lesson.states.astype(STATE_TYPE).tobytes()), (self._index, text)):
            with path.open("ab") as file:
                file.write(data)
        self._note(line, len(text))

    def read(self) -> list[Lesson]:
        """The states stay on disk until they are used."""
        states = np.memmap(self._states, np.uint16, "r", shape=(self.tokens, self._size)).view(STATE_TYPE)
        parts = np.split(np.asarray(states), np.cumsum([len(line.tokens) for line in self._lines])[:-1])
        pairs = zip(self._lines, parts, strict=True)
        return [Lesson(line.tokens, line.reply_start, part) for line, part in pairs]

    def _note(self, line: _Line, text_bytes: int) -> None:
        self._lines.append(line._replace(tokens=np.array(line.tokens, np.int32)))
        self.tokens += len(line.tokens)
        self._index_bytes += text_bytes


def _parse(text: bytes) -> _Line | None:
    try:
        return _Line(*json.loads(text)) if text.endswith(b"\n") else None
    except (ValueError, TypeError):
        return None
