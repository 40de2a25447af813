"""Load patterns for a server: several users, long conversations, and an agent."""

import bisect
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from jaxinfer.bench.clients import Client, TimedReply
from jaxinfer.text.chat_template import Message
from jaxinfer.text.tokenizer import Tokenizer

T = TypeVar("T")

AGENT_CALLS = 20

_QUESTIONS = ("Who is named first?", "Which places come up most?", "What is the weather like?", "Give it a title.")
_SHORT_REPLY = 32  # tokens
_SENTENCES_PER_RESULT = 8
_FILLER = (
    ("The miller", "A pilot", "Our neighbour", "The clerk", "An old sailor", "The baker's son", "A tired nurse"),
    ("walked to", "wrote about", "painted", "looked for", "often spoke of", "photographed", "waited near"),
    ("the harbour", "the north gate", "a quiet orchard", "the stone bridge", "the market", "a dry well"),
    ("in spring.", "after the storm.", "before dawn.", "on a holiday.", "for many years.", "with a friend."),
)


@dataclass(frozen=True)
class Traffic:
    """The replies of a load test, and the time that they took together."""

    turns: list[TimedReply]
    seconds: float

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.turns + other.turns, self.seconds + other.seconds)

    @property
    def tokens_per_s(self) -> float:
        """Of all the users together, with the time for their prompts."""
        return sum(turn.tokens for turn in self.turns) / self.seconds

    @property
    def decode_tokens_per_s(self) -> float:
        return sum(turn.tokens - 1 for turn in self.turns) / sum(turn.decode_s for turn in self.turns)

    def summary(self) -> dict[str, float]:
        first = [turn.first_token_s for turn in self.turns]
        later = [1e3 * turn.decode_s / (turn.tokens - 1) for turn in self.turns if turn.tokens > 1] or [0]
        return {
            "requests": len(self.turns),
            "cached_share": sum(x.cached_tokens for x in self.turns) / sum(x.prompt_tokens for x in self.turns),
            "total_tokens_per_s": self.tokens_per_s,
            "ttft_median_s": float(np.median(first)),
            "ttft_p95_s": float(np.percentile(first, 95)),
            "token_median_ms": float(np.median(later)),
            "token_p95_ms": float(np.percentile(later, 95)),
        }


def users(ask: Client, prompts: Sequence[Sequence[Message]], count: int, max_tokens: int) -> Traffic:
    """Each user sends the next prompt as soon as the last is answered."""
    return _together(lambda messages: ask(messages, max_tokens), prompts, count)


def long_conversation(tokenizer: Tokenizer, tokens: int) -> list[Message]:
    """An opening of at most that many tokens. It is made up anew, so that no cache has met it."""
    sentences = filler(random.Random(), tokens)

    def opening(count: int) -> list[Message]:
        return [{"role": "user", "content": " ".join([*sentences[:count], "What is this text about?"])}]

    fitting = bisect.bisect_right(range(tokens), tokens, key=lambda count: len(tokenizer.encode_chat(opening(count))))
    return opening(max(fitting - 1, 0))


def take_turn(ask: Client, messages: list[Message]) -> TimedReply:
    """Adds the reply, and a further question."""
    turn, question = ask(messages, _SHORT_REPLY), _QUESTIONS[len(messages) // 2 % len(_QUESTIONS)]
    messages += [{"role": "assistant", "content": turn.text}, {"role": "user", "content": question}]
    return turn


def conversations(ask: Client, tokenizer: Tokenizer, count: int, tokens: int) -> tuple[Traffic, Traffic]:
    """Their openings, one at a time; and then four more turns of each, all at once."""
    held = [long_conversation(tokenizer, tokens) for _ in range(count)]
    cold, *later = (
        _together(lambda messages: take_turn(ask, messages), held, at_once)
        for at_once in (1, *[count] * len(_QUESTIONS))
    )
    return cold, sum(later[1:], later[0])


def agent(ask: Client, calls: int = AGENT_CALLS) -> Traffic:
    """Calls in a row. Each has all that came before, and a new result of about 100 tokens."""
    rng, messages = random.Random(), list[Message]()

    def call(number: int) -> TimedReply:
        result = " ".join(filler(rng, _SENTENCES_PER_RESULT))
        messages.append({"role": "user", "content": f"Search result {number + 1}: {result}\nSum it up in a line."})
        turn = ask(messages, _SHORT_REPLY)
        messages.append({"role": "assistant", "content": turn.text})
        return turn

    return _together(call, range(calls), 1)


def _together(run: Callable[[T], TimedReply], items: Sequence[T], at_once: int) -> Traffic:
    started = time.perf_counter()
    with ThreadPoolExecutor(at_once) as threads:
        turns = list(threads.map(run, items))
    return Traffic(turns, time.perf_counter() - started)


def filler(rng: random.Random, sentences: int) -> list[str]:
    return [" ".join(map(rng.choice, _FILLER)) for _ in range(sentences)]
