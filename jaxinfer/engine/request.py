"""One request, from its prompt to its `Completion`. The host's copy is the truth; the device's is rebuilt from it."""

import secrets
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.decode.ledger import Ledger
from jaxinfer.decode.sequences import Status
from jaxinfer.engine.completion import Completion, FinishReason, Stats
from jaxinfer.engine.params import SamplingParams
from jaxinfer.engine.text import Detokenizer, StopScanner
from jaxinfer.errors import GenerationError
from jaxinfer.loading.tokenizer import Tokenizer


class Token(NamedTuple):
    id: int
    logprob: float
    source: str


class Chunk(NamedTuple):
    text: str
    source: str  # of the token that ended it


class Notes(NamedTuple):
    """A request's row of the loop's state, on the host."""

    draft: Any
    ledger: Ledger


class Request:
    def __init__(
        self, prompt: list[int], params: SamplingParams, context_length: int, tokenizer: Tokenizer, *, continues: bool
    ) -> None:
        """`continues` says that the output goes on from the prompt's text, and so keeps a leading space."""
        self.params = params
        self.seed = secrets.randbits(64) if params.seed is None else int(params.seed)
        self.prompt_length = len(prompt)
        self.limit = min(len(prompt) + params.max_tokens, context_length)
        self.tokens = list(prompt)  # then the output
        self.pages: list[int] = []
        self.cached = 0  # tokens in those pages
        self.notes = Notes(None, Ledger.new_row())  # the runner sets the drafter's part when nothing is cached
        self.chunks: list[Chunk] = []  # of the text so far
        self.outcome: Completion | GenerationError | None = None

        self._output: list[Token] = []
        self._steps = 0
        self._detokenizer = Detokenizer(tokenizer.decode, prompt if continues else [])
        self._stops = StopScanner(params.stop or ())
        self._stop_tokens = set(map(tokenizer.special_id, params.stop or ()))  # these never show in the text
        self._started_at = self._first_token_at = time.perf_counter()

    @property
    def needs_prefill(self) -> bool:
        return self.cached < len(self.tokens) - 1 or len(self.tokens) == self.prompt_length

    def extend(self, tokens: Sequence[Token], steps: int, status: Status) -> None:
        """Takes what a run on the device added."""
        try:
            self._extend(tokens, steps, status)
        except BaseException:  # half taken, the request could run on past its end
            self.outcome = self.outcome or GenerationError("the request was interrupted")
            raise

    def _extend(self, tokens: Sequence[Token], steps: int, status: Status) -> None:
        if tokens and not self._output:
            self._first_token_at = time.perf_counter()
        stopped, taken = False, 0
        while taken < len(tokens) and not stopped:
            token, taken = tokens[taken], taken + 1
            self._output.append(token)
            # An end token is no part of the text.
            stopped = token.id in self._stop_tokens or (status == Status.STOPPED and taken == len(tokens))
            if not stopped:
                self._show(self._stops.push(self._detokenizer.push(token.id)))
                stopped = self._stops.found
        self.tokens += [token.id for token in tokens[:taken]]
        self._steps += min(steps, taken)  # the device knows no stop strings, and may have run on

        if stopped or status == Status.AT_LIMIT:
            if not self._stops.found:
                self._show(self._stops.push(self._detokenizer.flush()) + self._stops.flush())
            self._finish("stop" if stopped or self._stops.found else "length")
        elif status == Status.BROKEN:
            self.outcome = GenerationError(
                f"the model's logits are NaN or infinite at position {len(self.tokens)}; "
                "its weights may be damaged, or need --dtype float32"
            )

    def _show(self, text: str) -> None:
        if text:
            self.chunks.append(Chunk(text, self._output[-1].source))

    def _finish(self, reason: FinishReason) -> None:
        ids, logprobs, sources = map(list, zip(*self._output, strict=True))
        decode_s, ledger = max(time.perf_counter() - self._first_token_at, 1e-9), self.notes.ledger
        depth = np.count_nonzero(ledger.offered)
        stats = Stats(
            ttft_s=self._first_token_at - self._started_at,
            decode_tokens_per_s=(len(ids) - 1) / decode_s,
            steps=self._steps,
            cached_tokens=0,
            offered_by_depth=ledger.offered[:depth].tolist(),
            accepted_by_depth=ledger.accepted[:depth].tolist(),
            draft_share=float(ledger.draft_s / (ledger.draft_s + ledger.verify_s)) if ledger.draft_s else 0.0,
        )
        text = "".join(chunk.text for chunk in self.chunks)
        self.outcome = Completion(text, ids, self.tokens[: self.prompt_length], reason, logprobs, stats, sources)
