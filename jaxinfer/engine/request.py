"""One request, from its prompt to its `Completion`. The host's copy is the truth; the device's is rebuilt from it."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.cache.allocator import Key, scope_of
from jaxinfer.decode.ledger import Ledger
from jaxinfer.decode.sequences import Status
from jaxinfer.engine.completion import Completion, FinishReason, Stats
from jaxinfer.engine.harmony import HarmonyDetokenizer, speaks_harmony
from jaxinfer.engine.params import SamplingParams
from jaxinfer.engine.text import Detokenizer, StopScanner
from jaxinfer.errors import GenerationError
from jaxinfer.loading.tokenizer import Tokenizer


class Token(NamedTuple):
    id: int
    logprob: float
    source: str
    alternatives: dict[int, float]  # the likeliest ids at its position, and their log-probabilities


class Chunk(NamedTuple):
    text: str
    source: str  # of the token that ended it


class Notes(NamedTuple):
    """A request's row of the loop's state, on the host."""

    draft: Any
    ledger: Ledger


@dataclass
class Lease:
    """A request's part of the cache. It has a new one each time that it is admitted."""

    pages: list[int] = field(default_factory=list)
    cached: int = 0  # tokens in those pages
    draft_cached: int | None = None  # the same for a draft model, which may lag
    published: int = 0  # pages that are full, and never written again
    since_ns: int = field(default_factory=time.time_ns)
    # For a model whose layers keep slots; see `SlotPager`.
    slot: int = 0
    pause: int | None = None  # where prefill stops next
    last_pause: int = 0
    fork: int = 0  # where its tokens part from all that are cached
    milestones: list[Key] = field(default_factory=list)  # the bookmarks that it left on the chance of a use


class Request:
    def __init__(
        self, prompt: list[int], params: SamplingParams, context_length: int, tokenizer: Tokenizer, *, continues: bool
    ) -> None:
        """`continues` says that the output goes on from the prompt's text, and so keeps a leading space."""
        self.params, self.continues = params, continues
        self.seed = secrets.randbits(64) if params.seed is None else int(params.seed)
        self.prompt_length = len(prompt)
        self.limit = min(len(prompt) + params.max_tokens, context_length)
        self.tokens = list(prompt)  # then the output
        self.scope = scope_of(params.cache_salt)
        self.keys: list[Key] = []  # of their full pages
        self.lease = Lease()
        self.cached_tokens = 0  # of the prompt, that it never had to compute
        self.reached = 0  # the most tokens that it has had in the cache
        self.notes = Notes(None, Ledger.new_row())  # the runner sets the drafter's part at each admission
        self.unscored = 1  # the prompt's first tokens, which are only context
        self.scored: list[Token] = []  # the rest of it, if `params` asks
        self.output: list[Token] = []
        self.chunks: list[Chunk] = []  # of the text so far
        self.outcome: Completion | GenerationError | None = None

        self._steps = 0
        self._detokenizer = (
            HarmonyDetokenizer(tokenizer)
            if not continues and speaks_harmony(tokenizer)
            else Detokenizer(tokenizer.decode, prompt if continues else [])
        )
        self._stops = StopScanner(params.stop or ())
        self._stop_tokens = set(map(tokenizer.special_id, params.stop or ()))  # these never show in the text
        self._started_at = self._first_token_at = time.perf_counter()

    @property
    def needs_prefill(self) -> bool:
        return self.lease.cached < len(self.tokens) - 1 or not self.output

    @property
    def next_to_score(self) -> int:
        return self.unscored + len(self.scored)

    @property
    def is_scoring(self) -> bool:
        return self.params.prompt_logprobs and self.next_to_score < self.prompt_length

    @property
    def reusable(self) -> int:
        """The tokens that a cache may supply: those whose logits are not needed."""
        return (self.next_to_score if self.is_scoring else len(self.tokens)) - 1

    def extend(self, tokens: Sequence[Token], steps: int, status: Status) -> None:
        """Takes what a run on the device added."""
        try:
            self._extend(tokens, steps, status)
        except BaseException:  # half taken, the request could run on past its end
            self.outcome = self.outcome or GenerationError("the request was interrupted")
            raise

    def _extend(self, tokens: Sequence[Token], steps: int, status: Status) -> None:
        if tokens and not self.output:
            self._first_token_at = time.perf_counter()
        stopped, taken = False, 0
        while taken < len(tokens) and not stopped:
            token, taken = tokens[taken], taken + 1
            self.output.append(token)
            # An end token is no part of the text.
            stopped = token.id in self._stop_tokens or (status == Status.STOPPED and taken == len(tokens))
            if not stopped:
                self._show(self._stops.push(self._detokenizer.push(token.id)))
                stopped = self._stops.found
        self.tokens += [token.id for token in tokens[:taken]]
        self._steps += min(steps, taken)  # the device knows no stop strings, and may have run on

        if stopped or len(self.tokens) == self.limit:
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
            self.chunks.append(Chunk(text, self.output[-1].source))

    def _finish(self, reason: FinishReason) -> None:
        ids, logprobs, sources, alternatives = map(list, zip(*self.output, strict=True))
        decode_s, ledger = max(time.perf_counter() - self._first_token_at, 1e-9), self.notes.ledger
        depth = np.count_nonzero(ledger.offered)
        stats = Stats(
            ttft_s=self._first_token_at - self._started_at,
            decode_tokens_per_s=(len(ids) - 1) / decode_s,
            steps=self._steps,
            cached_tokens=self.cached_tokens,
            offered_by_depth=ledger.offered[:depth].tolist(),
            accepted_by_depth=ledger.accepted[:depth].tolist(),
            draft_share=float(ledger.draft_s / (ledger.draft_s + ledger.verify_s)) if ledger.draft_s else 0.0,
        )
        text = "".join(chunk.text for chunk in self.chunks)
        ranked, scored = self.params.top_logprobs > 0, self.params.prompt_logprobs
        self.outcome = Completion(
            *(text, ids, self.tokens[: self.prompt_length], reason, logprobs, stats, sources),
            top_logprobs=alternatives if ranked else None,
            prompt_logprobs=[token.logprob for token in self.scored] if scored else None,
            prompt_top_logprobs=[token.alternatives for token in self.scored] if scored and ranked else None,
        )
