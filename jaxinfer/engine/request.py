"""One request, from its prompt to its `Completion`. The host's copy is the truth; the device's is rebuilt from it."""

import secrets
import time
from collections.abc import Sequence

from jaxinfer.decode.sequences import Status
from jaxinfer.engine.completion import Completion, FinishReason, Stats
from jaxinfer.engine.params import SamplingParams
from jaxinfer.engine.text import Detokenizer, StopScanner
from jaxinfer.errors import GenerationError
from jaxinfer.loading.tokenizer import Tokenizer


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
        self.chunks: list[str] = []  # of the text so far
        self.outcome: Completion | GenerationError | None = None

        self._logprobs: list[float] = []
        self._steps = 0
        self._detokenizer = Detokenizer(tokenizer.decode, prompt if continues else [])
        self._stops = StopScanner(params.stop or ())
        self._stop_tokens = set(map(tokenizer.special_id, params.stop or ()))  # these never show in the text
        self._started_at = self._first_token_at = time.perf_counter()

    @property
    def needs_prefill(self) -> bool:
        return self.cached < len(self.tokens) - 1 or len(self.tokens) == self.prompt_length

    def extend(self, tokens: Sequence[int], logprobs: Sequence[float], steps: int, status: Status) -> None:
        """Takes what a run on the device added."""
        try:
            self._extend(tokens, logprobs, steps, status)
        except BaseException:  # half taken, the request could run on past its end
            self.outcome = self.outcome or GenerationError("the request was interrupted")
            raise

    def _extend(self, tokens: Sequence[int], logprobs: Sequence[float], steps: int, status: Status) -> None:
        if tokens and not self._logprobs:
            self._first_token_at = time.perf_counter()
        stopped, taken = False, 0
        while taken < len(tokens) and not stopped:
            token, taken = tokens[taken], taken + 1
            # An end token is no part of the text.
            stopped = token in self._stop_tokens or (status == Status.STOPPED and taken == len(tokens))
            if not stopped:
                self._show(self._stops.push(self._detokenizer.push(token)))
                stopped = self._stops.found
        self.tokens += tokens[:taken]
        self._logprobs += logprobs[:taken]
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
            self.chunks.append(text)

    def _finish(self, reason: FinishReason) -> None:
        prompt, output = self.tokens[: self.prompt_length], self.tokens[self.prompt_length :]
        decode_s = max(time.perf_counter() - self._first_token_at, 1e-9)
        stats = Stats(
            self._first_token_at - self._started_at, (len(output) - 1) / decode_s, self._steps, cached_tokens=0
        )
        self.outcome = Completion("".join(self.chunks), output, prompt, reason, self._logprobs, stats)
