"""What a request returns."""

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import numpy as np

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Stats:
    """A request's speed and acceptance rates. Times include any compiling that it waited for; see `LLM.warm_up`."""

    ttft_s: float  # from the call to the first token
    decode_tokens_per_s: float  # the tokens after the first, over the time after the first
    steps: int  # passes of the model after prefill
    cached_tokens: int  # prompt tokens that did not have to be computed
    offered_by_depth: list[int]  # steps that verified a guess 1, 2, ... tokens ahead, with all before it right
    accepted_by_depth: list[int]  # of those steps, how many accepted that guess too
    draft_share: float  # the draft's share of decoding time, counting draft and target passes at their measured costs


@dataclass(frozen=True)
class ToolCall:
    """A call that the model made."""

    name: str
    arguments: str  # a JSON object
    id: str = field(compare=False)  # random; the message with the result gives it as `tool_call_id`


@dataclass(frozen=True)
class Completion:
    """The result of one request: its text, tokens and log-probabilities."""

    text: str
    token_ids: list[int]  # up to and including the end token, or the token that completes a stop string
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[float]  # of each of token_ids under the model, before penalties, temperature and filters
    stats: Stats
    token_sources: list[str]  # of each of token_ids: what guessed it ("lookup", "model", "grammar"), or else "target"
    top_logprobs: list[dict[int, float]] | None = None  # if asked for: the likeliest ids at each of token_ids
    prompt_logprobs: list[float] | None = None  # if asked for: of each prompt token after the first
    prompt_top_logprobs: list[dict[int, float]] | None = None  # if both were asked for
    stop_reason: str | int | None = None  # the stop string, or the id among `stop_token_ids`, that ended it
    # The parts of a reply to a conversation. For a raw prompt, they are empty.
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    weights_versions: list[int] = field(default_factory=list)  # `LLM.weights_version`, as each of token_ids was made
    # If asked for, float32 [tokens, hidden], or [layers, tokens, hidden] for a list of layers.
    hidden_states: "np.ndarray | None" = field(default=None, compare=False, repr=False)  # that chose each of token_ids
    prompt_hidden_states: "np.ndarray | None" = field(default=None, compare=False, repr=False)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an assistant's message, to add to the conversation."""
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.loads(call.arguments)},
            }
            for call in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in optional.items() if value}


@dataclass(frozen=True)
class RankedDocument:
    """A document with a reranker's score."""

    index: int  # among the documents that were given
    score: float
    text: str
