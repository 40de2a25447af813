"""Load tests, against an `LLM` or any server with OpenAI's API: several users, long conversations, and an agent."""

import bisect
import functools
import http.client
import json
import random
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxinfer.errors import JaxinferError
from jaxinfer.llm import LLM
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.messages import Message
from jaxinfer.text.tokenizer import Tokenizer

_TIMEOUT_S = 3600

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


class TimedReply(NamedTuple):
    """One reply, with its token counts and times."""

    text: str
    prompt_tokens: int
    cached_tokens: int
    tokens: int
    first_token_s: float
    decode_s: float  # from the first token to the last


Client = Callable[[Sequence[Message], int], TimedReply]  # takes the messages, and the most tokens to generate


def library_client(llm: LLM) -> Client:
    def ask(messages: Sequence[Message], max_tokens: int) -> TimedReply:
        reply = llm.chat(messages, SamplingParams(max_tokens=max_tokens))
        stats = reply.stats
        tokens = len(reply.token_ids)
        decode_s = (tokens - 1) / stats.decode_tokens_per_s if tokens > 1 else 0.0
        return TimedReply(reply.text, len(reply.prompt_token_ids), stats.cached_tokens, tokens, stats.ttft_s, decode_s)

    return ask


class HttpClient:
    """Streams timed replies from the first model of a server with OpenAI's API."""

    def __init__(self, base_url: str, api_key: str | None = None) -> None:
        if not base_url.startswith(("http://", "https://")):
            raise JaxinferError(f"a server's address looks like http://127.0.0.1:8000/v1, and not {base_url!r}")
        self._url = base_url.rstrip("/")
        authorization = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._headers = {"Content-Type": "application/json", **authorization}
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # a proxy would be timed too
        self.card: dict[str, Any] = self._call("/models", None, lambda response: json.load(response)["data"][0])

    def __call__(self, messages: Sequence[Message], max_tokens: int, **fields: Any) -> TimedReply:
        started = time.perf_counter()

        def read(response: Any) -> TimedReply:
            text = ""
            usage = dict[str, Any]()
            first_token_at = None
            for event in (json.loads(line[5:]) for line in response if line.startswith(b"data: {")):
                if "error" in event:
                    raise JaxinferError(f"{self._url} failed in a stream: {event['error']}")
                usage = event.get("usage") or usage
                for choice in event["choices"]:
                    text += choice["delta"].get("content") or ""
                    if text or choice["delta"].get("reasoning_content") or choice["finish_reason"]:
                        first_token_at = first_token_at or time.perf_counter()
            ended = time.perf_counter()
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
            first_token_at = first_token_at or ended
            counts = usage["prompt_tokens"], cached, usage["completion_tokens"]
            return TimedReply(text, *counts, first_token_at - started, ended - first_token_at)

        body = {"model": self.card["id"], "messages": messages, "max_tokens": max_tokens, "temperature": 0, **fields}
        return self._call("/chat/completions", body | {"stream": True, "stream_options": {"include_usage": True}}, read)

    def _call(self, path: str, body: dict[str, Any] | None, read: Callable[[Any], Any]) -> Any:
        data = json.dumps(body).encode() if body else None
        try:
            request = urllib.request.Request(self._url + path, data, self._headers)
            with self._opener.open(request, timeout=_TIMEOUT_S) as response:
                return read(response)
        except urllib.error.HTTPError as error:
            reason = error.read(300).decode(errors="replace")
            raise JaxinferError(f"{self._url}{path} answered {error.code}: {reason}") from error
        except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError) as error:
            raise JaxinferError(f"{self._url}{path} gave no answer in OpenAI's form: {error!r}") from error


