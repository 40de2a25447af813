"""The teacher's work: it writes the replies that are missing, and reads each example to give its states."""

import functools
import itertools
from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxinfer.backends.device import choose_route
from jaxinfer.engine.llm import LLM
from jaxinfer.engine.params import SamplingParams
from jaxinfer.engine.stream import Stream
from jaxinfer.errors import ModelError
from jaxinfer.loading.blueprint import Blueprint
from jaxinfer.models.decoder import forward_tapped
from jaxinfer.models.model import Model
from jaxinfer.train.examples import Example
from jaxinfer.train.lessons import Lesson

_BATCH = 32  # replies that are written together
_LENGTH_STEP = 256  # examples are padded to a multiple of it, so that few shapes compile


@dataclass(frozen=True)
class Teacher:
    blueprint: Blueprint
    quant: str | None
    route: str
    taps: tuple[int, ...]  # as in `forward_tapped`

    def __post_init__(self) -> None:
        """Wrong settings show before any work."""
        self.blueprint.choose_format(self.quant)
        choose_route(self.route)

    @property
    def route_name(self) -> str:
        return choose_route(self.route).name

    @property
    def state_size(self) -> int:
        return len(self.taps) * self.blueprint.config.hidden_size

    def teach(self, examples: Iterable[Example], width: int, reply_tokens: int) -> Generator[Lesson]:
        """In the examples' order. Its replies are greedy."""
        name = self.blueprint.source.name
        try:
            llm = LLM(name, quant=self.quant, draft="none", route=self.route, max_batch=_BATCH)
        except ModelError as error:
            raise ModelError(str(error).replace("--quant ", "--teacher-quant ")) from error

        def begin(example: Example) -> tuple[Example, Stream | None]:
            params = SamplingParams(max_tokens=min(reply_tokens, width - len(example.prompt)))
            return example, None if example.reply else llm.stream(example.prompt, params)

        begun = map(begin, examples)
        queue = deque(itertools.islice(begun, 2 * _BATCH))  # so the batch stays full behind a long reply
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
            yield Lesson(tokens, len(prompt), states)
            queue.extend(itertools.islice(begun, 1))


@functools.partial(jax.jit, static_argnames="taps")
def _states(model: Model, tokens: Array, length: Array, taps: tuple[int, ...]) -> Array:
    mask = jnp.tri(len(tokens), dtype=bool) & (jnp.arange(len(tokens)) < length)[:, None]
    states = forward_tapped(model, tokens[None], mask[None], model.empty_cache(1, 0), taps)[2]
    assert states is not None
    return states[0]
