"""What OpenAI's chat completions and completions share: a list of choices, and their usage."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

from jaxinfer.engine.output_processor import RequestOutput
from jaxinfer.engine.request import Request
from jaxinfer.kv_cache.paged import PAGE_SIZE
from jaxinfer.server.fields import Json
from jaxinfer.server.generation import ResponseBuilder
from jaxinfer.server.schema import Count, GenerationBody


class ChoicesBody(GenerationBody):
    """A body that may ask for several choices for each prompt."""

    n: Count = 1
    max_completion_tokens: Count | None = None

    @property
    def sequences(self) -> int:
        return self.n


class ChoicesBuilder(ResponseBuilder):
    """Builds a response with a choice for each request."""

    id_prefix: str
    kind: str
    chunk_kind: str
    empty_piece: ClassVar[Json]  # the fields of a streamed choice that adds nothing
    body: ChoicesBody
    last_line = "data: [DONE]\n\n"

    def __init__(self, body: ChoicesBody, requests: Sequence[Request], model: str) -> None:
        self.body = body
        self.requests = requests
        self._unfinished = set(range(len(requests)))
        self._envelope = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    @abstractmethod
    def choice(self, index: int, output: RequestOutput) -> Json:
        """A whole choice."""

    @abstractmethod
    def piece(self, index: int, output: RequestOutput) -> Json | None:
        """A choice for a streamed chunk, or None if the output adds nothing that can be shown yet."""

    def generated(self, request: Request) -> int:
        return request.generated

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        choices = [self.choice(index, output) for index, output in enumerate(outputs)]
        return {**self._envelope, "object": self.kind, "choices": choices, "usage": self._usage()}

    def opening(self) -> Iterable[Json]:
        return ()

    def events(self, index: int, output: RequestOutput) -> Iterable[Json]:
        if output.completion:
            self._unfinished.discard(index)
        return [self.chunk(piece)] if (piece := self.piece(index, output)) else ()

    def keep_alive(self) -> Json:
        # It has a choice, as many programs read `choices[0]` of every chunk.
        index = min(self._unfinished, default=0)
        return self.chunk({"index": index, **self.empty_piece, "logprobs": None, "finish_reason": None})

    def closing(self) -> Iterable[Json]:
        return [self.chunk() | {"usage": self._usage()}] if self.body.stream_options.include_usage else ()

    def chunk(self, *pieces: Json) -> Json:
        usage = {"usage": None} if self.body.stream_options.include_usage else {}
        return {**self._envelope, "object": self.chunk_kind, "choices": pieces, **usage}

    def _usage(self) -> Json:
        """The response's token counts. A prompt counts once, however many choices it has."""
        n = self.body.n
        groups = [self.requests[start : start + n] for start in range(0, len(self.requests), n)]
        prompt = sum(group[0].prompt_length for group in groups)
        generated = sum(map(self.generated, self.requests))
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(map(_cached_prompt_tokens, groups))},
        }


def _cached_prompt_tokens(choices: Sequence[Request]) -> int:
    """The number of tokens of one prompt that came from the prefix cache.

    The choices take turns at computing their shared prompt. A token that any choice computed does not count as cached.
    """
    shareable = (choices[0].prompt_length - 1) // PAGE_SIZE * PAGE_SIZE
    return max(shareable - sum(shareable - choice.cached_tokens for choice in choices), 0)
