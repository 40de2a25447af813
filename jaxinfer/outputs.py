"""What a request returns."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Stats:
    """A request's speed and acceptance rates. Times include any compiling that it waited for; see `LLM.warm_up`."""

    ttft_s: float  # from the call to the first token
    decode_tokens_per_s: float  # the tokens after the first, over the time after the first
    steps: int  # passes of the model after prefill
    cached_tokens: int  # prompt tokens that did not have to be computed
    offered_by_depth: list[int]  # steps that verified a guess 1, 2, ... tokens ahead, with all before it right
    accepted_by_depth: list[int]  # those in which it was right too
    draft_share: float  # of the decoding time: the draft's passes and the target's, each at its measured cost


@dataclass(frozen=True)
class Completion:
    """The result of one request: its text, tokens and log-probabilities."""

    text: str
    token_ids: list[int]  # up to and including the end token, or the token that completes a stop string
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[float]  # of each of token_ids under the model, before penalties, temperature and filters
    stats: Stats
    token_sources: list[str]  # of each of token_ids: what guessed it ("lookup", "model"), or else "target"
    top_logprobs: list[dict[int, float]] | None = None  # if asked for: the likeliest ids at each of token_ids
    prompt_logprobs: list[float] | None = None  # if asked for: of each prompt token after the first
    prompt_top_logprobs: list[dict[int, float]] | None = None  # if both were asked for
