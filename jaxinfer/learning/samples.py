"""What is kept of a finished request: its tokens, and the target's predictions along its reply."""

from typing import NamedTuple

import numpy as np
import xxhash

from jaxinfer.engine.request import Request

MAX_SAMPLE_TOKENS = 512

_PROMPT_START_TOKENS = 32  # of a long prompt, as a model attends to a text's first tokens throughout
_PROMPT_END_TOKENS = 224
_ONE_HELD_OUT_IN = 8


class Sample(NamedTuple):
    """One training example for the drafter."""

    prompt_hash: int
    is_greedy: bool
    tokens: np.ndarray  # int32 [tokens]: the prompt, and then the reply
    top_tokens: np.ndarray  # int32 [reply tokens, count]: the target's likeliest tokens at each position, best first
    top_logprobs: np.ndarray  # float32, of the same shape
    states: np.ndarray | None = None  # [tokens, taps * hidden]: the target's, which are computed for each round

    @classmethod
    def of(cls, request: Request) -> "Sample":
        """Cuts the middle out of a long prompt, and the end off a long reply."""
        assert request.predictions
        whole_prompt = request.tokens[: request.prompt_length]
        prompt = whole_prompt[:_PROMPT_START_TOKENS] + whole_prompt[_PROMPT_START_TOKENS:][-_PROMPT_END_TOKENS:]
        reply = request.tokens[request.prompt_length :][: MAX_SAMPLE_TOKENS - len(prompt)]
        predictions = request.predictions[: len(reply)]
        return cls(
            prompt_hash=xxhash.xxh3_64_intdigest(np.array(whole_prompt, "<i4").tobytes()),
            is_greedy=request.params.temperature == 0,
            tokens=np.array(prompt + reply, np.int32),
            top_tokens=np.array([prediction.tokens for prediction in predictions], np.int32),
            top_logprobs=np.array([prediction.logprobs for prediction in predictions], np.float32),
        )

    @property
    def reply_start(self) -> int:
        return len(self.tokens) - len(self.top_tokens)

    @property
    def is_held_out(self) -> bool:
        """Follows from the prompt, so that a prompt that comes again is never trained on after it was held out."""
        return self.prompt_hash % _ONE_HELD_OUT_IN == 0

    def is_usable(self, vocab_size: int) -> bool:
        """Whether the arrays fit each other and that vocabulary, and the log-probabilities are finite."""
        shapes_fit = (
            self.tokens.ndim == 1
            and self.top_tokens.ndim == 2
            and self.top_tokens.shape == self.top_logprobs.shape
            and 0 < len(self.top_tokens) < len(self.tokens) <= MAX_SAMPLE_TOKENS
        )
        ids = np.append(self.tokens, self.top_tokens)
        return bool(shapes_fit and 0 <= ids.min() <= ids.max() < vocab_size and np.isfinite(self.top_logprobs).all())
