"""Runs the teacher over the examples, and stores what it computes."""

import functools
import itertools
import json
from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.backends.select import choose_route
from jaxinfer.engine.stream import Stream
from jaxinfer.errors import ModelError
from jaxinfer.filesystem import make_private
from jaxinfer.llm import LLM
from jaxinfer.loading.checkpoint_info import CheckpointInfo
from jaxinfer.models.decoder import forward_tapped
from jaxinfer.models.layer import Nodes
from jaxinfer.models.model import Model
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.train.examples import Example

STATE_TYPE = np.dtype(jnp.bfloat16)
TEACHER_OUTPUT_FILES = ("index.jsonl", "states.bin")

_BATCH = 32  # replies that are written together
_LENGTH_STEP = 256  # examples are padded to a multiple of it, so that few shapes compile


class TeacherOutput(NamedTuple):
    """An example's tokens, with the teacher's hidden state at each."""

    tokens: np.ndarray
    reply_start: int
    states: np.ndarray  # [tokens, size]; the last of the tapped states is the one that the head reads


class _IndexLine(NamedTuple):
    tokens: Any  # a list on disk
    reply_start: int
    seconds: float  # the time that all the outputs so far took to make


class TeacherOutputStore:
    """Examples' tokens and the teacher's hidden states, appended to disk. A kill loses at most one example."""

    def __init__(self, folder: Path, size: int, most_bytes: float) -> None:
        """Opens the store, and truncates it to the outputs that were written whole and fit in `most_bytes`."""
        make_private(folder)
        self._index, self._states = (folder / name for name in TEACHER_OUTPUT_FILES)
        self._size = size
        for path in (self._index, self._states):
            path.touch(0o600)
        self.folder = folder
        self._lines: list[_IndexLine] = []
        self.tokens = 0
        self._index_bytes = 0
        self.token_bytes = size * STATE_TYPE.itemsize
        with self._index.open("a+b") as index, self._states.open("ab") as states:
            index.seek(0)
            for text in index.readlines():
                line = _parse(text)
                if line is None or (self.tokens + len(line.tokens)) * self.token_bytes > states.tell():
                    break
                if self.bytes + len(text) + len(line.tokens) * self.token_bytes > most_bytes:
                    break
                self._count_line(line, len(text))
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
        """The number of tokens in the outputs from index `first` on."""
        return self.tokens - sum(len(line.tokens) for line in self._lines[:first])

    def add(self, output: TeacherOutput, seconds: float) -> None:
        line = _IndexLine(output.tokens.tolist(), output.reply_start, round(seconds, 2))
        text = json.dumps(line, separators=(",", ":")).encode() + b"\n"
        for path, data in ((self._states, output.states.astype(STATE_TYPE).tobytes()), (self._index, text)):
            with path.open("ab") as file:
                file.write(data)
        self._count_line(line, len(text))

    def read(self) -> list[TeacherOutput]:
        """Returns every output. The states are memory-mapped, so they stay on disk until they are used."""
        states = np.memmap(self._states, np.uint16, "r", shape=(self.tokens, self._size)).view(STATE_TYPE)
        parts = np.split(np.asarray(states), np.cumsum([len(line.tokens) for line in self._lines])[:-1])
        pairs = zip(self._lines, parts, strict=True)
        return [TeacherOutput(line.tokens, line.reply_start, part) for line, part in pairs]

    def _count_line(self, line: _IndexLine, text_bytes: int) -> None:
        self._lines.append(line._replace(tokens=np.array(line.tokens, np.int32)))
        self.tokens += len(line.tokens)
        self._index_bytes += text_bytes


def _parse(text: bytes) -> _IndexLine | None:
    try:
        return _IndexLine(*json.loads(text)) if text.endswith(b"\n") else None
    except (ValueError, TypeError):
        return None


@dataclass(frozen=True)
class Teacher:
    """The model that is learned from: it writes missing replies, and gives its hidden states for each example."""

    info: CheckpointInfo
    quant: str | None
    route: str
    taps: tuple[int, ...]  # as in `forward_tapped`

    def __post_init__(self) -> None:
        """Checks `quant` and `route`, so that a wrong setting fails before any work."""
        self.info.choose_format(self.quant)
        choose_route(self.route)

    @property
    def route_name(self) -> str:
        return choose_route(self.route).name

    @property
    def state_size(self) -> int:
        return len(self.taps) * self.info.config.hidden_size

    def label(self, examples: Iterable[Example], width: int, reply_tokens: int) -> Generator[TeacherOutput]:
        """Yields each example's `TeacherOutput`, in order. Missing replies are written greedily."""
        name = self.info.source.name
        try:
            llm = LLM(name, task="generate", quant=self.quant, draft="none", route=self.route, max_batch=_BATCH)
        except ModelError as error:
            raise ModelError(str(error).replace("--quant ", "--teacher-quant ")) from error

        def begin(example: Example) -> tuple[Example, Stream | None]:
            params = SamplingParams(max_tokens=min(reply_tokens, width - len(example.prompt)))
            return example, None if example.reply else llm.stream(example.prompt, params)

        started = map(begin, examples)
        queue = deque(itertools.islice(started, 2 * _BATCH))  # so the batch stays full behind a long reply
        while queue:
            (prompt, reply), stream = queue.popleft()
            if stream:
                "".join(stream)
                assert stream.completion is not None
                reply = tuple(stream.completion.token_ids)
            tokens = np.array(prompt + reply, np.int32)
            padded = np.resize(tokens, min(len(tokens) + -len(tokens) % _LENGTH_STEP, width))
            states = np.asarray(_states(llm.model, padded, len(tokens), self.taps))[: len(tokens)]
            if not np.isfinite(states).all():
                raise ModelError(f"the hidden states of {name} are not finite; check its weights")
            yield TeacherOutput(tokens, len(prompt), states)
            queue.extend(itertools.islice(started, 1))


@functools.partial(jax.jit, static_argnames="taps")
def _states(model: Model, tokens: Array, length: Array, taps: tuple[int, ...]) -> Array:
    cache = model.empty_cache(1, 0)
    nodes = Nodes.chain(cache.lengths, jnp.arange(len(tokens))[None] < length)
    states = forward_tapped(model, tokens[None], nodes, cache, taps)[2]
    assert states is not None
    return states[0]
