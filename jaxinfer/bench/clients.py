"""Timed greedy replies to a conversation: from an `LLM` in this process, or from any server with OpenAI's API."""

import http.client
import json
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxinfer.errors import JaxinferError
from jaxinfer.llm import LLM
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.chat_template import Message

_TIMEOUT_S = 3600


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
        stats, tokens = reply.stats, len(reply.token_ids)
        decode_s = (tokens - 1) / stats.decode_tokens_per_s if tokens > 1 else 0.0
        return TimedReply(reply.text, len(reply.prompt_token_ids), stats.cached_tokens, tokens, stats.ttft_s, decode_s)

    return ask


class HttpClient:
    """Streams timed replies from the first model of a server with OpenAI's API."""

    def __init__(self, base_url: str, api_key: str | None = None) -> None:
        if not base_url.startswith(("http://", "https://")):
            raise JaxinferError(f"a server's address looks like http://127.0.0.1:8000/v1, and not {base_url!r}")
        self._url = base_url.rstrip("/")
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # a proxy would be timed too
        self.card: dict[str, Any] = self._call("/models", None, lambda response: json.load(response)["data"][0])

    def __call__(self, messages: Sequence[Message], max_tokens: int) -> TimedReply:
        started = time.perf_counter()

        def read(response: Any) -> TimedReply:
            text, usage, first = "", dict[str, Any](), None
            for event in (json.loads(line[5:]) for line in response if line.startswith(b"data: {")):
                if "error" in event:
                    raise JaxinferError(f"{self._url} failed in a stream: {event['error']}")
                usage = event.get("usage") or usage
                for choice in event["choices"]:
                    text += choice["delta"].get("content") or ""
                    if text or choice["delta"].get("reasoning_content") or choice["finish_reason"]:
                        first = first or time.perf_counter()
            ended, cached = time.perf_counter(), (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
            first = first or ended
            return TimedReply(
                text, usage["prompt_tokens"], cached, usage["completion_tokens"], first - started, ended - first
            )

        body = {"model": self.card["id"], "messages": messages, "max_tokens": max_tokens, "temperature": 0}
        return self._call("/chat/completions", body | {"stream": True, "stream_options": {"include_usage": True}}, read)

    def _call(self, path: str, body: dict[str, Any] | None, read: Callable[[Any], Any]) -> Any:
        try:
            request = urllib.request.Request(
                self._url + path, json.dumps(body).encode() if body else None, self._headers
            )
            with self._opener.open(request, timeout=_TIMEOUT_S) as response:
                return read(response)
        except urllib.error.HTTPError as error:
            reason = error.read(300).decode(errors="replace")
            raise JaxinferError(f"{self._url}{path} answered {error.code}: {reason}") from error
        except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError) as error:
            raise JaxinferError(f"{self._url}{path} gave no answer in OpenAI's form: {error!r}") from error
