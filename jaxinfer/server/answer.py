"""What the two generating routes share: choices that grow by updates, and are sent as events or whole."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from jaxinfer.cache.paged import PAGE_SIZE
from jaxinfer.engine.request import Request
from jaxinfer.server.pump import Update
from jaxinfer.server.schema import Body

Json = dict[str, Any]


class Answer(ABC):
    """A whole choice is its streamed pieces joined, so the two always agree."""

    id_prefix: str
    kind: str
    chunk_kind: str

    def __init__(self, body: Body, requests: Sequence[Request], model: str) -> None:
        self.body, self.requests = body, requests
        self._envelope = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    @abstractmethod
    def piece(self, update: Update) -> Json | None:
        """A streamed choice, unless the update adds nothing that can be shown yet."""

    @abstractmethod
    def joined(self, pieces: Sequence[Json]) -> Json:
        """A whole choice."""

    def openings(self) -> list[Json]:
        """Pieces that a stream sends before any token."""
        return []

    def generated(self, request: Request) -> int:
        return len(request.output)

    def event(self, piece: Json | None) -> Json:
        """With no piece, the last one, which holds the usage."""
        usage = {"usage": None if piece else self._usage()} if self.body.stream_options.include_usage else {}
        return {**self._envelope, "object": self.chunk_kind, "choices": [piece] if piece else [], **usage}

    def whole(self, pieces: Sequence[Json]) -> Json:
        by_choice: list[list[Json]] = [[] for _ in self.requests]
        for piece in pieces:
            by_choice[piece["index"]].append(piece)
        choices = [self.joined(some) for some in by_choice]
        return {**self._envelope, "object": self.kind, "choices": choices, "usage": self._usage()}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        n = self.body.n
        groups = [self.requests[start : start + n] for start in range(0, len(self.requests), n)]
        prompt, generated = sum(group[0].prompt_length for group in groups), sum(map(self.generated, self.requests))
        cached = sum(_cached(group) for group in groups)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def _cached(choices: Sequence[Request]) -> int:
    """The choices take turns at computing their prompt. What any of them computed was not cached."""
    shareable = (choices[0].prompt_length - 1) // PAGE_SIZE * PAGE_SIZE
    return max(shareable - sum(shareable - one.cached_tokens for one in choices), 0)