@dataclass(frozen=True)
class Traffic:
    """The replies of a load test, and the time that they took together."""

    turns: list[TimedReply]
    seconds: float

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.turns + other.turns, self.seconds + other.seconds)

    @property
    def tokens_per_s(self) -> float:
        """The total rate of all users, including the time for their prompts."""
        return sum(turn.tokens for turn in self.turns) / self.seconds

    @property
    def decode_tokens_per_s(self) -> float:
        return sum(turn.tokens - 1 for turn in self.turns) / sum(turn.decode_s for turn in self.turns)

    def summary(self) -> dict[str, float]:
        ttfts = [turn.first_token_s for turn in self.turns]
        ms_per_token = [1e3 * turn.decode_s / (turn.tokens - 1) for turn in self.turns if turn.tokens > 1] or [0]
        return {
            "requests": len(self.turns),
            "cached_share": sum(x.cached_tokens for x in self.turns) / sum(x.prompt_tokens for x in self.turns),
            "total_tokens_per_s": self.tokens_per_s,
            "ttft_median_s": float(np.median(ttfts)),
            "ttft_p95_s": float(np.percentile(ttfts, 95)),
            "token_median_ms": float(np.median(ms_per_token)),
            "token_p95_ms": float(np.percentile(ms_per_token, 95)),
        }


def users(ask: Client, prompts: Sequence[Sequence[Message]], count: int, max_tokens: int) -> Traffic:
    """Runs the prompts with `count` concurrent users. Each user sends its next prompt once its last is answered."""
    return _run_concurrently(lambda messages: ask(messages, max_tokens), prompts, count)


def long_conversation(tokenizer: Tokenizer, tokens: int) -> list[Message]:
    """A first message of at most `tokens` tokens. Its text is random each time, so that no prefix cache has it."""
    sentences = filler(random.Random(), tokens)

    def opening(count: int) -> list[Message]:
        return [{"role": "user", "content": " ".join([*sentences[:count], "What is this text about?"])}]

    limit = bisect.bisect_right(range(tokens), tokens, key=lambda count: len(tokenizer.encode_chat(opening(count))))
    return opening(max(limit - 1, 0))


def take_turn(ask: Client, messages: list[Message]) -> TimedReply:
    """Asks for a reply, and appends that reply and a further question to `messages`."""
    turn = ask(messages, _SHORT_REPLY)
    question = _QUESTIONS[len(messages) // 2 % len(_QUESTIONS)]
    messages += [{"role": "assistant", "content": turn.text}, {"role": "user", "content": question}]
    return turn


def conversations(ask: Client, tokenizer: Tokenizer, count: int, tokens: int) -> tuple[Traffic, Traffic]:
    """Times long conversations. Returns the traffic of their first turns, and of their later turns.

    The first turns run one at a time. Four more turns of each conversation follow, with all conversations at once.
    """
    histories = [long_conversation(tokenizer, tokens) for _ in range(count)]
    turn = functools.partial(take_turn, ask)
    cold, *later = (_run_concurrently(turn, histories, at_once) for at_once in (1, *[count] * len(_QUESTIONS)))
    return cold, sum(later[1:], later[0])


def agent(ask: Client, calls: int = AGENT_CALLS) -> Traffic:
    """Times an agent's calls, one after another. Each has the whole history, and a new result of about 100 tokens."""
    rng = random.Random()
    messages = list[Message]()

    def call(number: int) -> TimedReply:
        result = " ".join(filler(rng, _SENTENCES_PER_RESULT))
        messages.append({"role": "user", "content": f"Search result {number + 1}: {result}\nSum it up in a line."})
        turn = ask(messages, _SHORT_REPLY)
        messages.append({"role": "assistant", "content": turn.text})
        return turn

    return _run_concurrently(call, range(calls), 1)


def _run_concurrently(run: Callable[[T], TimedReply], items: Sequence[T], at_once: int) -> Traffic:
    started = time.perf_counter()
    with ThreadPoolExecutor(at_once) as threads:
        turns = list(threads.map(run, items))
    return Traffic(turns, time.perf_counter() - started)


def filler(rng: random.Random, sentences: int) -> list[str]:
    return [" ".join(map(rng.choice, _FILLER)) for _ in range(sentences)]
